"""Tracks launches that wait in a queue.

A full queue gives no error, so a launch that waits past its pool's `wait_seconds` counts as refused, and its
work is planned as if it had never queued. The job is cancelled only once that work has nodes elsewhere.

A batch system shows when an earlier queue has room. A cloud's queue, of which each zone has one, does not. So
work that no later pool takes goes round those zones, and waits twice as long in each on every lap.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ray_fallback_provider.backends.errors import Cause
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.actions import Action, Actions, AskForRoom, SetOrder, View, terminate
from ray_fallback_provider.control.demand.pending import D
from ray_fallback_provider.control.events import Attempted, Note, Refused
from ray_fallback_provider.control.nodes import NodeRecord, Phase
from ray_fallback_provider.control.search import launches_for, overlay
from ray_fallback_provider.planning.demand import DemandId, DemandKind
from ray_fallback_provider.planning.limits import Limits
from ray_fallback_provider.planning.plan import Launch, Plan, Waiting
from ray_fallback_provider.planning.snapshot import Load, Snapshot, Stock

UNWANTED_SECONDS = 15.0  # demand flickers, and a place in a queue is hard to get back
LOOK_BACK_SECONDS = 30.0
# A queue that looked free and was not is disbelieved for this long, or we would go round in circles.
DISBELIEVE_SECONDS = 900.0
MIN_WAIT_SECONDS = 5.0  # even in an empty queue, a job is pending until its scheduler has run
REPLACEMENT_WAIT_SECONDS = 30.0  # the node that it replaces is about to end


def patience(offering: Offering) -> float:
    return max(MIN_WAIT_SECONDS, offering.pool.wait_seconds)


@dataclass
class _Tour:
    """One demand's way round the queues that do not show their room."""

    laps: int = 0
    waited_out: set[tuple[int, str]] = field(default_factory=set)  # in this lap, by pool and zone


