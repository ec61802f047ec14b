"""What the clouds' machines have, from tables that ship with the package."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from ray_fallback_provider.backends.ec2.catalog import quota_group, resources_of
from ray_fallback_provider.config.pools import Pool
from ray_fallback_provider.sandbox.gce import catalog as gce_catalog


class Machine(NamedTuple):
    resources: dict[str, int]  # of a worker
    quota_group: str = ""
    price: float | None = None  # on demand, and only illustrative


@cache
def ec2_types() -> dict[str, list[Any]]:
    """vCPUs, MiB, price and accelerators by name. `python -m tests.planning.ec2_types` writes the table."""
    families = json.loads(files(__package__).joinpath("ec2_types.json").read_bytes())
    return {f"{family}.{size}": facts for family, sizes in families.items() for size, facts in sizes.items()}


def name_of(node_config: Mapping[str, Any]) -> str:
    """Empty where only a launch template says it."""
    return str(node_config.get("InstanceType") or node_config.get("machineType") or "").rpartition("/")[2]


def describe(pool: Pool, node_config: Mapping[str, Any]) -> Machine | None:
    return _on_ec2(name_of(node_config)) if pool.site.cloud == "aws" else _on_gce(node_config)


def _on_ec2(name: str) -> Machine | None:
    if name not in ec2_types():
        return None
    cpus, mebibytes, price, accelerators = ec2_types()[name]
    facts = {"VCpuInfo": {"DefaultVCpus": cpus}, "MemoryInfo": {"SizeInMiB": mebibytes}}
    return Machine(resources_of(facts, is_head=False) | accelerators, quota_group(name), price)


def _on_gce(node_config: Mapping[str, Any]) -> Machine | None:
    """With no price, since the real back end reads none either."""
    from ray_fallback_provider.backends.gce.catalog import Hardware, attached_gpus

    facts = gce_catalog.machine_type(name_of(node_config))
    if facts is None:
        return None
    gpu, gpus = attached_gpus(node_config)
    for built_in in facts.get("accelerators", ()):
        gpu, gpus = gpu or built_in["guestAcceleratorType"], built_in["guestAcceleratorCount"]
    hardware = Hardware(facts["name"], facts["guestCpus"], facts["memoryMb"], False, gpu, gpus)
    return Machine(hardware.resources(is_head=False), hardware.quota_group)
