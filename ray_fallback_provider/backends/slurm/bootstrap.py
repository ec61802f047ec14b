"""Turns pools and node types into offerings, and finds what would stop them. It changes nothing in Slurm."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray_fallback_provider.backends.slurm import flags as sbatch
from ray_fallback_provider.backends.slurm.flags import Shape
from ray_fallback_provider.backends.slurm.grant import MEGABYTE
from ray_fallback_provider.backends.slurm.jobs import parse_duration
from ray_fallback_provider.backends.slurm.partitions import Host, Partition
from ray_fallback_provider.backends.slurm.submission import SHARES_HOSTS, pool_flags
from ray_fallback_provider.config.bootstrapped import OfferingGroup, Place
from ray_fallback_provider.config.errors import ConfigError, KeyPath, Problem
from ray_fallback_provider.config.pools import Pool


def written_problems(
    config: Mapping[str, Any], pools: Sequence[Pool], node_types: Sequence[str]
) -> list[Problem]:
    """Those that show without asking Slurm."""
    problems = []
    for pool in pools:
        problems += sbatch.pool_problems(pool.node_config, (*pool.path, "node_config"))
        if "," in (pool.partition or ""):
            remedy = "Make a pool for each, in the order to try them."
            problems.append(Problem((*pool.path, "partition"), "a pool is one partition", remedy))
    for name in node_types:
        spec, path = config["available_node_types"][name], ("available_node_types", name)
        found = sbatch.node_type_problems(spec["node_config"], (*path, "node_config"))
        problems += found or _overstated(spec, path)
    return problems


def _overstated(spec: Mapping[str, Any], path: KeyPath) -> Iterator[Problem]:
    """Work would be planned onto resources that no node ever has."""
    shape = sbatch.shape_of(spec["node_config"]["sbatch"] or {})
    asked = {"CPU": shape.cpus, "GPU": shape.gpus, "memory": (shape.memory_mb or 0) * MEGABYTE or None}
    for resource, amount in asked.items():
        stated = (spec.get("resources") or {}).get(resource, 0)
        if amount is not None and not shape.exclusive and stated > amount:
            yield Problem(
                (*path, "resources", resource),
                f"this is {stated}, but the sbatch flags ask Slurm for {amount}",
                "Remove it, or ask for more under node_config.sbatch.",
            )


def partition_of(pool: Pool, partitions: Mapping[str, Partition]) -> Partition:
    name = pool.partition or next((p.name for p in partitions.values() if p.default), "")
    if name not in partitions:
        raise ConfigError.at(
            (*pool.path, "partition"),
            f"Slurm has no partition {name!r}" if name else "Slurm has no default partition",
            f"Name one of: {', '.join(partitions)}.",
        )
    return partitions[name]


def shape_in(flags: sbatch.Flags, partition: Partition) -> Shape:
    """With the memory that the partition gives to a job that names none."""
    shape = sbatch.shape_of(flags)
    if shape.memory_mb is not None or not shape.cpus:
        return shape
    by_cpu = partition.memory_mb_per_cpu and partition.memory_mb_per_cpu * shape.cpus
    return replace(shape, memory_mb=by_cpu or partition.memory_mb_per_host)


def group_of(
    config: Mapping[str, Any], pool: Pool, node_type: str, partition: Partition, hosts: Sequence[Host]
) -> OfferingGroup | None:
    """None if no host of the partition could ever hold such a node."""
    flags = pool_flags(pool, config["available_node_types"][node_type]["node_config"]["sbatch"] or {})
    shape = shape_in(flags, partition)
    constraint = str(flags.get("constraint", ""))
    sizes = [h.total for h in hosts if h.partition == partition.name and h.meets(constraint)]
    sizes = [size for size in sizes if size.fit(shape)]
    if not sizes:
        return None
    memory_mb = min(size.memory_mb for size in sizes) if shape.memory_mb == 0 else shape.memory_mb
    resources = {
        "CPU": shape.cpus or min(size.cpus for size in sizes),
        "GPU": shape.gpus,
        "memory": (memory_mb or 0) * MEGABYTE,
        **shape.accelerator,
    }
    # A default that counts by the host would be split among the nodes that share one.
    memory_by_task = sbatch.shape_of(flags).memory_mb is not None or not partition.memory_mb_per_host
    shares_hosts = shape.shares_hosts and memory_by_task and any(size.fit(shape) > 1 for size in sizes)
    queue = (partition.name, flags.get("qos"), flags.get("account"), pool.constraint)
    return OfferingGroup(
        pool=pool.name,
        node_type=node_type,
        instance_type=node_type,
        market="on-demand",
        places=(
            Place(
                zone=partition.name,
                stock_id=":".join(str(part or "") for part in queue).rstrip(":"),
                settings={SHARES_HOSTS: shares_hosts},
            ),
        ),
        resources={name: amount for name, amount in resources.items() if amount},
        node_config={"sbatch": flags},
    )


def live_problems(
    config: Mapping[str, Any], pool: Pool, node_types: Sequence[str], part: Partition, hosts: Sequence[Host]
) -> Iterator[Problem]:
    if part.state != "UP":
        remedy = "Its jobs go to the next pool until it is up."
        yield Problem((*pool.path, "partition"), f"partition {part.name} is {part.state.lower()}", remedy)
    groups = {name: group_of(config, pool, name, part, hosts) for name in node_types}
    for name, group in groups.items():
        path = ("available_node_types", name, "node_config", "sbatch")
        if group is None:
            # A pool need not hold every node type, unless it lists it or would hold none.
            if pool.node_types or not any(groups.values()):
                message = f"no host of partition {part.name} has what these flags ask for"
                yield Problem(path, message, f"Ask for less, or keep it out of pool {pool.name}.")
            continue
        seconds = parse_duration(str(group.node_config["sbatch"].get("time", "")))
        if seconds and part.max_seconds and seconds > part.max_seconds:
            yield Problem(
                (*path, "time"),
                f"partition {part.name} allows {part.max_seconds // 60} minutes",
                f"Ask for less, here or in the node_config of pool {pool.name}.",
            )
