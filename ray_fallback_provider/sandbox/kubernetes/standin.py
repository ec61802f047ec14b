"""A Kubernetes cluster with KubeRay, as a scenario's `kubernetes` section describes it."""

import logging
import shlex
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

from ray_fallback_provider.backends.kubernetes.client import ACCOUNT_VARIABLE
from ray_fallback_provider.backends.kubernetes.settings import Kubernetes
from ray_fallback_provider.backends.kubernetes.setup import SITE
from ray_fallback_provider.config import tags
from ray_fallback_provider.files import write_atomically
from ray_fallback_provider.sandbox.kubernetes.control_plane import (
    CLUSTERS,
    LOOPBACK,
    NODES,
    PODS,
    ApiError,
    ControlPlane,
    Json,
    path_of,
)
from ray_fallback_provider.sandbox.kubernetes.gateway import Gateway
from ray_fallback_provider.sandbox.kubernetes.kubelet import Containers, Kubelet
from ray_fallback_provider.sandbox.kubernetes.nodes import NodeAutoscaler, reason_of
from ray_fallback_provider.sandbox.kubernetes.operator import Operator
from ray_fallback_provider.sandbox.machines import Machines
from ray_fallback_provider.simulation.ledger import Ledger, Where

_STEP_SECONDS = 0.5
_DEFAULT = "/api/v1/namespaces/default"

logger = logging.getLogger(__name__)


class KubernetesStandIn:
    """Its controllers take a step before a call whenever time has passed, so it also runs on a fake clock.

    Given a `plane` that is already running, it leaves that empty afterwards.
    """

    def __init__(
        self, ledger: Ledger, settings: Kubernetes, folder: Path, plane: ControlPlane | None = None
    ) -> None:
        self._ledger, self._settings, self._folder = ledger, settings, folder
        self.plane, self._borrowed = plane or ControlPlane(folder / "kubernetes"), plane is not None
        self.operator, self.nodes = Operator(self.plane), NodeAutoscaler(self.plane, ledger, settings)
        self.kubelet = Kubelet(self.plane, ledger, self.nodes)
        self._stepping, self._stepped_at = threading.RLock(), float("-inf")
        self._stack, self._stopping = ExitStack(), threading.Event()

    def __enter__(self) -> "KubernetesStandIn":
        with self._stack as stack:
            stack.callback(self.clear) if self._borrowed else stack.enter_context(self.plane)
            if self._settings.quota:
                self.plane.enforce_quotas()
                quota = {"metadata": {"name": "sandbox"}, "spec": {"hard": self._settings.quota}}
                self.plane.call("POST", f"{_DEFAULT}/resourcequotas", quota)
                counted = f"{_DEFAULT}/resourcequotas/sandbox"
                self.plane.until(lambda: self.plane.call("GET", counted)["status"].get("used"), "the quota")
            where = Where(SITE.cloud, self._settings.region)
            self.gateway = stack.enter_context(Gateway(self.plane, self._ledger, where))
            self.gateway.before.append(lambda _: self.step_if_due())
            threading.Thread(target=self.gateway.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(self.gateway.shutdown)
            account = self._folder / "service-account"
            account.mkdir(mode=0o700, exist_ok=True)
            shutil.copy(self.plane.certificate, account / "ca.crt")
            user = "autoscaler-with-events" if self._settings.events else "autoscaler"
            (account / "token").write_text(self.plane.tokens[user])
            self.account = {
                "KUBERNETES_SERVICE_HOST": LOOPBACK,
                "KUBERNETES_SERVICE_PORT": str(self.gateway.server_port),
                ACCOUNT_VARIABLE: str(account),
            }
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def environment(self) -> dict[str, str]:
        """`kubectl` is an administrator, and the back end has the autoscaler's rights."""
        return {"KUBECONFIG": str(self.plane.kubeconfig), **self.account}

    def run_containers(self, machines: Machines) -> "ExitStack":
        """Until the result is closed, pods run real raylets, and the controllers step by themselves."""
        self.kubelet.containers = Containers(machines, self._folder, self.account)
        ticker, stack = (
            threading.Thread(target=self._tick, name="sandbox-kubernetes", daemon=True),
            ExitStack(),
        )
        self.gateway.before.clear()
        ticker.start()
        stack.callback(ticker.join)
        stack.callback(self._stopping.set)
        return stack

    def apply(self, cluster: Json) -> None:
        """As `kubectl apply` does it: the list of worker groups is replaced whole."""
        path = path_of(cluster)
        try:
            self.plane.call("PATCH", path, cluster)
        except ApiError:
            self.plane.call("POST", path.rpartition("/")[0], cluster)

    def pods(self) -> list[Json]:
        return self.plane.items(PODS)

    def step(self) -> None:
        with self._stepping:
            self._stepped_at = self._ledger.clock.now()
            self._ledger.tick()
            pods = self.plane.items(PODS)
            if self.operator.reconcile(pods) | self.nodes.admit(pods):
                self.plane.until(lambda: all(map(_is_judged, self.plane.items(PODS))), "the scheduler")
                pods = self.plane.items(PODS)
            self.kubelet.remove_ended(pods)
            self.nodes.scale_up(pods, self.kubelet.take)
            self.kubelet.run(pods)

    def clear(self) -> None:
        """Delete every RayCluster, pod, node and quota."""
        with self._stepping:
            for thing in (*self.plane.items(CLUSTERS), *self.plane.items(PODS)):
                self.plane.call("DELETE", f"{path_of(thing)}?gracePeriodSeconds=0")
            self.kubelet.remove_ended([])
            for path in (NODES, f"{_DEFAULT}/resourcequotas"):
                self.plane.call("DELETE", path)

    def step_if_due(self) -> None:
        with self._stepping:
            if self._ledger.clock.now() != self._stepped_at:
                self.step()

    def _tick(self) -> None:
        while not self._stopping.wait(_STEP_SECONDS):
            try:
                self.step()
                self._write_entrances()
            except (ApiError, OSError) as error:
                logger.warning("A step of the Kubernetes stand-in failed: %s", error)

    def _write_entrances(self) -> None:
        """`on-head-NAME COMMAND...` stands for `kubectl exec` into the head pod of the cluster NAME."""
        assert self.kubelet.containers
        for name in {machine.tags[tags.CLUSTER] for machine in self._ledger.live()}:
            script = self._folder / "bin" / f"on-head-{name}"
            if not script.exists() and (variables := self.kubelet.containers.on_head(name)):
                words = shlex.join(f"{key}={value}" for key, value in variables.items())
                write_atomically(script, f'#!/bin/sh\nexec env -i {words} "$@"\n'.encode(), mode=0o700)


def _is_judged(pod: Json) -> bool:
    """Whether the scheduler has done all that it will for this pod, until a node is added."""
    spec = pod["spec"]
    ignored = spec.get("schedulingGates") or spec["schedulerName"] != "default-scheduler"
    return bool("nodeName" in spec or ignored or reason_of(pod) == "Unschedulable")
