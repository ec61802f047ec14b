"""The cloud has said that it will take a node: drain it, and buy its replacement at once."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ray_fallback_provider.backends.base import Notice, NoticeKind
from ray_fallback_provider.backends.errors import Cause, Scope
from ray_fallback_provider.config import labels
from ray_fallback_provider.control.actions import Actions, Drain, SetOrder, View, terminate
from ray_fallback_provider.control.events import Mishap, Note, Reclaimed, Refused, Resolved
from ray_fallback_provider.control.nodes import NodeRecord, Order, Phase
from ray_fallback_provider.control.observation import Raylet, fits
from ray_fallback_provider.control.rules.movable import KEEP_SECONDS, same
from ray_fallback_provider.planning.demand import Bundle, DemandId, DemandKind, Replacement, Selector
from ray_fallback_provider.planning.domains import needs_one_zone
from ray_fallback_provider.planning.fit import place_on

MAINTENANCE_SECONDS = 600.0  # how long before the event a node is drained, and its replacement bought
UNHEALTHY_SECONDS = 600.0
_TROUBLES = {
    NoticeKind.MAINTENANCE: "is to be stopped or rebooted for maintenance",
    NoticeKind.UNHEALTHY: "fails the cloud's status checks",
}


@dataclass
class _Loss:
    deadline: float
    labels: Mapping[str, str]
    pending_then: Counter[DemandId]
    replacement: Replacement | None = None


class Interruptions:
    """The rule for the clouds' notices: reclaims, time limits, maintenance and failed status checks."""

    def __init__(self) -> None:
        self._losses: dict[str, _Loss] = {}  # by node id; each outlives its node, until the work has moved
        self.head_ending = False

    def check(self, view: View) -> Actions:
        was_ending, self.head_ending, fresh = self.head_ending, False, []
        for node in view.nodes.values():
            if not (node.alive and (notice := node.notice)):
                continue
            if node.is_head:
                yield from self._warn_of_head(view, node, notice)
            elif notice.kind is NoticeKind.UNHEALTHY:
                if view.now - notice.deadline >= UNHEALTHY_SECONDS and not node.raylet:
                    yield Note("loss", f"Terminating {node.id}: its status checks fail ({notice.refusal}).")
                    yield from terminate([node.id])
            elif node.id in self._losses:
                self._losses[node.id].deadline = notice.deadline
            elif notice.kind is NoticeKind.RECLAIM or notice.deadline - view.now <= MAINTENANCE_SECONDS:
                self._losses[node.id] = _Loss(notice.deadline, node.labels, _pending(view))
                fresh.append((node, notice))
        if was_ending and not self.head_ending:
            yield Resolved("head ending")
            yield Note("interruption", "The head is no longer about to end. Launching again.")
        if reclaimed := [n for n, notice in fresh if notice.refusal.verdict.cause is Cause.INTERRUPTION]:
            yield Reclaimed(tuple((node, view.siblings(node)) for node in reclaimed))
        for node, notice in fresh:
            yield from self._begin(view, node, notice)
        for id, loss in list(self._losses.items()):
            emptied = id not in view.raylets or not view.raylets[id].used
            if loss.replacement and (emptied or _is_pending(view, loss.replacement.bundle, loss)):
                loss.replacement = None  # its work has ended, or is planned like any other from here on
            if not view.alive(id):
                if view.reached(loss.deadline + KEEP_SECONDS):
                    del self._losses[id]
            elif (notice := view.nodes[id].notice) is None:  # the cloud has withdrawn it
                del self._losses[id]
                yield SetOrder(id, None)
            else:
                yield SetOrder(id, Order.DRAIN)
                if (raylet := view.raylets.get(id)) and not raylet.node.leaving:
                    yield Drain(raylet, str(notice.refusal), loss.deadline)

    def replacements(self, view: View) -> list[Replacement]:
        # A place in a queue is no node yet: it may have to move on to a later pool.
        heirs = (node for node in view.nodes.values() if node.alive and node.phase is not Phase.QUEUED)
        replaced = {id for node in heirs for id in node.replaces} if self._losses else ()
        return [
            x.replacement
            for id, x in self._losses.items()
            if x.replacement and view.alive(id) and id not in replaced
        ]

    def kept(self, view: View) -> set[str]:
        return {id for id, node in view.nodes.items() if not self._losses.keys().isdisjoint(node.replaces)}

    def _warn_of_head(self, view: View, head: NodeRecord, notice: Notice) -> Actions:
        if notice.kind is not NoticeKind.RECLAIM:
            text = f"The head, {head.id}, {_TROUBLES[notice.kind]} ({notice.refusal}). It is not replaced."
            yield Note("warning", text, ("head", notice.kind), notice.deadline)
            return
        # Nothing would ever end the workers that outlive their head.
        self.head_ending = True
        text = f"The head is about to end ({notice.refusal}). Terminating cloud workers, launching no more."
        yield Note("interruption", text, "head ending")
        workers = (node.instance for node in view.nodes.values() if node.instance and not node.is_head)
        yield from terminate(i.id for i in workers if i.live and not i.site.traits.ends_with_head)

    def _begin(self, view: View, node: NodeRecord, notice: Notice) -> Actions:
        if node.offering and notice.refusal.verdict.scope is not Scope.NOTHING:
            yield Refused(node.offering, notice.refusal)
        elif node.offering and not node.raylet:
            yield Mishap(node.offering, notice.refusal)
        what = f"{node}, ends in {max(0.0, notice.deadline - view.now):.0f} s ({notice.refusal})"
        if node.raylet is None:
            yield Note("interruption", f"{what}. Terminating it, since it has not joined.")
            yield from terminate([node.id])
            return
        replacement = self._losses[node.id].replacement = self._replacement(view, node, node.raylet)
        yield Note("interruption", f"{what}. Draining{' and replacing' * bool(replacement)} it.")

    def _replacement(self, view: View, node: NodeRecord, raylet: Raylet) -> Replacement | None:
        if not raylet.used:
            return None
        place = _place_of_gangs(view, node, raylet)
        card = same(node.labels, labels.ACCELERATOR) if raylet.used.get("GPU") else ()
        if card and raylet.node.groups and not view.cluster.provider.mix_accelerators:
            place, card = tuple(sorted({*place, *card, *same(node.labels, labels.GPU_MEMORY)})), ()
        bundle = Bundle.of(raylet.used, tuple(dict.fromkeys([tuple(sorted(place + card)), place])))
        others = [r.node for id, r in view.raylets.items() if id not in self._losses and view.alive(id)]
        # A gang may need its bundles on a node of their own, whatever room there is elsewhere.
        if not raylet.node.groups and place_on(others, ((replace(bundle, selectors=(card,)), 1),)):
            return None
        key = DemandId.of(DemandKind.REPLACEMENT, node.id)
        return Replacement(key=key, bundle=bundle, for_gang=bool(raylet.node.groups))


