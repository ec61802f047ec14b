"""What the in-memory clouds sell. Prices are round figures for tests, not any cloud's price list."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_fallback_provider.backends.slurm.flags import shape_of
from ray_fallback_provider.backends.slurm.submission import pool_flags
from ray_fallback_provider.config import labels
from ray_fallback_provider.config.bootstrapped import OfferingGroup, Place
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.config.models import Market
from ray_fallback_provider.config.pools import Pool
from ray_fallback_provider.sandbox.scenario import Scenario

SPOT_SHARE = 0.4  # of the on-demand price

# CPUs, GiB, GPUs, accelerator, quota group, USD an hour
MACHINES: dict[str, tuple[int, int, int, str, str, float]] = {
    "m5.large": (2, 8, 0, "", "standard", 0.1),
    "m5.4xlarge": (16, 64, 0, "", "standard", 0.8),
    "g4dn.xlarge": (4, 16, 1, "T4", "G", 0.5),
    "g4dn.12xlarge": (48, 192, 4, "T4", "G", 4.0),
    "g5.xlarge": (4, 16, 1, "A10G", "G", 1.0),
    "g5.4xlarge": (16, 64, 1, "A10G", "G", 1.6),
    "g5.12xlarge": (48, 192, 4, "A10G", "G", 5.7),
    "g5.48xlarge": (192, 768, 8, "A10G", "G", 16.0),
    "p4d.24xlarge": (96, 1152, 8, "A100", "P", 22.0),
    "n2-standard-2": (2, 8, 0, "", "N2", 0.1),
    "g2-standard-4": (4, 16, 1, "L4", "L4", 0.7),
    "g2-standard-48": (48, 192, 4, "L4", "L4", 4.0),
    "a2-highgpu-1g": (12, 85, 1, "A100", "A100", 3.7),
    "a2-highgpu-8g": (96, 680, 8, "A100", "A100", 29.0),
}


def groups_of(
    config: Mapping[str, Any], pool: Pool, node_types: Sequence[str], scenario: Scenario
) -> list[OfferingGroup]:
    groups = []
    for node_type in node_types:
        spec = config["available_node_types"][node_type]
        node_config = {**spec["node_config"], **pool.node_config}
        if pool.site.cloud == "slurm":
            node_config["sbatch"] = pool_flags(pool, spec["node_config"]["sbatch"] or {})
        group = _queued if pool.site.cloud == "slurm" else _rented
        groups.append(group(pool, node_type, node_config, _market(pool, spec, node_config), scenario))
    return [group for group in groups if group.places]


def _market(pool: Pool, spec: Mapping[str, Any], node_config: Mapping[str, Any]) -> Market:
    spot = node_config.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
    return pool.market or spec.get("labels", {}).get(labels.MARKET) or ("spot" if spot else "on-demand")


def _rented(
    pool: Pool, node_type: str, node_config: dict[str, Any], market: Market, scenario: Scenario
) -> OfferingGroup:
    instance_type = node_config.get("InstanceType") or node_config["machineType"]
    if instance_type not in MACHINES:
        raise ConfigError.at(
            ("available_node_types", node_type, "node_config"),
            f"the in-memory clouds do not sell {instance_type}",
            f"Use one of {', '.join(MACHINES)}.",
        )
    cpus, gibibytes, gpus, accelerator, quota_group, price = MACHINES[instance_type]
    resources = {"CPU": cpus, "memory": int(gibibytes * 0.7 * 2**30)}
    if gpus:
        resources |= {"GPU": gpus, labels.ACCELERATOR_RESOURCE + accelerator: 1}
    dash = "-" if pool.site.cloud == "gcp" else ""
    zones = pool.zones or [f"{pool.site.region}{dash}{letter}" for letter in "abc"]
    if market == "reserved":
        places = [
            Place(zone=reservation.zone, stock_id=reservation.id)
            for reservation in scenario.reservations
            if reservation.id in pool.reservation_ids and reservation.instance_type == instance_type
        ]
    else:
        places = [Place(zone=zone, price=price * SPOT_SHARE if market == "spot" else None) for zone in zones]
    return OfferingGroup(
        pool=pool.name,
        node_type=node_type,
        instance_type=instance_type,
        market=market,
        places=tuple(places),
        resources=resources,
        node_config=node_config,
        on_demand_price=price,
        quota_group=quota_group,
        one_zone=pool.placement_group is not None,
    )


def _queued(
    pool: Pool, node_type: str, node_config: dict[str, Any], market: Market, scenario: Scenario
) -> OfferingGroup:
    partitions = scenario.slurm.partitions if scenario.slurm else {}
    name = pool.partition or next(iter(partitions), "default")
    if partitions and name not in partitions:
        remedy = f"Add it under `slurm.partitions`, or name one of: {', '.join(partitions)}."
        raise ConfigError.at((*pool.path, "partition"), f"the scenario has no partition {name!r}", remedy)
    shape = shape_of(node_config["sbatch"])
    partition = partitions.get(name)
    resources = {
        "CPU": shape.cpus or (partition and partition.cpus) or 1,
        "GPU": shape.gpus,
        "memory": (shape.memory_mb or 0) << 20,
        labels.ACCELERATOR_RESOURCE + shape.gpu_type.upper(): int(bool(shape.gpu_type and shape.gpus)),
    }
    too_large = partition is not None and shape.gpus > partition.gpus
    return OfferingGroup(
        pool=pool.name,
        node_type=node_type,
        instance_type=node_type,
        market="on-demand",
        places=() if too_large else (Place(zone=name, stock_id=name),),
        resources={resource: amount for resource, amount in resources.items() if amount},
        node_config=node_config,
    )
