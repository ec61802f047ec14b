"""Replaces a working node when that pays: to go back to an earlier pool, or to leave a dear node.

The new node joins before the old one drains. In an unsteady spot place it must also last for a while.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ray_fallback_provider.backends.errors import STOCKOUT_SECONDS
from ray_fallback_provider.config import labels
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.actions import Actions, Drain, ReadActors, SetOrder, StopRaylet, View
from ray_fallback_provider.control.alarms import Poll
from ray_fallback_provider.control.demand.pending import OPTIONAL
from ray_fallback_provider.control.events import Note
from ray_fallback_provider.control.nodes import NodeRecord, Order, Phase
from ray_fallback_provider.control.rules import movable
from ray_fallback_provider.control.rules.waste import Saving
from ray_fallback_provider.control.spot import TRIAL_SECONDS
from ray_fallback_provider.control.spreading import Exposure
from ray_fallback_provider.planning.demand import DemandId, DemandKind, Replacement, Requirement
from ray_fallback_provider.planning.fit import place_on
from ray_fallback_provider.planning.spares import spares_of

WASTED_SECONDS = 1800.0  # the cool-down of a node whose replacement was bought in vain
AGAIN_SECONDS = 30.0  # after which a node whose work could not be moved is looked at again
WORTH_LEAVING = 0.8  # a spot node is left only for one that costs at most this share of its price
# A node must last this long in an unsteady spot place before that place may hold more than the spares cover.
CROWDING_SECONDS = 3600.0
_TOO_LARGE = "which costs far more than its work needs"


@dataclass
class _Move:
    old: str
    replacement: Replacement
    why: str
    new: str = ""
    deadline: float | None = None  # once the old node drains


class Returns:
    """The rule for `return_after_minutes` and `consolidate`. It moves one node's work at a time."""

    def __init__(self) -> None:
        self._move: _Move | None = None
        self._next_look: dict[str, Poll] = {}  # by node, once it has been looked at
        self._landed = ("", 0.0)  # the latest new node, and until when it is kept

    @property
    def busy(self) -> bool:
        return self._move is not None

    def replacements(self, view: View) -> list[Replacement]:
        move = self._move
        if move and move.replacement.bundle.resources and not self._new(view, move):
            old = view.raylets.get(move.old)
            self._move = move if old and old.used else None  # its work may have ended since
        return [self._move.replacement] if self._move and not self._new(view, self._move) else []

    def note(self, view: View) -> None:
        if self._move and any(w.demand == self._move.replacement.key for w in view.plan.waiting):
            self._give_up(view, self._move, STOCKOUT_SECONDS)

    def kept(self, view: View) -> set[str]:
        id, until = self._landed
        is_idle = id in view.raylets and not view.raylets[id].used
        landed = {id} if is_idle and not view.reached(until) else set()
        return landed | ({self._move.old, self._new(view, self._move)} if self._move else set())

    def check(self, view: View, savings: Mapping[str, Saving], may_begin: bool) -> Actions:
        provider = view.cluster.provider
        if self._move:
            yield from self._advance(view, self._move)
        if provider.return_after_minutes is None and not provider.consolidate:
            return
        self._next_look = {id: poll for id, poll in self._next_look.items() if id in view.raylets}
        savings = savings if provider.consolidate else {}
        exposure, after = Exposure(spares_of(view.cluster), view.planned), provider.return_after_minutes
        # Work that waits for a node would take the new one.
        hopeless = {waiting.demand for waiting in view.plan.waiting if waiting.infeasible}
        calm = not view.plan.launches and all(key.kind in OPTIONAL for key in view.demand.unserved - hopeless)
        due, gangs_own = [], view.demand.kept()
        for node in view.nodes.values():
            own = node.offering
            if own is None or node.phase is not Phase.RUNNING or node.is_head or node.id in gangs_own:
                continue
            crowded = own.market == "spot" and exposure.excess(own, more=0)
            returns_at = (
                node.since + 60 * after if after is not None and (own.pool_index or crowded) else None
            )
            if (at := view.now if node.id in savings else returns_at) is not None:
                poll = self._next_look.get(node.id)
                due.append((max(at, poll.at) if poll else at, node.id, own))
        for at, id, own in sorted(due, key=lambda each: each[:2]):
            if self._move or not (may_begin and calm):
                break
            poll = self._next_look.get(id)
            has_come = view.is_due(poll) if poll and poll.at == at else view.reached(at)
            if has_come and view.actors is not None:
                self._look(view, view.nodes[id], *_targets(view, own, savings.get(id), exposure))
        if due:
            view.alarms.deadlines.update(end for _, end in view.spot.cool_downs().values())
        if self._move and not self._move.new:
            view.alarms.deadlines.add(view.now)  # the next plan buys its node
        if self._move or due:
            yield ReadActors(fresh=self.busy)

    def _look(self, view: View, node: NodeRecord, targets: Collection[Offering], why: str) -> None:
        """Begin to move this node's work if a target may have room, and say when to look at it again."""
        cooling = view.spot.cooling(targets)
        if any(o.key not in cooling and _has_room(view, o) for o in targets):
            self._move = _begin(view, node, targets, why)
            again = Poll(view.now + AGAIN_SECONDS, AGAIN_SECONDS)
        else:
            again = Poll(min([view.now + STOCKOUT_SECONDS, *cooling.values()]), STOCKOUT_SECONDS)
        self._next_look[node.id] = again
        view.alarms.polls.add(again)

    def _new(self, view: View, move: _Move) -> str:
        key = move.replacement.key
        bought = (n.id for n in view.nodes.values() if n.instance and any(s.demand == key for s in n.load))
        move.new = move.new or next(bought, "")
        return move.new

    def _advance(self, view: View, move: _Move) -> Actions:
        old, new = view.raylets.get(move.old), view.raylets.get(self._new(view, move))
        if old is None or not view.alive(move.old):
            self._move, self._landed = None, (move.new, view.now + movable.KEEP_SECONDS)
        elif move.deadline is not None:
            if old.node.leaving and view.reached(move.deadline):
                yield from (StopRaylet(old), SetOrder(move.old, Order.RELEASE))
            elif view.reached(move.deadline):  # Ray never took the drain
                self._give_up(view, move, WASTED_SECONDS)
                yield SetOrder(move.old, None)
            elif not old.node.leaving:
                yield Drain(old, move.why, move.deadline)
        elif move.new and (not view.alive(move.new) or view.nodes[move.new].notice):
            lost = view.nodes.get(move.new)
            # A spot place has a cool-down of its own.
            reclaimed = (
                lost is not None and lost.offering is not None and view.spot.strikes(lost.offering) > 0
            )
            self._give_up(view, move, STOCKOUT_SECONDS if reclaimed else WASTED_SECONDS)
        elif new and _proven(view, view.nodes[move.new]):
            actors = view.actors_on(old)
            if movable.obstacle(old, actors) or place_on([new.node], movable.as_bundles(old, actors)) is None:
                self._give_up(view, move, WASTED_SECONDS)
                return
            move.deadline = view.now + movable.drain_seconds(actors)
            yield from (SetOrder(move.old, Order.DRAIN), Drain(old, move.why, move.deadline))
            pool = new.node.labels.get(labels.POOL)
            yield Note("move", f"Draining {move.old}, {move.why}: {move.new} in pool {pool} takes its work.")

    def _give_up(self, view: View, move: _Move, seconds: float) -> None:
        self._move, self._next_look[move.old] = None, Poll(view.now + seconds, seconds)


