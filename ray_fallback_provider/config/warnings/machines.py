"""Machines that the built-in catalog doubts. It may be out of date, so only the cloud can refuse them."""

from collections.abc import Iterator
from contextlib import suppress

from ray_fallback_provider.config import labels
from ray_fallback_provider.config.checks.subject import NODE_TYPES, Subject
from ray_fallback_provider.config.clouds import cloud_named
from ray_fallback_provider.config.errors import MALFORMED, Problem
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.spelling import closest, letters, shown


def warnings(subject: Subject) -> Iterator[Problem]:
    for name, spec in subject.node_types.items():
        if (of_cloud := subject.clouds[name]) is None:
            continue
        cloud, path = cloud_named(of_cloud), (*NODE_TYPES, name, "node_config")
        with suppress(*MALFORMED):
            machine, written = cloud.machine(spec.node_config), subject.instance_type(name)
            if machine is None and written and (meant := closest(written, cloud.machine_names(), 0.8)):
                remedy = f"Did you mean `{meant}`? If it is a newer type, `check --cloud` will find it."
                yield Problem(
                    (*path, cloud.machine_key), f"{shown(written)} is not in the built-in catalog", remedy
                )
            yield from cloud.node_warnings(spec.node_config, path)
            for pool, node_config in zip(subject.takers(name), subject.node_configs(name), strict=True):
                at = subject.where(pool, "node_config")
                yield from (
                    w for w in cloud.node_warnings(node_config, at) if w.path[len(at)] in pool.node_config
                )
            if machine and all(cloud.machine(each) == machine for each in subject.node_configs(name)):
                yield from _overstated(subject, name, machine)


def _overstated(subject: Subject, name: str, machine: MachineType) -> Iterator[Problem]:
    """Ray believes what a node type states, and would place work on cards that are not there."""
    spec, path = subject.node_types[name], (*NODE_TYPES, name)
    if (gpus := spec.resources.get("GPU", 0)) > machine.gpus:
        message = f"this is {gpus}, but `{machine.name}` has {machine.gpus or 'no GPU'}"
        yield Problem((*path, "resources", "GPU"), message, "Remove it, or choose a machine that has them.")
        return
    stated: dict[tuple[str, str], str | None] = {
        ("labels", labels.ACCELERATOR): spec.labels.get(labels.ACCELERATOR)
    }
    for card in labels.accelerators_of(spec.resources):
        stated["resources", labels.ACCELERATOR_RESOURCE + card] = card
    own = letters(machine.accelerator or "")
    for key, named in stated.items():
        # `A100-80G` for an A100, or `A10` for an A10G, is a name of the user's own.
        if named and not (own and (own in letters(named) or own.removesuffix("g") == letters(named))):
            message = (
                f"this is {shown(named)}, but `{machine.name}` has {machine.accelerator or 'no accelerator'}"
            )
            yield Problem((*path, *key), message, "Remove it, or choose a machine that has that card.")