class Queues:
    """The rule that times queued nodes, moves their work on to later pools, and cancels the needless."""

    def __init__(self) -> None:
        self._wanted_at: dict[str, float] = {}
        self._demand: dict[str, Counter[DemandId]] = {}  # what each queued node is for
        self._late: dict[str, Offering] = {}  # jobs that have been overdue, until they join
        self._has_planned = False
        self._racing: set[str] = set()  # the tokens of launches that were out meanwhile, until they join
        self._went_back_at: dict[str, float] = {}
        self._tours: dict[DemandId, _Tour] = {}
        self._looked_at = float("-inf")
        self.room: set[str] = set()  # the keys of offerings that seemed able to start work at once

    def queued_demand(self, view: View) -> dict[DemandId, NodeRecord]:
        return {key: node for node in _queued(view) for key in self._demand.get(node.id, ())}

    def check(self, view: View) -> Actions:
        """Cancel the jobs that wait for something that cannot clear."""
        queued = _queued(view)
        self._wanted_at = {n.id: self._wanted_at.get(n.id, view.now) for n in queued}
        self._demand = {n.id: self._demand.get(n.id) or _counted(n.load) for n in queued}
        asking = (_counted(n.load) for n in view.nodes.values() if n.phase is Phase.REQUESTED)
        touring = set[DemandId]().union(*self._demand.values(), *asking)
        self._tours = {key: tour for key, tour in self._tours.items() if key in touring}
        for node in queued:
            offering, refusal = node.offering, node.instance and node.instance.refusal
            if offering is None:
                yield from _cancel([node.id], "its pool has left the cluster file")
            elif refusal and refusal.verdict.cause is not Cause.QUEUE:
                yield Refused(offering, refusal, self._gang_size(view, node.id))
                yield Attempted(offering, 1, refusal.verdict.cause.value)
                text = f"Cancelling the job for {offering}, which cannot start: {refusal}"
                yield Note("refusal", text, ("cannot start", offering.key), refusal.code)
                yield from terminate([node.id])

    def plan(
        self, view: View, snapshot: Snapshot, make: Callable[[Snapshot], Plan]
    ) -> tuple[Plan, list[Action]]:
        """The plan that `make` gives, with the demand of overdue jobs planned as if it had never queued."""
        plan = make(snapshot)
        self._learn_demand(view, plan)
        overdue, actions = self._overdue(view), list[Action]()
        for pools, ids in self._by_pools(overdue).items():
            keys = {key for id in ids for key in self._demand[id]}
            nodes = tuple(node for node in snapshot.nodes if node.id not in overdue)
            alone, full = self._on_their_own(view, snapshot, keys), self._full(view, overdue, pools)
            for worth_trying in self._other_zones(view, {id: overdue[id] for id in ids}):
                stock = {key: each for key, each in full.items() if key not in worth_trying}
                elsewhere = replace(alone, nodes=nodes, stock={**stock, **snapshot.stock})
                escape = make(elsewhere)
                # The jobs' share of a limit must not go to others, for whom it is not bought while they stay.
                if any(w.demand in keys and w.limited for w in escape.waiting) and (
                    others := _held_up(plan, overdue) - keys
                ):
                    escape = make(_without(elsewhere, others))
                short = any(w.demand in keys and w.cause == "shortage" for w in escape.waiting)
                if not short or launches_for(escape, keys):
                    break
            escape = replace(escape, waiting=tuple(_still_queued(w, overdue[ids[0]]) for w in escape.waiting))
            leaving = launches_for(escape, keys)
            coming = [node.load for node in view.nodes.values() if node.claim]
            coming += [load for launch in leaving for load in launch.loads]
            actions += self._leave(view, ids, escape, coming)
            # Each plan keeps to the limits, but two together might not.
            plan = overlay(plan, escape, keys, plan.launches or leaving)
        if not self._has_planned:  # any job may have been overdue before a restart
            self._late = {id: n.offering for id, n in view.nodes.items() if n.offering and n.offering.queues}
            self._has_planned = True
        # A job can start between the launch of its work elsewhere and its own cancellation.
        started = {id: o for id, o in self._late.items() if view.alive(id) and not view.nodes[id].raylet}
        self._late = started | overdue
        # If it even joins first, the nodes that the launch then delivers are the ones to go.
        sent = {node.claim for node in view.nodes.values() if node.claim}
        rivals = {
            n.id: n.offering
            for n in (view.nodes.values() if self._racing else ())
            if n.alive and n.instance and n.instance.tags.get(tags.CLAIM) in self._racing
            if n.offering and not n.raylet
        }
        unjoined = {i.tags[tags.CLAIM] for id in rivals if (i := view.nodes[id].instance)}
        self._racing = unjoined | (sent & self._racing)
        for candidates in filter(None, (self._late, rivals)):
            cancelled = {action.id for action in actions if isinstance(action, SetOrder)}
            actions += _cancel(
                _over_limits(view, snapshot, candidates, cancelled), "a limit has no room for it"
            )
        return plan, actions

    def note_launches(self, view: View, launches: Collection[Launch]) -> None:
        self._racing.update(node.claim for node in (view.nodes.values() if self._late else ()) if node.claim)
        for launch in launches:
            for key in self._tours.keys() & launch.demand:
                if _queue_of(launch.offering) in self._tours[key].waited_out:
                    self._tours[key] = _Tour(self._tours[key].laps + 1)
        went_back = self.room.intersection(launch.offering.key for launch in launches)
        self._went_back_at.update(dict.fromkeys(went_back, view.now))
        self.room -= went_back

    def tend(self, view: View, kept: Collection[str]) -> Actions:
        """Cancel the jobs that nothing waits for, and ask about room in earlier queues or for less."""
        now, overdue, unwanted = view.now, self._overdue(view), []
        spare = Counter(
            n.node_type for n in view.nodes.values() if n.instance and n.instance.live and not n.is_head
        )
        spare.subtract({name: node_type.min_workers for name, node_type in view.cluster.node_types.items()})
        # The plan counts on no queued node of a gang that is looking elsewhere, not even its newest.
        looking = {key for id in overdue for key in self._demand[id] if key in view.demand.gangs}
        for node in _queued(view):
            if node.id in kept or node.id in overdue or not looking.isdisjoint(self._demand.get(node.id, ())):
                self._wanted_at[node.id] = now
            elif now - self._wanted_at.get(node.id, now) >= UNWANTED_SECONDS and spare[node.node_type] > 0:
                spare[node.node_type] -= 1
                unwanted.append(node.id)
        yield from _cancel(unwanted, "nothing waits for it any more")
        if overdue and now - self._looked_at >= LOOK_BACK_SECONDS:
            self._looked_at, ours = now, {offering.pool_index for offering in overdue.values()}
            smallest = {n: min(o.gpus for o in overdue.values() if o.pool_index == n) for n in ours}
            earlier = tuple(
                o
                for o in view.cluster.offerings
                if o.queues and o.pool_index <= max(ours) and o.gpus < smallest.get(o.pool_index, math.inf)
                if now - self._went_back_at.get(o.key, float("-inf")) >= DISBELIEVE_SECONDS
            )
            yield AskForRoom(earlier, max(self._gang_size(view, id) for id in overdue))

    def _learn_demand(self, view: View, plan: Plan) -> None:
        """After a restart, or once other work has inherited a job, only the plan knows what it is for."""
        for node in _queued(view):
            known = self._demand.get(node.id)
            keys = [key for key, ids in plan.hosts.items() if node.id in ids]
            if not known or (keys and known.keys().isdisjoint(keys)):
                node_type = view.cluster.node_types.get(node.node_type)
                if not keys and node_type and node_type.min_workers:
                    keys = [DemandId.of(DemandKind.MIN_WORKERS, node_type.name)]
                self._demand[node.id] = Counter(keys)

    def _overdue(self, view: View) -> dict[str, Offering]:
        overdue = {}
        for node in _queued(view):
            if node.offering and (demand := self._demand.get(node.id)):
                replaces = any(key.kind is DemandKind.REPLACEMENT for key in demand)
                longest = REPLACEMENT_WAIT_SECONDS if replaces else float("inf")
                if view.now - node.since >= min(patience(node.offering), longest):
                    overdue[node.id] = node.offering
        return overdue

    def _on_their_own(self, view: View, snapshot: Snapshot, keys: Collection[DemandId]) -> Snapshot:
        """Keep this demand off the nodes that others have only asked for: they may never come."""
        unsure = (n for n in view.nodes.values() if n.phase in (Phase.REQUESTED, Phase.QUEUED))
        owners = {n.id: self._demand.get(n.id) or _counted(n.load) for n in unsure}

        def alone(demand: D) -> D:
            others = (id for id, own in owners.items() if own and demand.key not in own)
            return replace(demand, avoid=demand.avoid.union(others)) if demand.key in keys else demand

        return replace(
            snapshot, gangs=tuple(map(alone, snapshot.gangs)), tasks=tuple(map(alone, snapshot.tasks))
        )

    def _by_pools(self, overdue: Mapping[str, Offering]) -> dict[frozenset[int], list[str]]:
        """The overdue jobs, grouped by the pools in which their work has waited too long."""
        pools, groups = defaultdict(set), defaultdict(list)
        for id, offering in overdue.items():
            for key in self._demand[id]:
                pools[key].add(offering.pool_index)
        for id in overdue:
            groups[frozenset(pool for key in self._demand[id] for pool in pools[key])].append(id)
        return groups

    def _full(self, view: View, overdue: Mapping[str, Offering], pools: Collection[int]) -> dict[str, Stock]:
        """For work that is overdue in `pools`: those and earlier queues that show no room, and full ones."""
        asked = {o: i.refusal for id, o in overdue.items() if (i := view.nodes[id].instance)}
        details = {o: f"queued for {refusal.code}" for o, refusal in asked.items() if refusal}
        return {
            o.key: Stock(0, "queue", details.get(o, "no room"), worth_waiting=False, asked=o in asked)
            for o in view.cluster.offerings
            if o.queues
            if o in asked or (o.pool_index <= max(pools) and o.key not in self.room)
        }

    def _other_zones(self, view: View, overdue: Mapping[str, Offering]) -> list[set[str]]:
        """The keys of unseen queues to open to this work, in turn: none, its pool's next, and then any."""
        pools, waited_out = set[int](), set[tuple[int, str]]()
        for id, offering in overdue.items():
            for key in self._demand[id] if _hides_room(offering) else ():
                tour = self._tours.setdefault(key, _Tour())
                if view.now - view.nodes[id].since >= patience(offering) * 2**tour.laps:
                    pools.add(offering.pool_index)
                    tour.waited_out.add(_queue_of(offering))
                waited_out |= tour.waited_out
        if not pools:
            return [set()]
        here = set(map(_queue_of, overdue.values()))
        others = [o for o in view.cluster.offerings if _hides_room(o) and o.pool_index <= max(pools)]
        anywhere = {o.key: o for o in others if _queue_of(o) not in here}
        onward = {k for k, o in anywhere.items() if o.pool_index in pools and _queue_of(o) not in waited_out}
        return [set(), onward] if onward == anywhere.keys() else [set(), onward, set(anywhere)]

    def _leave(self, view: View, overdue: Collection[str], escape: Plan, coming: Iterable[Load]) -> Actions:
        """Cancel the jobs whose work has got nodes elsewhere."""
        need = Counter({w.demand: w.count for w in escape.waiting})
        for load in coming:
            need.update(_counted(load))
        unserved, pending, done = set(need).union(*(x.demand for x in escape.launches)), view.demand, []
        for id in sorted(overdue, key=lambda id: (view.nodes[id].since, id)):
            demand = self._demand[id]
            if not any(
                need[k] > 0 if k in pending.tasks else k in unserved or pending.expected(k) for k in demand
            ):
                done.append(id)
            need.subtract(demand)
        return _cancel(done, "it has waited out the pool's wait_seconds, and its work has nodes elsewhere")

    def _gang_size(self, view: View, id: str) -> int:
        gangs = self._demand.get(id, Counter()).keys() & view.demand.gangs.keys()
        return max(1, sum(1 for demand in self._demand.values() if gangs & demand.keys()))