def _targets(
    view: View, own: Offering, saving: Saving | None, exposure: Exposure
) -> tuple[Collection[Offering], str]:
    """The offerings to which it pays to move a node of `own`, and why."""
    if saving:
        return saving.offerings, _TOO_LARGE
    alike = [o for o in view.cluster.offerings if o.gpus <= own.gpus]
    earlier = [o for o in alike if o.pool_index < own.pool_index and _pays(own, o)]
    earlier = [o for o in earlier if o.market != "spot" or not exposure.excess(o) or _may_crowd(view, o)]
    if earlier or own.market != "spot":
        return earlier, "to go back to an earlier pool"
    crowded = exposure.excess(own, more=0)
    emptier = [o for o in alike if crowded and o.market == "spot" and not exposure.excess(o)]
    return emptier, "since its zone holds more than the spares cover"


def _has_room(view: View, offering: Offering) -> bool:
    stock = view.snapshot.stock.get(offering.key)
    return stock is None or stock.at_most > 0


def _pays(own: Offering, other: Offering) -> bool:
    """The user's order of pools is reason enough, except to go to spot, which may be taken back."""
    if other.market != "spot":
        return True
    if own.price is None or other.price is None:
        return own.market != "spot"
    return other.price <= own.price * (WORTH_LEAVING if own.market == "spot" else 1)


def _may_crowd(view: View, offering: Offering) -> bool:
    """Whether a spot place is steady enough to be given more than the spares cover."""
    return not view.spot.strikes(offering) or _has_lasted(view, offering, CROWDING_SECONDS)


def _begin(view: View, node: NodeRecord, targets: Collection[Offering], why: str) -> _Move | None:
    raylet, node_type = node.raylet, view.cluster.node_types.get(node.node_type)
    # A node that is there for `min_workers` or as a spare is replaced by one of its own type, even if idle.
    spare = any(node.id in view.plan.hosts.get(key, ()) for key in view.demand.spares)
    if standing := why != _TOO_LARGE and (spare or (node_type is not None and node_type.min_workers > 0)):
        targets = [o for o in targets if o.node_type == node.node_type]
    if not (raylet and targets and (raylet.used or standing)) or movable.obstacle(
        raylet, view.actors_on(raylet)
    ):
        return None
    needs = movable.needs_of(view, node, raylet)
    keys = [k for k in (labels.NODE_GROUP, labels.POOL, labels.ZONE) if all(k in o.labels for o in targets)]
    where = (Requirement(key, tuple(sorted({o.labels[key] for o in targets}))) for key in keys)
    bundle = replace(needs, selectors=(tuple(sorted((*needs.selectors[0], *where))),))
    key, end = DemandId.of(DemandKind.RETURN, node.id), 1 + max(o.pool_index for o in targets)
    return _Move(node.id, Replacement(key=key, bundle=bundle, before_pool=end), why)


def _proven(view: View, new: NodeRecord) -> bool:
    """Whether its place has a good record, or has kept this node or another of ours for long enough."""
    place = new.offering
    return place is None or not view.spot.needs_trial(place) or _has_lasted(view, place, TRIAL_SECONDS)


def _has_lasted(view: View, offering: Offering, seconds: float) -> bool:
    there = (n for n in view.nodes.values() if n.offering == offering and n.phase is Phase.RUNNING)
    return any(view.reached(node.since + seconds) for node in there)
