"""Makes room under a limit for the first gang in line, which smaller work would otherwise starve.

Once only a limit has held that gang back for `make_room_after_seconds`, nothing more is bought for later
work, and just enough nodes are drained. A drain has no deadline: a node takes no new work, and goes when its
work has ended. Trial plans say which nodes are enough, and whether the gang could be bought at all.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ray_fallback_provider.config import labels
from ray_fallback_provider.control.actions import Actions, Drain, ReadActors, SetOrder, View
from ray_fallback_provider.control.events import Note
from ray_fallback_provider.control.nodes import NodeRecord, Order, Phase
from ray_fallback_provider.control.observation import fits
from ray_fallback_provider.control.rules.closing import can_close, needs_cpu
from ray_fallback_provider.control.search import launches_for
from ray_fallback_provider.planning.demand import DemandId, DemandKind, Gang
from ray_fallback_provider.planning.plan import Plan, Waiting

LOOK_SECONDS = 30.0
PATIENCE_SECONDS = 3600.0  # with no node gone; buying then resumes, and that gang has a cool-down as long
MOST_GANGS = 5  # that are tried in one look, since each costs trial plans
_ALWAYS_BOUGHT = (DemandKind.MIN_WORKERS, DemandKind.REPLACEMENT, DemandKind.PROBE)


@dataclass
class _Turn:
    gang: DemandId
    progress_at: float
    draining: set[str] = field(default_factory=set)


class MakingRoom:
    """The rule for `make_room_after_seconds`."""

    def __init__(self) -> None:
        self._held_since: dict[DemandId, float] = {}
        self._turn: _Turn | None = None
        self._looked_at = float("-inf")
        self._why_not: dict[DemandId, str] = {}

    def check(self, view: View) -> Actions:
        after, demand = view.cluster.provider.make_room_after_seconds, view.demand
        held = {w.demand for w in view.plan.waiting if w.limited and w.demand in demand.gangs}
        known = dict.fromkeys(held, view.now) | self._held_since
        self._held_since = {key: at for key, at in known.items() if demand.wanted(key)}
        yield from self._advance(view)
        line = [gang for key, gang in demand.gangs.items() if key in held and after is not None]
        overdue = [n for n, gang in enumerate(line) if view.now >= self._held_since[gang.key] + (after or 0)]
        # A gang of a higher priority comes first, though it has waited for less long.
        due = line[: overdue[-1] + 1] if overdue else []
        if not due:
            self._why_not = {}
            return
        if view.actors is not None and view.now - self._looked_at >= LOOK_SECONDS:
            self._looked_at = view.now
            yield from self._look(view, due[:MOST_GANGS])
        yield ReadActors(fresh=self._turn is None and not self._why_not)

    def hold_back(self, view: View, plan: Plan) -> Plan:
        """The plan without the launches for later work, and with what is being done in each wait's words."""
        waiting, turn = list(plan.waiting), self._turn
        for index, each in enumerate(waiting):
            if each.limited and turn and each.demand == turn.gang:
                waiting[index] = replace(each, remedy="room is being made for it, as other work ends")
            elif each.limited and (why := self._why_not.get(each.demand)):
                waiting[index] = replace(each, remedy=f"no room is made for it, since {why}")
        if not (turn and any(w.demand == turn.gang and w.limited for w in waiting)):
            return replace(plan, waiting=tuple(waiting))
        line = list(view.demand.gangs)
        asked = {key for launch in plan.launches for key in launch.demand}
        first = {key for key in asked if key.kind in _ALWAYS_BOUGHT} | set(line[: line.index(turn.gang)])
        # A gang that has lost a node keeps its others, so they come free only once it has been repaired.
        placed = {group for node in view.planned for group in node.groups}
        first |= {key for key, gang in view.demand.gangs.items() if gang.group_id in placed}
        launches = tuple(launches_for(plan, first))
        reason = f"room is being made for the {view.demand.describe(turn.gang)}"
        for key in sorted(asked - first - {w.demand for w in waiting}):
            what = view.demand.describe(key)
            waiting.append(Waiting(key, what, "making_room", reason, "it is bought for after that"))
        return replace(plan, launches=launches, waiting=tuple(waiting))

    def _advance(self, view: View) -> Actions:
        if (turn := self._turn) is None:
            return
        if gone := {id for id in turn.draining if not view.alive(id)}:
            turn.draining, turn.progress_at = turn.draining - gone, view.now
        if not view.demand.wanted(turn.gang):
            self._turn = None
        elif view.now - turn.progress_at >= PATIENCE_SECONDS:
            self._turn, self._held_since[turn.gang] = None, view.now + PATIENCE_SECONDS
            what = view.demand.describe(turn.gang)
            yield Note(
                "warning", f"No node has come free for the {what} in an hour. Buying for other work again."
            )
        for id in turn.draining:
            if (raylet := view.raylets.get(id)) and not raylet.node.leaving:
                # Ray cannot take a drain back, but it has not had this one.
                yield Drain(raylet, "making room for a gang", None) if self._turn else SetOrder(id, None)

    def _look(self, view: View, due: Sequence[Gang]) -> Actions:
        """Give the turn to the first of these for which enough can be drained, and drain that."""
        self._why_not, before, self._turn = {}, self._turn, None
        workers = [n for n in view.nodes.values() if n.phase is Phase.RUNNING and not n.is_head]
        drainable, line = _drainable(view, workers), list(view.demand.gangs)
        for gang in due:
            if _trial(view, gang, [node.id for node in view.nodes.values() if not node.is_head]) is None:
                continue  # it could not be bought even for an empty cluster
            # A node looks idle until Ray has placed the gang that it was bought for.
            behind = (view.plan.hosts.get(key, ()) for key in line[line.index(gang.key) :])
            promised = view.demand.kept().difference(*behind).intersection(drainable)
            ids = _enough(view, gang, [id for id in drainable if id not in promised])
            if ids is None and promised:
                self._why_not[gang.key] = "a gang that is before it in line is about to start"
            elif (plan := None if ids is None else _trial(view, gang, ids)) is None or ids is None:
                self._why_not[gang.key] = "too many nodes hold Serve replicas, actors or objects"
            elif not (before and before.gang == gang.key) and _inherits(view, gang, ids):
                self._why_not[gang.key] = "it can have the nodes of a running gang once that ends"
                return
            elif advice := _advice(view, gang, plan):
                self._why_not[gang.key] = why = f"queued tasks would take it; {advice}"
                text = f"No room is made for the {view.demand.describe(gang.key)}, since {why}."
                yield Note("waiting", text, ("waiting", gang.key, "tasks"), advice)
            else:
                self._turn = turn = (
                    before if before and before.gang == gang.key else _Turn(gang.key, view.now)
                )
                turn.draining.update(ids)
                if ids:
                    what = view.demand.describe(gang.key)
                    yield Note(
                        "move", f"Making room for the {what}: draining {', '.join(ids)} as their work ends."
                    )
                for id in ids:
                    yield from (
                        SetOrder(id, Order.DRAIN),
                        Drain(view.raylets[id], "making room for a gang", None),
                    )
                return


