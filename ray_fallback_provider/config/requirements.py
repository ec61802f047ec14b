"""Which machines of a catalog meet an entry of `auto_node_types`."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ray_fallback_provider.config.clouds import cloud_named, clouds
from ray_fallback_provider.config.errors import MALFORMED
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.models import AutoNodeTypes
from ray_fallback_provider.config.pools import Pool, cloud_of
from ray_fallback_provider.config.spelling import letters, listed
from ray_fallback_provider.config.values import MARKETS, Market

ANY, NONE = "any", "none"


def card_names(machine: MachineType) -> list[str]:
    """What `accelerators` may call its GPUs."""
    if not machine.gpus or not machine.accelerator:
        return []
    return [machine.accelerator, f"{machine.accelerator}-{machine.gpu_memory_gb}G"]


def card_key(name: str) -> str:
    """The same for `A100-80G`, `a100_80gb` and `nvidia-a100-80gb`."""
    return re.sub(r"^(nvidia)?(tesla)?|(?<=\dg)b$", "", letters(name))


def head_architecture(node_config: Mapping[str, Any], sold: Iterable[MachineType] = ()) -> str:
    """x86, unless the built-in catalog or `sold` says that this node_config's machine is not."""
    if (name := cloud_of(node_config)) is None:
        return "x86_64"
    cloud = cloud_named(name)
    written = cloud.instance_type("", node_config)
    machine = next((each for each in sold if each.name == written), None)
    machine = machine or cloud.machine({cloud.machine_key: node_config.get(cloud.machine_key, "")})
    return machine.architecture if machine else "x86_64"


def applies_to(entry: AutoNodeTypes, cloud: str) -> bool:
    """An entry whose node_config has keys of one cloud is for that cloud alone."""
    spoken = [
        name for name, each in clouds().items() if any(k in each.node_config_keys for k in entry.node_config)
    ]
    return not spoken or cloud in spoken


def priority_of(entry: AutoNodeTypes, machine: MachineType, architecture: str) -> int | None:
    """None if the machine does not meet the entry. The last of its `accelerators` has 0, the one before 1."""
    if (
        machine.resources["CPU"] < entry.min_cpus
        or machine.memory_mib < entry.min_memory_gb * 1024
        or machine.gpu_memory_gb < entry.min_gpu_memory_gb
        or entry.gpus not in (None, machine.gpus)
    ):
        return None
    if entry.families and not any(is_of_family(machine, family) for family in entry.families):
        return None
    usual = (
        machine.architecture == architecture
        and not machine.burstable
        and machine.whole_nvidia == bool(machine.gpus)
    )
    if not (entry.families or usual):
        return None
    implied = [ANY, NONE] if entry.families or entry.gpus or entry.min_gpu_memory_gb else [NONE]
    own = {card_key(name) for name in card_names(machine)}
    if entry.families or not machine.niche:  # which otherwise only its card's name can ask for
        own.add(ANY if machine.gpus else NONE)
    wanted = [card_key(name) for name in entry.accelerators]
    if not wanted:
        return 0 if own.intersection(implied) else None
    return next((len(wanted) - 1 - index for index, name in enumerate(wanted) if name in own), None)


def market_of(entry: AutoNodeTypes, pool: Pool) -> Market:
    """The market in which the pool buys the entry's machines."""
    with suppress(*MALFORMED):  # which its back end will report
        return pool.market or cloud_named(pool.site.cloud).stated_market(entry.node_config) or "on-demand"
    return "on-demand"


def sold_elsewhere(machine: MachineType, markets: Collection[str]) -> tuple[str, str]:
    """The message and the remedy for an entry whose machines are only in markets that no pool has."""
    sold = [market for market in MARKETS if market in markets]
    message = f"`{machine.name}` meets it, but is sold only in these markets: {listed(sold)}"
    return message, f"Add a pool with `market: {sold[0]}`."


def is_of_family(machine: MachineType, family: str) -> bool:
    """`family` may also be more of the name, such as `a3-highgpu`, or all of it."""
    family = family.lower()
    return family in (machine.family, machine.name) or (
        family.startswith(f"{machine.family}-") and machine.name.startswith(f"{family}-")
    )


def thinned(machines: Iterable[MachineType], keep: Collection[str]) -> list[MachineType]:
    """Of machines with no GPU, one for each number of vCPUs and rough memory per vCPU, and those in `keep`.

    A cloud has hundreds that differ only in processor, disk or network, too many to price at each `ray up`.
    The one that stays is the cheapest by the built-in catalog. Then come the shortest name of a family,
    since each letter is an extra that costs money, and the most memory.
    """
    kinds: dict[object, MachineType] = {}
    newest_first = sorted(machines, key=lambda machine: machine.name, reverse=True)
    for machine in sorted(newest_first, key=lambda m: (m.price or math.inf, len(m.family), -m.memory_mib)):
        cpus = machine.resources["CPU"]
        kept = machine.gpus or machine.node_type in keep
        kinds.setdefault(
            machine.node_type if kept else (cpus, round(math.log2(machine.memory_mib / cpus))), machine
        )
    return list(kinds.values())
