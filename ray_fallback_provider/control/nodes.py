"""One record for each node, from the claim that asks for it until it is gone."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal, NamedTuple

from ray_fallback_provider.backends.base import Instance, Notice, State
from ray_fallback_provider.clock import SteadyClock
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.observation import Observation, Raylet
from ray_fallback_provider.control.offerings import OfferingIndex
from ray_fallback_provider.control.report import NodeState
from ray_fallback_provider.planning.demand import DemandId
from ray_fallback_provider.planning.snapshot import Load, Node


class Phase(Enum):
    """Where a node is in its life. PHASES says what follows from each."""

    REQUESTED = "requested"  # its launch call has no answer yet
    QUEUED = "queued"
    HELD = "held"  # delivered, but kept from Ray until the rest of its gang is
    BOOTING = "booting"
    RUNNING = "running"
    DRAINING = "draining"
    RESTARTING = "restarting"  # being emptied, so that Ray can be started on it again
    ENDING = "ending"
    STOPPED = "stopped"
    GONE = "gone"


class PhaseRow(NamedTuple):
    """What a phase means to Ray, to the planner and to the user."""

    shown: bool  # Ray installs what it is shown, and takes the rest to have ended
    counts: Literal["as room", "against limits", "no"]  # room for work also counts against the limits
    status: NodeState | None


PHASES = {
    Phase.REQUESTED: PhaseRow(False, "as room", "launching"),
    Phase.QUEUED: PhaseRow(False, "as room", "queued"),
    Phase.HELD: PhaseRow(False, "as room", "booting"),
    Phase.BOOTING: PhaseRow(True, "as room", "booting"),
    Phase.RUNNING: PhaseRow(True, "as room", "running"),
    Phase.DRAINING: PhaseRow(True, "against limits", "leaving"),
    Phase.RESTARTING: PhaseRow(False, "as room", "booting"),
    Phase.ENDING: PhaseRow(False, "against limits", "leaving"),
    Phase.STOPPED: PhaseRow(False, "no", None),
    Phase.GONE: PhaseRow(False, "no", None),
}


class Order(Enum):
    """What we have decided to do with a node. The last two cannot be taken back."""

    RESTART = "restart"
    DRAIN = "drain"
    RELEASE = "release"  # stopping it will do, where its cloud can start it again
    TERMINATE = "terminate"


@dataclass(frozen=True)
class Part:
    """Marks a node that was bought for gangs which have not started. If they fall short, it is given back."""

    gangs: frozenset[DemandId]
    since: float
    held: bool = False  # from Ray, so that no task lands on it and stands in the way of a rollback
    short_since: float | None = None


@dataclass(eq=False)
class NodeRecord:
    """All that is known of one node. Only `Nodes` changes it."""

    id: str
    phase: Phase = Phase.GONE
    since: float = 0  # when it entered that phase
    # What the cloud says. A raylet can run before any listing shows its instance.
    instance: Instance | None = None
    notice: Notice | None = None
    # What the cluster file makes of that.
    offering: Offering | None = None
    node_type: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    price: float | None = None
    top_price: float | None = None
    # What Ray says.
    raylet: Raylet | None = None
    dropped: bool = False  # Ray is draining it, or has given it up
    adopted_at: float | None = None  # when Ray began to install it, until it joins
    setup_failure: str = ""
    # What we want of it.
    claim: str = ""  # the token of its claim, while that has no answer
    load: Load = ()  # what it was bought for, until it joins
    part: Part | None = None
    replaces: Collection[str] = ()  # the ids of interrupted nodes
    order: Order | None = None
    closed: bool = False  # it is to join without CPUs, so that its gang gets it before any task

    @property
    def is_head(self) -> bool:
        return self.instance.is_head if self.instance else bool(self.raylet and self.raylet.node.is_head)

    @property
    def ending(self) -> bool:
        return self.order in (Order.RELEASE, Order.TERMINATE)

    @property
    def alive(self) -> bool:
        """Whether its instance exists and we mean to keep it."""
        return self.instance is not None and self.instance.live and not self.ending

    def for_planner(self, wanted: Callable[[DemandId], bool], kept: Collection[str]) -> Node:
        """`wanted` says whether a gang still waits. Nodes whose ids are `kept` are never called idle."""
        seen = self.raylet.node if self.raylet and self.phase is not Phase.RESTARTING else None
        return Node(
            self.id,
            self.node_type,
            labels={**self.labels, **seen.labels} if seen else self.labels,
            total=seen.total if seen else self.resources,
            free=seen.free if seen else self.resources,
            top_price=self.top_price or 0,
            is_head=self.is_head,
            joined=seen is not None,
            leaving=PHASES[self.phase].counts != "as room",
            part=self.part is not None and any(map(wanted, self.part.gangs)),
            load=() if seen else self.load,
            gangs=self.part.gangs if self.part else frozenset(),
            groups=seen.groups if seen else frozenset(),
            gang_gpus=seen.gang_gpus if seen else frozenset(),
            idle=seen is not None and seen.idle and self.part is None and self.id not in kept,
        )

    @property
    def what(self) -> str:
        """Its offering in words, with the partition in which it runs if that is not the one asked for."""
        o, i = self.offering, self.instance
        return str(o).replace(f" in {o.zone} ", f" in {i.zone} ") if o and i else str(o or self.node_type)

    def __str__(self) -> str:
        return f"{self.id}, {self.what}"


@dataclass(frozen=True)
class PhaseChange:
    """The event that a node has entered `node.phase`."""

    node: NodeRecord
    before: Phase


def _phase_of(node: NodeRecord) -> Phase:
    if node.claim:
        return Phase.REQUESTED
    state = node.instance.state if node.instance else State.RUNNING if node.raylet else State.GONE
    if state in (State.STOPPED, State.GONE):
        return Phase.STOPPED if state is State.STOPPED else Phase.GONE
    if node.ending:
        return Phase.ENDING
    if node.order is Order.RESTART:
        return Phase.RESTARTING
    if state is State.QUEUED and not (node.is_head or node.raylet):  # a listing may be old
        return Phase.QUEUED
    if node.part and node.part.held and not node.order:
        return Phase.HELD
    if node.order or node.dropped:
        return Phase.DRAINING
    return Phase.RUNNING if node.raylet else Phase.BOOTING


class Nodes:
    """The records by id. Each change goes through `update`, which works out the phase from the facts."""

    def __init__(self, clock: SteadyClock, index: OfferingIndex, emit: Callable[[PhaseChange], None]) -> None:
        self._clock = clock
        self._index = index
        self._emit = emit
        self._lost: list[NodeRecord] = []
        self.records: dict[str, NodeRecord] = {}

    def __iter__(self) -> Iterator[NodeRecord]:
        return iter(tuple(self.records.values()))

    def update(self, node: NodeRecord, **facts: object) -> None:
        vars(node).update(facts)
        if (phase := _phase_of(node)) is not node.phase:
            before, node.phase, node.since = node.phase, phase, self._clock.now()
            self._emit(PhaseChange(node, before))

    def order(self, id: str, order: Order | None) -> None:
        node = self.records.setdefault(id, NodeRecord(id))
        if not node.ending or order is Order.TERMINATE:
            self.update(node, order=order)

    def configure(self, index: OfferingIndex) -> None:
        self._index = index
        for node in self:
            if node.instance:
                self._describe(node, node.instance)

    def request(self, id: str, token: str, offering: Offering, load: Load, part: Part | None) -> None:
        self.records[id] = node = unborn(id, offering)
        self.update(node, claim=token, load=load, part=part)

    def withdraw(self, id: str) -> None:
        """Drop a requested node, whose claim has been answered."""
        self.update(self.records.pop(id), claim="")

    def deliver(self, instance: Instance, load: Load, part: Part | None, replaces: Collection[str]) -> None:
        node = self.records.setdefault(instance.id, NodeRecord(instance.id))
        self._describe(node, instance)
        self.update(node, load=load, part=part, replaces=replaces)
        if load and not instance.live:
            self._lost.append(node)

    def take_listing(self, instances: Iterable[Instance], notices: Mapping[str, Notice]) -> None:
        """Takes every instance that the clouds have shown, apart from those of claims with no answer yet."""
        listed, offset = {}, self._clock.offset
        for instance in instances:
            node = listed[instance.id] = self.records.get(instance.id) or NodeRecord(instance.id)
            if instance is node.instance and instance.live and not (node.notice or node.id in notices):
                continue
            if node.alive and not instance.live:
                self._lost.append(node)
            if instance != node.instance:
                self._describe(node, instance)
            notice = notices.get(node.id)
            self.update(node, notice=notice and replace(notice, deadline=notice.deadline - offset))
            if node.phase is Phase.GONE or (node.phase is Phase.STOPPED and node.order is Order.RELEASE):
                self.update(node, order=None)
        unlisted = (n for n in self if n.id not in listed and (n.claim or n.raylet or n.ending))
        self.records = listed | {node.id: node for node in sorted(unlisted, key=lambda n: bool(n.claim))}

    def take_observation(self, seen: Observation, shown: Collection[str]) -> list[NodeRecord]:
        """`shown` holds the ids that Ray was last given. Returns the nodes that have just joined."""
        now, joined = self._clock.now(), []
        for id, raylet in seen.raylets.items():
            if id not in self.records:
                name, index = raylet.node.node_type, self._index
                self.records[id] = NodeRecord(id, node_type=name, top_price=index.top_price_of(name))
        for node in self:
            own, dropped, adopted_at = seen.raylets.get(node.id), node.id in seen.leaving, node.adopted_at
            if own and adopted_at is not None:
                joined.append(node)
            # From adoption, not from launch: after a second `ray up`, Ray installs old workers again.
            if own or node.id not in shown or not node.alive:
                adopted_at = None
            elif adopted_at is None and not dropped:
                adopted_at = now
            self.update(node, raylet=own, dropped=dropped, adopted_at=adopted_at)
        return joined

    def take_lost(self) -> list[NodeRecord]:
        """The nodes that have ended since the last call, and not at our word."""
        lost, self._lost = self._lost, []
        return lost

    def forget_loads(self) -> None:
        """Of the nodes that have joined, whose raylets now say what they hold, or that never will."""
        for node in self:
            if node.load and not node.claim and (node.raylet or not node.alive):
                self.update(node, load=())

    def _describe(self, node: NodeRecord, instance: Instance) -> None:
        node.instance, node.node_type = instance, instance.node_type
        node.offering, node.labels = self._index.offering_of(instance), self._index.labels_of(instance)
        node.resources = self._index.resources_of(instance.node_type)
        node.price, node.top_price = self._index.prices_of(instance)
        if not instance.live:
            node.part, node.setup_failure = None, ""


def unborn(id: str, o: Offering) -> NodeRecord:
    """A record for a node of this offering that has no instance yet."""
    node = NodeRecord(id, offering=o, node_type=o.node_type, labels=o.labels, resources=o.resources)
    node.price, node.top_price = o.price, o.top_price
    return node