def _queued(view: View) -> list[NodeRecord]:
    return [node for node in view.nodes.values() if node.phase is Phase.QUEUED]


def _hides_room(offering: Offering) -> bool:
    return offering.queues and not offering.traits.queues


def _queue_of(offering: Offering) -> tuple[int, str]:
    return offering.pool_index, offering.zone


def _held_up(plan: Plan, overdue: Collection[str]) -> set[DemandId]:
    """The demand that a limit holds back, or that counts on one of these jobs."""
    riding = (key for key, ids in plan.hosts.items() if not ids.isdisjoint(overdue))
    return {waiting.demand for waiting in plan.waiting if waiting.limited}.union(riding)


def _without(snapshot: Snapshot, keys: Collection[DemandId]) -> Snapshot:
    gangs, tasks = (
        (g for g in snapshot.gangs if g.key not in keys),
        (t for t in snapshot.tasks if t.key not in keys),
    )
    return replace(snapshot, gangs=tuple(gangs), tasks=tuple(tasks))


def _still_queued(waiting: Waiting, offering: Offering) -> Waiting:
    """The planner was told that the queue is out, but the job keeps its place there."""
    if waiting.cause != "shortage":
        return waiting
    reason = f"its job is still in the queue of {offering.zone}, and no later pool has room for it"
    return replace(waiting, reason=reason, remedy="it starts when its turn comes, and more pools would help")


def _over_limits(
    view: View, snapshot: Snapshot, overdue: Mapping[str, Offering], cancelled: Collection[str]
) -> list[str]:
    """The newest overdue jobs whose share of a limit has gone elsewhere. They could start at any time."""
    real = tuple(n for n in snapshot.nodes if view.alive(n.id) and n.id not in cancelled)
    limits, surplus = Limits.of(view.cluster, Snapshot(nodes=real)), []
    for id in sorted(overdue.keys() - set(cancelled), key=lambda id: (-view.nodes[id].since, id)):
        if limits.stopping(overdue[id], 0):
            limits.draw(overdue[id], -1)
            surplus.append(id)
    return surplus


def _cancel(ids: list[str], why: str) -> Actions:
    if ids:
        yield Note("fallback", f"Leaving the queue with {', '.join(ids)}: {why}.")
        yield from terminate(ids)


def _counted(load: Load) -> Counter[DemandId]:
    return sum((Counter({share.demand: share.count}) for share in load), Counter())