def _drainable(view: View, workers: Collection[NodeRecord]) -> list[str]:
    """The nodes whose work will end by itself and is not harmed by a drain, idle ones first."""
    spare, ids = Counter(node.node_type for node in workers), []
    spare.subtract({name: each.min_workers for name, each in view.cluster.node_types.items()})
    raylets = [(node, node.raylet) for node in workers if node.raylet and not node.part]
    for node, raylet in sorted(raylets, key=lambda x: (bool(x[1].node.groups), bool(x[1].used), x[0].id)):
        actors, own = view.actors_on(raylet) or (), raylet.node
        lasting = any(actor.moves_itself or not actor.in_gang for actor in actors)
        objects = own.free.get("object_store_memory", 0) < own.total.get("object_store_memory", 0)
        # Ray starts nothing more in a bundle on a draining node, so a gang that runs tasks would hang.
        if not (lasting or objects or (own.groups and not actors)) and spare[node.node_type] > 0:
            spare[node.node_type] -= 1
            ids.append(node.id)
    return ids


def _enough(view: View, gang: Gang, ids: list[str]) -> list[str] | None:
    """The first of these nodes without which the gang could be bought; None if all are too few."""

    def serves(removed: Collection[str]) -> bool:
        return _trial(view, gang, removed) is not None

    if not serves(ids):
        return None
    ids = ids[: bisect_left(range(len(ids)), True, key=lambda count: serves(ids[:count]))]
    # A limit may be one node type's or pool's, and a large node may make the small ones before it needless.
    kinds = {id: (view.nodes[id].node_type, view.nodes[id].labels.get(labels.POOL)) for id in ids}
    for kind in dict.fromkeys(kinds.values()):
        own, rest = [id for id in ids if kinds[id] == kind], [id for id in ids if kinds[id] != kind]
        ids = rest + own[: bisect_left(range(len(own)), True, key=lambda n: serves(rest + own[:n]))]
    return ids