def _pending(view: View) -> Counter[DemandId]:
    return Counter({key: t.count for key, t in view.demand.tasks.items()}) + Counter(iter(view.demand.gangs))


def _is_pending(view: View, work: Bundle, loss: _Loss) -> bool:
    """Whether what has become pending since the notice could be all of the old node's work."""
    used, main, found = dict(work.resources), "GPU" if work.gpus else work.resources[0][0], 0.0
    for key, more in (_pending(view) - loss.pending_then).items():
        gang = view.demand.gangs.get(key)
        for bundle, count in gang.layouts[0].bundles if gang else ((view.demand.tasks[key].bundle, 1),):
            if fits(bundle, used, loss.labels):
                found += dict(bundle.resources).get(main, 0) * count * more
    return found >= used[main] - 1e-3


def _place_of_gangs(view: View, node: NodeRecord, raylet: Raylet) -> Selector:
    keys = set()
    for group in raylet.node.groups:
        layout = view.demand.memory.layout_of(group)
        zones = {r.node.labels.get(labels.ZONE) for r in view.raylets.values() if group in r.node.groups}
        # Of a gang that we never saw pending, we know only where it lies.
        topology = layout.topology if layout else labels.ZONE if len(zones) == 1 else None
        keys |= {labels.CLOUD, labels.REGION, topology or labels.REGION}
        if needs_one_zone(view.cluster, filter(None, [node.offering])):
            keys.add(labels.ZONE)
    return same(raylet.node.labels, *sorted(keys))
