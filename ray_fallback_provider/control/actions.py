"""What a rule is given, and what it may ask the controller to do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control.alarms import Alarms, Poll
from ray_fallback_provider.control.demand.pending import Pending
from ray_fallback_provider.control.events import Event
from ray_fallback_provider.control.nodes import NodeRecord, Order, Part
from ray_fallback_provider.control.observation import Actor, Raylet
from ray_fallback_provider.control.spot import SpotRecord
from ray_fallback_provider.planning.plan import Plan
from ray_fallback_provider.planning.planner import Planner
from ray_fallback_provider.planning.snapshot import Node, Snapshot


@dataclass(frozen=True)
class View:
    """The cluster at one moment, for a rule to read."""

    now: float
    cluster: Cluster
    nodes: Mapping[str, NodeRecord]
    raylets: Mapping[str, Raylet]  # the live ones, by node id
    demand: Pending
    spot: SpotRecord
    plan: Plan  # the latest
    snapshot: Snapshot  # what that plan was made from
    planner: Planner  # for trial plans
    actors: Mapping[str, Sequence[Actor]] | None  # by Ray's node id; None unless a ReadActors has worked
    alarms: Alarms

    def reached(self, deadline: float) -> bool:
        """Whether this moment has come. If not, an alarm is set, so that a rehearsal plays a round then."""
        if self.now < deadline:
            self.alarms.deadlines.add(deadline)
        return self.now >= deadline

    def is_due(self, poll: Poll) -> bool:
        """Whether it is time for this poll. If not, it is noted among the round's alarms."""
        if self.now < poll.at:
            self.alarms.polls.add(poll)
        return self.now >= poll.at

    @property
    def planned(self) -> Sequence[Node]:
        return self.snapshot.nodes

    def alive(self, id: str) -> bool:
        return id in self.nodes and self.nodes[id].alive

    def actors_on(self, raylet: Raylet) -> Sequence[Actor] | None:
        return None if self.actors is None else self.actors.get(raylet.id, ())

    def siblings(self, node: NodeRecord) -> list[str]:
        """The other nodes that hold bundles of this one's gangs."""
        groups = node.raylet.node.groups if node.raylet else ()
        return [
            id for id, r in self.raylets.items() if id != node.id and not r.node.groups.isdisjoint(groups)
        ]


class SetOrder(NamedTuple):
    """Give a node this order, or with None take back the one that it has."""

    id: str
    order: Order | None


class SetPart(NamedTuple):
    """Mark a node as this part of a gang, or with None make it an ordinary node."""

    id: str
    part: Part | None


class SetClosed(NamedTuple):
    """Say whether a node that has not joined is to start without CPUs."""

    id: str
    closed: bool


class Resize(NamedTuple):
    """Give a raylet this many CPUs."""

    raylet: Raylet
    cpus: float


class Drain(NamedTuple):
    """Ask Ray to put no more work on a node, and to move what it can by the deadline."""

    raylet: Raylet
    why: str
    deadline: float | None


class DrainIfIdle(NamedTuple):
    """Ask Ray to give up a gang's node unless it has work. The answer is an IdleDrained."""

    raylet: Raylet
    why: str


class StopRaylet(NamedTuple):
    """End a raylet. A draining one that still holds work does not end by itself, even at its deadline."""

    raylet: Raylet


class ReadActors(NamedTuple):
    """Have Ray's table of actors in the next round's View. It can be large, so only a `fresh` one is new."""

    fresh: bool = False


class AskForRoom(NamedTuple):
    """Ask which of these queues could start `size` nodes at once. The answer is a RoomFound."""

    offerings: tuple[Offering, ...]
    size: int


class ReadPrices(NamedTuple):
    """Ask a site what these offerings cost now. The answer is a Priced."""

    site: Site
    offerings: tuple[Offering, ...]


class Retag(NamedTuple):
    """Put back tags that an instance has lost."""

    id: str
    tags: Mapping[str, str]


class StartRay(NamedTuple):
    """Tell these nodes, which start Ray by themselves, that they may."""

    ids: tuple[str, ...]


Call = (
    StartRay | Drain | Resize | DrainIfIdle | StopRaylet | AskForRoom | ReadPrices | Retag
)  # these run on a thread
Action = Event | SetOrder | SetPart | SetClosed | ReadActors | Call
Actions = Iterator[Action]


def terminate(ids: Iterable[str]) -> Actions:
    return (SetOrder(id, Order.TERMINATE) for id in ids)
