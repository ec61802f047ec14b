"""Makes ordinary node types of `auto_node_types`, and drops those that their prices speak against.

It takes two steps, because a back end prices only node types. `add` makes one of each machine that meets an
entry. The pools are then bootstrapped as usual, and `prune` keeps the offerings that are worth having.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ray_fallback_provider.config import requirements
from ray_fallback_provider.config.bootstrapped import OfferingGroup
from ray_fallback_provider.config.clouds import cloud_named
from ray_fallback_provider.config.errors import MALFORMED, Problem
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.offerings import prices_of
from ray_fallback_provider.config.parsing import BOOTSTRAP_KEY
from ray_fallback_provider.config.pools import Pool, cloud_of, pools_of
from ray_fallback_provider.config.spelling import listed


@dataclass(frozen=True)
class AutoType:
    """A node type that was made of a machine, for the entry of `auto_node_types` with that index."""

    machine: MachineType
    entry: int


class AutoTypes:
    """The node types that one bootstrap makes. It edits the config's `available_node_types` in place."""

    def __init__(self, config: dict[str, Any], provider: ProviderConfig) -> None:
        self.made: dict[str, AutoType] = {}
        self.priority_entries: dict[str, int] = {}  # by node type, the entry whose order gave its priority
        self._config, self._provider, self._entries = config, provider, provider.auto_node_types
        self._types = config["available_node_types"]
        self._sold: set[tuple[str, str]] = set()  # pool and node type
        self._met_by_declared: set[int] = set()
        self._offered: set[int] = set()  # the entries that some pool has a machine for, at whatever price
        self._in_other_markets: dict[int, tuple[MachineType, Collection[str]]] = {}  # by entry
        for name, facts in config["provider"].get(BOOTSTRAP_KEY, {}).get("node_types", {}).items():
            if facts.get("auto_entry") is not None:  # an earlier bootstrap's
                self._types.pop(name, None)
            elif facts.get("priority_entry") is not None:
                self._types.get(name, {}).pop("priority", None)
        self._declared = {
            self._machine_name(name): name
            for name, spec in self._types.items()
            if name != config["head_node_type"] or spec.get("max_workers")
        }

    def wants_catalog(self, pool: Pool) -> bool:
        cloud = pool.site.cloud
        applies = any(requirements.applies_to(entry, cloud) for entry in self._entries)
        return applies and bool(cloud_named(cloud).machines())

    def add(self, pool: Pool, sold: Sequence[MachineType]) -> None:
        """Make a node type of each of the pool's machines that an entry asks for, unless it is declared."""
        head = self._types[self._config["head_node_type"]]["node_config"]
        architecture = requirements.head_architecture(head, sold)
        cloud = cloud_named(pool.site.cloud)
        # With the prices that are known before the cloud is asked.
        usual = {machine.node_type: machine.price for machine in cloud.machines()} | self._provider.prices
        machines = [
            replace(m, price=usual.get(m.node_type)) for m in sold if pool.admits(m.node_type, m.node_config)
        ]
        named = {*(pool.node_types or ()), *pool.prices, *self._provider.prices}
        priorities: dict[str, dict[int, int]] = defaultdict(dict)  # by node type and entry
        for index, entry in enumerate(self._entries):
            if not requirements.applies_to(entry, cloud.name) or entry.max_workers == 0:
                continue
            market = requirements.market_of(entry, pool)
            ranks = {m.node_type: requirements.priority_of(entry, m, architecture) for m in machines}
            meeting = [machine for machine in machines if ranks[machine.node_type] is not None]
            met = [machine for machine in meeting if market in cloud.markets(machine.name)]
            if meeting and not met:
                self._in_other_markets[index] = meeting[0], cloud.markets(meeting[0].name)
            if met:
                self._offered.add(index)
            # Only the cloud knows which of several like machines a reservation holds.
            for machine in (
                met if entry.families or market == "reserved" else requirements.thinned(met, named)
            ):
                priorities[machine.node_type][index] = ranks[machine.node_type] or 0
        for machine in machines:
            if by_entry := priorities.get(machine.node_type):
                index = self._entry_for(machine, list(by_entry))
                self._make(pool, machine, index, by_entry[index])

    def leaves_out(self, pool: Pool, node_type: str) -> bool:
        """Whether this node type was made for other pools only."""
        return node_type in self.made and (pool.name, node_type) not in self._sold

    def prune(self, groups: Sequence[OfferingGroup], warn: Callable[[str], None]) -> list[OfferingGroup]:
        """Without the made types' groups that cost too much, or that another beats in every way."""
        pools = {pool.name: pool for pool in pools_of(self._provider)}
        price: dict[int, float | None] = {}  # by the group's index
        unpriced = set()
        for index, group in enumerate(groups):
            if made := self.made.get(group.node_type):
                usd = prices_of(self._provider, pools[group.pool], group, group.places[0])[1]
                cap = self._entries[made.entry].max_usd_per_hour
                if usd is None and (cap is not None or self._provider.spend_cap_key):
                    unpriced.add(group.node_type)
                elif cap is None or (usd or 0) <= cap:
                    price[index] = usd
        if unpriced:
            warn(f"auto_node_types leaves out {listed(sorted(unpriced))}: a cap needs their prices.")
        rivals = defaultdict(list)
        for index, usd in price.items():
            if usd and not groups[index].zero_quota:
                rivals[groups[index].pool].append((groups[index], usd))
        kept = [
            group
            for index, group in enumerate(groups)
            if group.node_type not in self.made
            or (
                index in price
                and not self._is_beaten(pools[group.pool], group, price[index], rivals[group.pool])
            )
        ]
        for name in self.made.keys() - {group.node_type for group in kept}:
            del self.made[name], self._types[name]
        return kept

    def problems(self) -> Iterator[Problem]:
        """One for each entry that gave no node type, although no other entry took its machines."""
        served = {made.entry for made in self.made.values()} | self._met_by_declared
        head = self._types[self._config["head_node_type"]]["node_config"]
        for index, entry in enumerate(self._entries):
            architecture = requirements.head_architecture(head)
            shared = (requirements.priority_of(entry, m.machine, architecture) for m in self.made.values())
            if index not in served and entry.max_workers != 0 and all(rank is None for rank in shared):
                yield Problem(("provider", "auto_node_types", index), *self._why_empty(index))

    def _why_empty(self, index: int) -> tuple[str, str]:
        """The message and the remedy for an entry that gave no node type."""
        message = "no machine that the pools offer meets it"
        if index in self._offered and self._entries[index].max_usd_per_hour is not None:
            return f"{message} within its `max_usd_per_hour`", "Raise that, or ask for less."
        if index in self._in_other_markets and index not in self._offered:
            return requirements.sold_elsewhere(*self._in_other_markets[index])
        return message, "Ask for less, or add a region."

    def _machine_name(self, node_type: str) -> str | None:
        """The name that the machine of a declared node type would be given."""
        node_config = self._types[node_type]["node_config"]
        cloud = cloud_named(cloud_of(node_config) or "")
        with suppress(*MALFORMED):  # which its back end will report
            if machine := cloud.machine(node_config):
                return machine.node_type
        return cloud.instance_type(node_type, node_config)

    def _entry_for(self, machine: MachineType, indexes: list[int]) -> int:
        """The first that can probably afford it, or else the one with the highest cap."""
        caps = {index: self._entries[index].max_usd_per_hour for index in indexes}
        price = machine.price or math.inf
        affording = (index for index, cap in caps.items() if cap is None or price <= cap)
        return next(affording, max(caps, key=lambda index: caps[index] or 0))

    def _make(self, pool: Pool, machine: MachineType, index: int, priority: int) -> None:
        name, entry = machine.node_type, self._entries[index]
        if name in self._declared or (name in self._types and name not in self.made):
            if (declared := self._declared.get(name)) and "priority" not in self._types[declared]:
                self._types[declared]["priority"], self.priority_entries[declared] = priority, index
            self._met_by_declared.add(index)
            return
        self._sold.add((pool.name, name))
        if name not in self.made:
            self.made[name], self.priority_entries[name] = AutoType(machine, index), index
            self._types[name] = {
                "node_config": copy.deepcopy(
                    cloud_named(pool.site.cloud).merged(entry.node_config, machine.node_config)
                ),
                "resources": {},
                "min_workers": 0,
                "max_workers": min(entry.max_workers or math.inf, self._config["max_workers"]),
                "priority": priority,
            }

    def _is_beaten(
        self, pool: Pool, group: OfferingGroup, usd: float | None, rivals: list[tuple[OfferingGroup, float]]
    ) -> bool:
        """By a type of the same entry and card, in all its zones, with no less of anything for no more."""
        if not usd or group.node_type in (pool.node_types or ()):
            return False
        kind, own = self._measure(group, usd)
        zones = {place.zone for place in group.places}
        for rival, rivals_usd in rivals:
            rivals_kind, theirs = self._measure(rival, rivals_usd)
            better = (
                rivals_kind == kind
                and theirs != own
                and all(a >= b for a, b in zip(theirs, own, strict=True))
            )
            if better and zones <= {place.zone for place in rival.places}:
                return True
        return False

    def _measure(self, group: OfferingGroup, usd: float) -> tuple[object, tuple[float, ...]]:
        """What must be equal for two groups to be compared, and the figures in which more is better."""
        made = self.made[group.node_type]
        machine = made.machine
        kind = (
            made.entry,
            group.market,
            machine.architecture,
            machine.accelerator,
            machine.gpu_memory_gb,
            machine.burstable,
        )
        return kind, (machine.gpus, machine.resources["CPU"], machine.memory_mib, -usd)
