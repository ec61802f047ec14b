"""Stand-ins for a node autoscaler and for Kueue. Each node takes one pod, and the Ledger has the room.

Only the real scheduler binds a pod, so a wrong selector, affinity or toleration leaves it pending.
"""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from ray_fallback_provider.backends.kubernetes import catalog
from ray_fallback_provider.backends.kubernetes.pods import GROUP_LABEL
from ray_fallback_provider.backends.kubernetes.settings import Kubernetes
from ray_fallback_provider.backends.kubernetes.setup import SITE
from ray_fallback_provider.config import labels as ray_labels
from ray_fallback_provider.sandbox.kubernetes.control_plane import (
    NODES,
    PODS,
    ApiError,
    ControlPlane,
    Json,
    path_of,
)
from ray_fallback_provider.simulation.ledger import Ledger, Size, Where

_ROOMY = {"cpu": "1000", "memory": "100Ti", "ephemeral-storage": "100Ti", "pods": "1"}
_serial = itertools.count(1)  # a control plane may outlive a stand-in


def size_of(pod: Json) -> Size:
    limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return Size(catalog.quantity(limits.get("cpu", 0)), catalog.quantity(limits.get("nvidia.com/gpu", 0)))


def group_of(pod: Json) -> str:
    """The user's group, which a scenario calls the instance type."""
    labels = pod["metadata"].get("labels", {})
    return labels.get(ray_labels.NODE_GROUP) or labels.get(GROUP_LABEL, "")


def reason_of(pod: Json) -> str:
    """Why it is not bound. Empty if it is, or if the scheduler has yet to look at it."""
    conditions = () if "nodeName" in pod["spec"] else pod["status"].get("conditions", ())
    return next((each.get("reason", "") for each in conditions if each["type"] == "PodScheduled"), "")


