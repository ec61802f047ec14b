"""Nodes that the file wants kept ready, by `min_workers` or `spares`, but that no pool would ever launch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ray_fallback_provider.config import labels, requirements
from ray_fallback_provider.config.checks.subject import NODE_TYPES, PROVIDER, Subject
from ray_fallback_provider.config.clouds import cloud_named
from ray_fallback_provider.config.errors import MALFORMED, Problem
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.notation import NotationError, parse_terms

Resources = Mapping[str, float]


def warnings(subject: Subject) -> Iterator[Problem]:
    if not subject.has_every_pool:
        return
    for name, spec in subject.node_types.items():
        if spec.min_workers and (pools := subject.takers(name)) and all(pool.only_for for pool in pools):
            message = "these are never launched, since every pool of this node type is `only_for: gangs`"
            remedy = "Remove it, or add a pool that takes other work."
            yield Problem((*NODE_TYPES, name, "min_workers"), message, remedy)
    with suppress(NotationError, *MALFORMED):  # which the checks report
        yield from _spares(subject)


def _spares(subject: Subject) -> Iterator[Problem]:
    if not subject.provider.spares or None in (sizes := list(_sizes(subject))):
        return
    for needs, _ in parse_terms(subject.provider.spares):
        if not any(size and all(size.get(name, 0) >= n for name, n in needs.items()) for size in sizes):
            wanted = ", ".join(f"{name}: {amount:g}" for name, amount in needs.items())
            message = f"no node type that may be bought for it has {{{wanted}}} on one node"
            yield Problem((*PROVIDER, "spares"), message, "Ask for smaller bundles, or add such a node type.")


def _sizes(subject: Subject) -> Iterator[Resources | None]:
    """The resources of each worker that loose work can get. None for one that only its cloud knows."""
    for pool in (pool for pool in subject.pools if not pool.only_for):
        cloud = cloud_named(pool.site.cloud)
        for name in (name for name in subject.admitted(pool) if subject.max_workers(name) != 0):
            spec = subject.node_types[name]
            machine = cloud.machine(cloud.merged(spec.node_config, pool.node_config))
            yield {**_resources(machine), **spec.resources} if machine else None
        for entry in subject.provider.auto_node_types:
            for machine in cloud.machines() if requirements.applies_to(entry, cloud.name) else ():
                if requirements.priority_of(entry, machine, subject.head_architecture) is not None:
                    yield _resources(machine)


def _resources(machine: MachineType) -> Resources:
    cards = labels.card_resources(machine.accelerator, machine.gpu_memory_gb) if machine.accelerator else {}
    return {**machine.resources, **cards}
