"""A gang of three 8-GPU bundles that must share a zone. Each reports where it runs."""

import inspect
import json
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

BUNDLES = 3
MARKER = "bundle: "
# An older Ray has no way to ask for one zone. The demo then sets the provider's `gang_scope`.
HAS_TOPOLOGY = "topology_strategy" in inspect.signature(ray.util.placement_group).parameters


def where_am_i() -> dict[str, Any]:
    context = ray.get_runtime_context()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    return {"node": node["NodeName"], "gpus": len(ray.get_gpu_ids()), "labels": node["Labels"]}


def main() -> None:
    ray.init()
    one_zone = {"topology_strategy": {"ray.io/availability-zone": "STRICT_PACK"}} if HAS_TOPOLOGY else {}
    gang = ray.util.placement_group([{"GPU": 8}] * BUNDLES, **one_zone)
    task = ray.remote(num_gpus=8, num_cpus=0)(where_am_i)
    tasks = [
        task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(gang, index)).remote()
        for index in range(BUNDLES)
    ]
    for report in ray.get(tasks):
        print(MARKER + json.dumps(report))


if __name__ == "__main__":
    main()