class NodeAutoscaler:
    """Adds a node for each unschedulable pod that some zone and market has room for, with events."""

    def __init__(self, plane: ControlPlane, ledger: Ledger, settings: Kubernetes) -> None:
        self._plane, self._ledger, self.settings = plane, ledger, settings
        self._platform = catalog.PLATFORMS[settings.platform]
        self._said: dict[str, tuple[str, float]] = {}  # by pod: the reason of its last event, and when
        self.places: dict[str, tuple[str, str]] = {}  # by node: its zone and market

    def admit(self, pods: Sequence[Json]) -> bool:
        """Kueue's part: lift the gates of as many pods as each queue takes. Returns whether it did."""
        queued = [pod for pod in pods if catalog.QUEUE in pod["metadata"].get("labels", {})]
        gated = [pod for pod in queued if pod["spec"].get("schedulingGates")]
        room = Counter(self.settings.queues)
        room.subtract(pod["metadata"]["labels"][catalog.QUEUE] for pod in queued if pod not in gated)
        lifted = False
        for pod in gated:
            if room[queue := pod["metadata"]["labels"][catalog.QUEUE]] > 0:
                room[queue], lifted = room[queue] - 1, True
                self._plane.call("PATCH", path_of(pod), {"spec": {"schedulingGates": None}})
        return lifted

    def scale_up(self, pods: Sequence[Json], on_bound: Callable[[Json], None]) -> None:
        alike, bound = defaultdict(list), set[str]()
        for pod in (pod for pod in pods if reason_of(pod) == "Unschedulable"):
            alike[pod["metadata"].get("generateName"), json.dumps(pod["spec"], sort_keys=True)].append(pod)
        for waiting in alike.values():
            code = None
            for where in self._choices(waiting[0]):
                waiting = [pod for pod in waiting if pod["metadata"]["name"] not in bound]
                room, code = self._ledger.room(where, size=size_of(waiting[0])) if waiting else (0, None)
                served, waiting = waiting[:room], waiting[len(waiting[:room]) :]
                due = [pod for pod in served if self._announce(pod, True) >= self.settings.node_seconds]
                for pod in self._add_nodes(due, where):
                    bound.add(pod["metadata"]["name"])
                    on_bound(pod)
                if not waiting:
                    break
            for pod in waiting:
                self._announce(pod, False, code)

    def remove(self, node: str) -> None:
        if self.places.pop(node, None):
            self._plane.call("DELETE", f"{NODES}/{node}")

    def where(self, pod: Json, zone: str, market: str) -> Where:
        return Where(SITE.cloud, self.settings.region, zone, group_of(pod), market)

    def _choices(self, pod: Json) -> Iterator[Where]:
        for market, zone in itertools.product(("on-demand", "spot"), self.settings.zones):
            node = self._node(pod, zone, market)
            tolerated = {each.get("key") for each in pod["spec"].get("tolerations", ())}
            if _suits(pod, node["metadata"]["labels"]) and all(
                t["key"] in tolerated for t in node["spec"]["taints"]
            ):
                yield self.where(pod, zone, market)

    def _node(self, pod: Json, zone: str, market: str) -> Json:
        """It has whatever other labels the pod selects: every node pool is taken to exist."""
        key, value = (
            self._platform.market_label,
            self._platform.spot if market == "spot" else self._platform.on_demand,
        )
        place = {catalog.ZONE: zone, catalog.REGION: self.settings.region, key: value}
        labels = {
            name: text for name, text in {**pod["spec"].get("nodeSelector", {}), **place}.items() if text
        }
        taints = [{"key": key, "value": value, "effect": "NoSchedule"}] * (
            market == "spot" and self._platform.taints_spot
        )
        size = {**pod["spec"]["containers"][0].get("resources", {}).get("limits", {}), **_ROOMY}
        status = {"capacity": size, "allocatable": size}
        return {"metadata": {"labels": labels}, "spec": {"taints": taints}, "status": status}

    def _add_nodes(self, pods: Sequence[Json], where: Where) -> list[Json]:
        """The pods that the scheduler puts on them, which may be others."""
        names, found = {f"node-{next(_serial)}": pod for pod in pods}, list[Json]()
        for name, pod in names.items():
            node = self._node(pod, str(where.zone), str(where.market))
            self._plane.call("POST", NODES, {**node, "metadata": {**node["metadata"], "name": name}})
            self.places[name] = str(where.zone), str(where.market)

        def settled() -> bool:
            every = self._plane.items(PODS)
            found[:] = [pod for pod in every if pod["spec"].get("nodeName") in names]
            unbound = {pod["metadata"]["name"] for pod in every if "nodeName" not in pod["spec"]}
            return len(found) == len(names) or all(pod["metadata"]["name"] not in unbound for pod in pods)

        if names:
            self._plane.until(settled, "the scheduler to use new nodes")
        for name in names.keys() - {pod["spec"]["nodeName"] for pod in found}:
            self.remove(name)
        return found

    def _announce(self, pod: Json, coming: bool, code: str | None = None) -> float:
        """Returns for how long this has been said of the pod."""
        karpenter, metadata, now = (
            self.settings.platform == "karpenter",
            pod["metadata"],
            self._ledger.clock.now(),
        )
        if coming:
            reason, message = "Nominated" if karpenter else "TriggeredScaleUp", "a node is being added"
        elif self.settings.platform == "gke":
            reason, message = "FailedScaleUp", "GCE quota exceeded" if code else "GCE out of resources"
        else:
            reason, message = "FailedScheduling" if karpenter else "NotTriggerScaleUp", "no node can be added"
        if self._said.get(metadata["uid"], ("",))[0] != reason:
            self._said[metadata["uid"]] = reason, now
            event = {
                "metadata": {"name": f"{metadata['name']}.{time.time_ns():x}"},
                "involvedObject": {
                    "kind": "Pod",
                    **{key: metadata[key] for key in ("name", "namespace", "uid")},
                },
                "source": {"component": "karpenter" if karpenter else "cluster-autoscaler"},
                "lastTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            }
            with suppress(ApiError):  # events are best effort
                path = f"/api/v1/namespaces/{metadata['namespace']}/events"
                self._plane.call("POST", path, {**event, "reason": reason, "message": message})
        return now - self._said[metadata["uid"]][1]


def _suits(pod: Json, labels: Mapping[str, str]) -> bool:
    def holds(line: Json) -> bool:
        among = labels.get(line["key"]) in line["values"] if "values" in line else line["key"] in labels
        return among == (line["operator"] in ("In", "Exists"))

    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [{}])
    selected = pod["spec"].get("nodeSelector", {}).items() <= labels.items()
    return selected and any(all(map(holds, term.get("matchExpressions", ()))) for term in terms)
