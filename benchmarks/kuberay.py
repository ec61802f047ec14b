"""The sidecar's API calls, CPU time and memory beside many pods: `python -m benchmarks.kuberay [PODS]`.

The pods are on a real API server. The sidecar is a process of its own, with Ray's real autoscaler
and a simulated GCS in which every pod has a raylet. That GCS is counted in its memory.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

EXAMPLE = Path(__file__).parents[1] / "cluster_configs/kuberay/raycluster.yaml"
ROUNDS = 5


def sidecar(count):
    from ray.autoscaler._private.kuberay import run_autoscaler  # noqa: F401  the real sidecar loads it
    from ray.autoscaler.v2.autoscaler import Autoscaler

    from ray_fallback_provider.backends.kubernetes.client import Client
    from ray_fallback_provider.clock import Clock
    from ray_fallback_provider.ray_bridge.kuberay import DemandConfigReader
    from ray_fallback_provider.ray_up.sidecar import SidecarConfig
    from ray_fallback_provider.simulation.cluster import RayCluster
    from ray_fallback_provider.simulation.gcs import FakeGcs

    ray, client = RayCluster(Clock()), Client("fallback", "default")
    for pod in client.pods(client.cluster()):
        resources, labels = ({}, {}) if pod.is_head else ({"CPU": 90, "GPU": 8}, pod.recipe.labels)
        ray.join(pod.name, pod.group, pod.name, resources, labels, pod.is_head)
    reader = DemandConfigReader(SidecarConfig("fallback", "default", Clock()))
    autoscaler = Autoscaler("benchmark", reader, FakeGcs(ray))
    for _ in range(3):
        autoscaler.update_autoscaling_state()
    print(flush=True)
    input()
    began = time.process_time()
    for _ in range(ROUNDS):
        assert autoscaler.update_autoscaling_state() is not None
    assert len(autoscaler._ray_fallback.controller.cache.live()) == count + 1
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    print(
        json.dumps(
            {"CPU seconds a round": round((time.process_time() - began) / ROUNDS, 2), "peak MiB": peak}
        )
    )


def main(count):
    from ray_fallback_provider.backends.base import LaunchRequest
    from ray_fallback_provider.backends.kubernetes.compute import KubernetesBackend
    from ray_fallback_provider.backends.kubernetes.settings import Kubernetes
    from ray_fallback_provider.clock import Clock
    from ray_fallback_provider.config.cluster import Cluster
    from ray_fallback_provider.control.offerings import launch_tags
    from ray_fallback_provider.ray_up.sidecar import SidecarConfig
    from ray_fallback_provider.sandbox.kubernetes.control_plane import NODES
    from ray_fallback_provider.sandbox.kubernetes.standin import KubernetesStandIn
    from ray_fallback_provider.simulation.ledger import Ledger

    manifest, ledger = next(yaml.safe_load_all(EXAMPLE.read_text())), Ledger()
    (group,) = manifest["spec"]["workerGroupSpecs"]
    group["maxReplicas"], manifest["spec"]["autoscalerOptions"]["idleTimeoutSeconds"] = count, 3600
    # A real pod also has KubeRay's probes, init container and variables, and a kubelet's status.
    group["template"]["spec"]["containers"][0]["env"] = [
        {"name": f"V{n}", "value": "x" * 40} for n in range(60)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        KubernetesStandIn(ledger, Kubernetes(), Path(folder)) as kube,
    ):
        os.environ.update(kube.account, RAY_FALLBACK_STATE_DIR=folder)
        kube.apply(manifest)
        kube.step()
        kube.gateway.before[:] = [lambda call: call == "GET pods" and kube.operator.reconcile(kube.pods())]
        cluster = Cluster.from_config(SidecarConfig("fallback", "default", Clock())(()))
        offering = cluster.offerings[0]
        size = {"cpu": 90 * count, "memory": f"{count}Ti", "nvidia.com/gpu": 8 * count, "pods": count}
        node = {"name": "large", "labels": offering.place.settings["selector"]}
        kube.plane.call("POST", NODES, {"metadata": node, "status": {"capacity": size, "allocatable": size}})
        backend = KubernetesBackend(offering.site, cluster.provider, cluster.name, Clock())
        for first in range(0, count, 100):
            token = f"claim-{first}"
            tags = launch_tags(cluster.name, offering, token, "worker") | {"ray-node-status": "up-to-date"}
            backend.launch(LaunchRequest(offering, min(100, count - first), True, token, tags))
        kube.gateway.before.clear()
        words = [sys.executable, "-m", "benchmarks.kuberay", str(count), "sidecar"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
            child.stdout.readline()
            ledger.calls.clear()
            figures = json.loads(child.communicate("\n")[0])
        calls = {call: number / ROUNDS for call, number in ledger.calls.items()}
        print(
            {
                "pods": count,
                "kB a pod": len(json.dumps(kube.pods())) // count // 1000,
                "calls a round": calls,
                **figures,
            }
        )


if __name__ == "__main__":
    (sidecar if sys.argv[2:] else main)(int(sys.argv[1]) if sys.argv[1:] else 1000)
