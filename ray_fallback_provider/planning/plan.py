"""What the planner answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.planning.demand import DemandId
from ray_fallback_provider.planning.snapshot import Load

WaitCause = Literal[
    "shortage",
    "wait_seconds",
    "max_workers",
    "max_nodes",
    "max_gpus",
    "max_usd_per_hour",
    "max_usd_per_month",
    "team",  # its team's `max_gpus`
    "upscaling_speed",
    "making_room",  # for an earlier gang; only the control loop says this
    "busy",  # no offering could host it, but a node that is there could
    "selector",
    "too_large",
]


@dataclass(frozen=True)
class Launch:
    """Nodes of one offering, to be asked for in one call."""

    offering: Offering
    loads: tuple[Load, ...]  # one for each node
    demand: tuple[DemandId, ...]  # the keys of all that it serves
    gangs: tuple[DemandId, ...] = ()  # those of them that are gangs
    whole: bool = False  # all or nothing

    @property
    def count(self) -> int:
        return len(self.loads)

    @property
    def node_type(self) -> str:
        return self.offering.node_type

    @property
    def pool(self) -> str:
        return self.offering.pool.name

    @property
    def zone(self) -> str:
        return self.offering.zone

    @property
    def market(self) -> str:
        return self.offering.market


@dataclass(frozen=True)
class Waiting:
    """Demand that the plan leaves without nodes, and why."""

    demand: DemandId
    what: str  # such as "gang of 4 x {GPU: 8}"
    cause: WaitCause
    reason: str  # why it waits; the same words for as long as the same things hold
    remedy: str  # what would help
    count: int = 1  # tasks left over
    offerings: tuple[str, ...] = ()  # keys of those that it could use but for a shortage
    capped: bool = False  # besides its shortages, a limit keeps it from some offering

    @property
    def limited(self) -> bool:
        """Whether more room under a limit could get it nodes."""
        return self.capped or self.cause in ("max_workers", "max_nodes", "max_gpus", "max_usd_per_hour")

    @property
    def infeasible(self) -> bool:
        """No allowed offering and no node could ever host it."""
        return self.cause in ("selector", "too_large")

    def __str__(self) -> str:
        return f"{self.what} waits because {self.reason}; {self.remedy}."


@dataclass(frozen=True)
class Plan:
    """What to launch and remove for one snapshot, and why the rest of the demand waits."""

    launches: tuple[Launch, ...] = ()  # a gang's own come in the order in which to try them
    waiting: tuple[Waiting, ...] = ()
    # By demand key, the nodes of the snapshot that it counts on. Every served gang has an entry. A
    # waiting gang has none, unless it only waits out a pool's `wait_seconds`.
    hosts: Mapping[DemandId, frozenset[str]] = field(default_factory=dict)
    # Ids of idle nodes that nothing counts on, and whose removal lets waiting work be bought.
    removals: tuple[str, ...] = ()