def _trial(view: View, gang: Gang, removed: Collection[str]) -> Plan | None:
    """The plan for this gang alone once these nodes and the leaving ones have gone, if it serves the gang."""
    gone, contested = set(removed), len(view.demand.tasks) + len(view.demand.gangs) > 1
    staying = (n for n in view.planned if not (n.id in gone or n.leaving))
    nodes = tuple(replace(n, idle=False, load=()) for n in staying)
    # Other pending work will take whatever room is free on the nodes that stay.
    taken = (node.id for node in nodes if contested and not node.is_head and gang.key not in node.gangs)
    alone = replace(gang, waited=float("inf"), whole_only=False, avoid=frozenset(taken))
    snapshot = replace(view.snapshot, nodes=nodes, gangs=(alone,), tasks=(), requests=(), replacements=())
    plan = view.planner.plan_snapshot(snapshot)
    return None if any(waiting.demand == gang.key for waiting in plan.waiting) else plan


def _inherits(view: View, gang: Gang, ids: Collection[str]) -> bool:
    """Whether these nodes hold only gangs, would suit this one, and nothing could take just a part of them.

    A drain would then only have them bought again.
    """
    own = [node for node in view.planned if node.id in ids]
    alike = all(other.layouts == gang.layouts for other in view.demand.gangs.values())
    if view.demand.tasks or not (alike and own and all(node.groups for node in own)):
        return False
    emptied = (replace(node, free=node.total, groups=frozenset(), gang_gpus=frozenset()) for node in own)
    nodes = (*emptied, *(node for node in view.planned if node.id not in ids))
    snapshot = replace(view.snapshot, nodes=nodes, gangs=(gang,), tasks=(), requests=(), replacements=())
    return all(waiting.demand != gang.key for waiting in view.planner.plan_snapshot(snapshot).waiting)


def _advice(view: View, gang: Gang, plan: Plan) -> str:
    """What would keep queued tasks off the gang's new nodes, where joining without CPUs would not."""
    closable, offerings = can_close(view, gang), [x.offering for x in plan.launches if gang.key in x.demand]
    shapes = [t.bundle for t in view.demand.tasks.values() if not (closable and needs_cpu(t.bundle))]
    types = sorted({o.node_type for o in offerings if any(fits(b, o.resources, o.labels) for b in shapes)})
    if not types:
        return ""
    others = [o for o in view.cluster.offerings if o.node_type not in types and not o.pool.only_for]
    rivals = (b for b in shapes if any(fits(b, o.resources, o.labels) for o in offerings))
    stranded = not all(any(fits(b, o.resources, o.labels) for o in others) for b in rivals)
    first = "add another node type for them, and " if stranded else ""
    return f"{first}give them the label selector {labels.NODE_GROUP}=!in({','.join(types)})"
