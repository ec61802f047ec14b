"""Manifests, one control plane for each test process, and Ray's real autoscaler on it with a fake clock."""

import atexit
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import yaml

from ray_fallback_provider.backends.errors import CloudError
from ray_fallback_provider.backends.kubernetes.conversion import SIDECAR
from ray_fallback_provider.backends.kubernetes.settings import Kubernetes
from ray_fallback_provider.config import labels, tags
from ray_fallback_provider.ray_bridge.kuberay import DemandConfigReader
from ray_fallback_provider.ray_up.sidecar import SidecarConfig
from ray_fallback_provider.sandbox.kubernetes import control_plane, kubelet
from ray_fallback_provider.sandbox.kubernetes.standin import KubernetesStandIn
from ray_fallback_provider.simulation import simulation
from ray_fallback_provider.simulation.ledger import Ledger
from ray_fallback_provider.simulation.scenario import Scenario
from ray_fallback_provider.simulation.turns import Killed

A, B, C = ZONES = Kubernetes().zones


def require_programs():
    if missing := control_plane.missing_programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not on PATH: {', '.join(missing)}")


@cache
def shared_plane():
    require_programs()
    stack = ExitStack()
    atexit.register(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rfb-kube-"))
    return stack.enter_context(control_plane.ControlPlane(Path(folder)))


@contextmanager
def stand_in(ledger):
    with (
        tempfile.TemporaryDirectory(prefix="rfb-") as folder,
        KubernetesStandIn(
            ledger, ledger.scenario.kubernetes or Kubernetes(), Path(folder), shared_plane()
        ) as kube,
        mock.patch.dict(os.environ, kube.account),
    ):
        yield kube


def group(name="gpu", gpus=8, pod=None, **keys):
    limits = {"cpu": "4", **({"nvidia.com/gpu": str(gpus)} if gpus else {})}
    container = {"name": "ray", "image": "ray", "resources": {"limits": limits}}
    template = {"spec": {"containers": [container], **(pod or {})}}
    return {"groupName": name, "maxReplicas": 10, "rayStartParams": {}, "template": template, **keys}


def manifest(*groups, name="test", spec=None, **keys):
    """`keys` are the annotation's."""
    head = {"rayStartParams": {"num-cpus": "0"}, "template": group(gpus=0)["template"]}
    annotations = {"ray-fallback/config": yaml.safe_dump({"platform": "karpenter", **keys})}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "args": [SIDECAR]},
            "headGroupSpec": head,
            "workerGroupSpecs": list(groups or [group()]),
            **(spec or {}),
        },
    }


class KubeSimulation(simulation.Simulation):
    """The sidecar's own config and back end. A pod's raylet joins with its command's flags."""

    kube: KubernetesStandIn

    def up(self, config, **_):
        self.manifest, self.name = config, config["metadata"]["name"]
        self.kube.apply(config)
        self.kube.step()
        self.clock.advance(self.kube.nodes.settings.node_seconds)
        self.kube.step()
        (head,) = (
            m for m in self.ledger.live() if (m.tags[tags.CLUSTER], m.tags[tags.KIND]) == (self.name, "head")
        )
        self.head_id, where = head.id, head.where
        place = {labels.CLOUD: where.cloud, labels.REGION: where.region, labels.ZONE: where.zone}
        self.ray.join(head.id, "headgroup", head.ip, {}, {**place, labels.MARKET: where.market}, True)
        self.restart()

    def restart(self):
        self._process.alive = False
        try:
            produce = SidecarConfig(self.name, "default", self.clock)
        except CloudError:  # the command exits, and its loop starts it again
            raise Killed from None
        self._config_file, self.config = DemandConfigReader(produce), produce(())
        super().restart()

    def down(self):
        self._process.alive = False
        self.kube.plane.call("DELETE", control_plane.path_of(self.manifest))
        self.kube.step()

    def cluster(self):
        return self.kube.plane.call("GET", control_plane.path_of(self.manifest))

    def groups(self):
        return {each["groupName"]: each for each in self.cluster()["spec"]["workerGroupSpecs"]}

    def pods(self):
        """This cluster's workers, bound or not."""
        wanted = {"ray.io/cluster": self.name, "ray.io/node-type": "worker"}
        return [pod for pod in self.kube.pods() if wanted.items() <= pod["metadata"]["labels"].items()]

    def places(self):
        return sorted((machine.where.zone, machine.where.market) for machine in self.workers())

    def started(self):
        """The workers that have ever got as far as `ray start`."""
        return {name for name in self.kube.kubelet.started if "-worker-" in name}

    def _step(self):
        self.kube.step_if_due()
        super()._step()
        now = self.ledger.clock.now()
        for machine in self.workers():
            pod = self.kube.kubelet.started.get(machine.id)
            if pod and machine.id not in self._booted and now >= machine.started_at + self.boot_seconds:
                self._booted[machine.id], flags = machine.started_at, kubelet.start_flags(pod)
                resources = {"CPU": int(flags["num-cpus"]), "GPU": int(flags.get("num-gpus", 0))}
                resources |= json.loads(flags.get("resources", "{}"))
                told = kubelet.variables_of(pod, pod["spec"]["containers"][0])["RAY_NODE_TYPE_NAME"]
                self.ray.join(machine.id, told, machine.ip, resources, kubelet.ray_labels_of(pod))

    def _join_by_themselves(self, live):
        """Only the kubelet starts Ray here."""


@contextmanager
def simulate(cluster, scenario=None, seed=0, boot_seconds=5, **keys):
    """`keys` are a scenario's."""

    @contextmanager
    def stand_ins(scenario, clock):
        with (
            stand_in(ledger := Ledger(scenario, clock)) as kube,
            mock.patch.object(KubeSimulation, "kube", kube, create=True),
        ):
            yield ledger

    with (
        mock.patch.object(simulation, "Simulation", KubeSimulation),
        simulation.start(
            cluster, scenario or Scenario(**keys), stand_ins=stand_ins, boot_seconds=boot_seconds, seed=seed
        ) as sim,
    ):
        yield sim
