"""Why a demand waits, and what would help. No sentence holds a figure that changes from round to round."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from ray_fallback_provider.config.labels import POOL
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.config.spelling import listed
from ray_fallback_provider.planning.demand import Gang
from ray_fallback_provider.planning.gangs import Gangs, Option, Search
from ray_fallback_provider.planning.items import Item, Menu
from ray_fallback_provider.planning.limits import Limit, LimitKind
from ray_fallback_provider.planning.notation import merged, show_bundles, show_resources, show_selector
from ray_fallback_provider.planning.plan import WaitCause, Waiting
from ray_fallback_provider.planning.space import Shape, room_for

_PLACES_TO_LIST = 12  # beyond this, places with the same cause are named together

_REMEDIES = {
    "quota": "raise the quota, or allow another market or region",
    "config error": "mend what the cloud names, and run `ray up` again",
}
_MORE_PLACES = "it is tried again by itself, and more zones, node types or pools would help"


class Why(NamedTuple):
    cause: WaitCause
    reason: str
    remedy: str
    offerings: tuple[str, ...] = ()


class Reasons:
    def __init__(self, gangs: Gangs) -> None:
        self._gangs, self._draft = gangs, gangs.draft
        self._of_kind: dict[object, tuple[Why, frozenset[str] | None]] = {}
        self._large_enough: dict[Shape, list[dict[str, str]]] = {}

    def of_tasks(self, item: Item) -> Waiting:
        why = self._never(item) or self._loose(item, self._draft.menus.hosting(item))
        return _waiting(item.demand.key, f"demand for {_show([item])}", why, item.count)

    def of_request(self, left: Sequence[Item]) -> Waiting:
        whys = [self._never(item) or self._loose(item, self._draft.menus.hosting(item)) for item in left]
        why = next((why for why in whys if why.cause not in ("selector", "too_large")), whys[0])
        count = sum(item.count for item in left)
        return _waiting(left[0].demand.key, f"resource request for {_show(left)} more", why, count)

    def of_nodes(self, item: Item, among: Menu, is_replacement: bool) -> Waiting:
        name = item.demand.key.partition(":")[2]
        what = f"replacement node for {_show([item])}" if is_replacement else f"min_workers of {name}"
        nowhere = Why("selector", "no pool that it may use offers such a node", "add one to provider.pools")
        why = self._loose(item, among) if among else self._unusable_pools() or nowhere
        return _waiting(item.demand.key, what, why, item.count)

    def of_gang(self, gang: Gang) -> tuple[Waiting, frozenset[str] | None]:
        """Also the nodes that it counts on, if it only sits out a pool's `wait_seconds`."""
        searches = self._gangs.searches(gang)
        kind = self._gangs.kind(gang, searches)
        if kind not in self._of_kind:
            self._of_kind[kind] = self._gang(gang, searches)
        why, counts_on = self._of_kind[kind]
        return _waiting(
            gang.key, f"gang of {show_bundles(merged(gang.layouts[0].bundles))}", why, 1
        ), counts_on

    def _loose(self, item: Item, among: Menu) -> Why:
        menus, limits = self._draft.menus, self._draft.limits
        among -= menus.spared(item, among, unless_short=True)
        gated, usable = menus.gated(item, among), limits.open(among)
        if usable - gated:
            speed = self._draft.cluster.upscaling_speed
            reason = f"as many nodes are booting as upscaling_speed ({speed:g}) allows"
            return Why("upscaling_speed", reason, "more follow as they join, or raise upscaling_speed")
        if usable:
            return self._patience(menus.awaited(item, among))
        stopping = {offering: limits.stopping(offering) for offering in self._in_order(among)}
        if any(all(limit.kind == "shortage" for limit in stop) for stop in stopping.values()):
            return self._shortage(among)
        caps = [[limit for limit in stop if limit.kind != "shortage"] for stop in stopping.values()]
        # A cap that stops every offering is the cause. Failing that, it takes them all.
        common = [limit for limit in caps[0] if all(limit in stop for stop in caps)]
        return self._caps(common or [stop[0] for stop in caps])

    def _gang(self, gang: Gang, searches: Sequence[Search]) -> tuple[Why, frozenset[str] | None]:
        """Lifts one obstacle after another, until it could be served."""
        nevers = [self._never_gang(search) for search in searches]
        if all(nevers):
            whys = [why for why in nevers if why]
            return next((why for why in whys if why.cause not in ("selector", "too_large")), whys[0]), None
        limits, menus = self._draft.limits, self._draft.menus

        def without(*kinds: str) -> Option | None:
            fewer = limits.only(lambda limit: limit.kind not in kinds)
            return self._gangs.best(
                self._gangs.searches(replace(gang, whole_only=False), fewer, patient=False)
            )

        pairs = [(search, item) for search in searches for item in search.items]
        if any(search.gated(item) for search, item in pairs) and (option := without()):
            awaited = [o for search, item in pairs for o in menus.awaited(item, search.reachable(item))]
            nodes = frozenset(room.node.id for room, _, _ in option.packing.placed if room.node)
            return self._patience(awaited), nodes
        if menus.bounded and (option := without("shortage")):
            lacking = {item.bundles for _, load in option.packing.bought for item, _ in load}
            places = [search.reachable(item) for search, item in pairs if item.bundles in lacking]
            return self._shortage(frozenset().union(*places), option), None
        if option := without(*get_args(LimitKind)):
            exceeded = [
                limit for limit in limits.exceeded_by(option.packing.counts) if limit.kind != "shortage"
            ]
            kinds = list(dict.fromkeys(limit.kind for limit in exceeded))
            kind = next((kind for kind in kinds if len(kinds) == 1 or without(kind, "shortage")), None)
            if exceeded:
                caps = [limit for limit in exceeded if kind in (None, limit.kind)]
                return self._caps(caps, alone=self._is_alone()), None
        return self._busy(), None

    def _never_gang(self, search: Search) -> Why | None:
        whys = [why for item in search.items if (why := self._never(item))]
        if hopeless := next((why for why in whys if why.cause != "busy"), None):
            return hopeless
        if (topology := search.topology) is None:
            return None
        values = [{labels.get(topology) for labels in self._able(item)} - {None} for item in search.items]
        if not values or set.intersection(*values):
            return None
        reason = f"no one value of {topology} has node types for all of its bundles"
        return self._unusable_pools() or Why(
            "selector", reason, "add node types or zones, or drop the topology"
        )

    def _never(self, item: Item) -> Why | None:
        """The reason, if no offering could host it."""
        if self._draft.menus.hosting(item):
            return None
        if self._able(item):
            return self._busy()
        if unusable := self._unusable_pools():
            return unusable
        if self._fitting(item.shape):
            choices = [" or else ".join(map(show_selector, fallbacks)) for fallbacks in item.selectors]
            wanted = " and ".join(choices + [show_selector(item.within)] * bool(item.within))
            reason = f"no node type that is large enough matches {wanted} in any pool"
            remedy = "change the selector, or add a pool, zone or node type that matches"
            return Why("selector", reason + _on_offer(item, self._fitting(item.shape)), remedy)
        needs: dict[str, float] = defaultdict(float)
        for bundle, count in item.bundles:
            for name, amount in bundle.resources:
                needs[name] += amount * count
        reason = f"no node type has {show_resources(sorted(needs.items()))} on one node"
        return Why("too_large", reason, "add a node type that does, or ask for less")

    def _able(self, item: Item) -> list[dict[str, str]]:
        return [labels for labels in self._fitting(item.shape) if item.preference(labels) is not None]

    def _fitting(self, shape: Shape) -> list[dict[str, str]]:
        """The labels of every offering and node that is large enough."""
        if shape not in self._large_enough:
            draft = self._draft
            spaces = [(o.labels, draft.costs.empty(o)) for o in draft.cluster.offerings]
            spaces += [(n.labels, draft.axes.space(n.total, n.total)) for n in draft.snapshot.nodes]
            self._large_enough[shape] = [
                dict(labels) for labels, space in spaces if room_for(space, shape, 1)
            ]
        return self._large_enough[shape]

    def _busy(self) -> Why:
        reason = "only nodes that are already there can host it, and they have no room"
        return Why("busy", reason, "let their work finish, or add a node type that can host it")

    def _unusable_pools(self) -> Why | None:
        """Nobody knows what such a pool could host, so nothing is infeasible while there is one."""
        unusable = self._draft.cluster.bootstrapped.unusable
        if not unusable:
            return None
        pools = "; ".join(f"pool {name} could not be set up ({why})" for name, why in unusable.items())
        return Why(
            "shortage", f"no usable pool can host it, and {pools}", "mend that, and run `ray up` again"
        )

    def _patience(self, awaited: Iterable[Offering]) -> Why:
        places = self._in_order(awaited)
        waits = dict.fromkeys(f"{o.pool.name} ({o.pool.wait_seconds:g} s)" for o in places)
        reason = f"it keeps to pool {' and '.join(waits)} for its wait_seconds: {self._places(places)}"
        remedy = "later pools are tried after that, or lower wait_seconds"
        return Why("wait_seconds", reason, remedy, tuple(offering.key for offering in places))

    def _shortage(self, among: Menu, option: Option | None = None) -> Why:
        stock, limits = self._draft.snapshot.stock, self._draft.limits
        places = self._in_order(o for o in among if o.key in stock or limits.stopping(o))
        short = [offering for offering in places if offering.key in stock]
        remedies = dict.fromkeys(_REMEDIES.get(stock[o.key].cause, _MORE_PLACES) for o in short)
        lack = "no place has capacity" if option is None else "no place has enough for all of it"
        reason = f"{lack}: {self._places(places, option is not None)}" if places else lack
        return Why("shortage", reason, "; ".join(remedies) or _MORE_PLACES, tuple(o.key for o in short))

    def _places(self, places: Sequence[Offering], with_bounds: bool = False) -> str:
        causes = {offering: self._cause(offering, with_bounds) for offering in places}
        if len(places) <= _PLACES_TO_LIST:
            return "; ".join(f"{offering}: {cause}" for offering, cause in causes.items())
        alike = defaultdict(list)
        for offering, cause in causes.items():
            alike[cause].append(str(offering))
        return "; ".join(f"{', '.join(names)}: {cause}" for cause, names in alike.items())

    def _cause(self, offering: Offering, with_bound: bool) -> str:
        if (stock := self._draft.snapshot.stock.get(offering.key)) is None:
            return self._caps(self._draft.limits.stopping(offering)).reason
        text = f"{stock.cause} ({stock.detail})" if stock.detail else stock.cause
        return f"{text}, at most {stock.at_most} to be had" if with_bound and stock.at_most > 0 else text

    def _is_alone(self) -> bool:
        """Whether one gang is all the work that there is."""
        snapshot = self._draft.snapshot
        return len(snapshot.gangs) + len(snapshot.tasks) == 1 and all(n.is_head for n in snapshot.nodes)

    def _caps(self, limits: Sequence[Limit], alone: bool = False) -> Why:
        limits = list(dict.fromkeys(limits))
        names = [self._name(limit) for limit in limits]
        reason = f"it would exceed {' and '.join(f'{name} ({value:g})' for name, value in names)}"
        head_pools = {node.labels.get(POOL) for node in self._draft.snapshot.nodes if node.is_head}
        if any(limit.kind == "max_nodes" and limit.of in head_pools for limit in limits):
            reason += ", counting the head"
        otherwise = "ask for less" if alone else "let other work finish"
        remedy = f"raise {' or '.join(name for name, _ in names)}, or {otherwise}"
        return Why(limits[0].kind, reason, remedy)

    def _name(self, limit: Limit) -> tuple[str, float]:
        cluster = self._draft.cluster
        if limit.kind == "max_nodes":
            pool = next(pool for pool in cluster.pools if pool.name == limit.of)
            return f"max_nodes of pool {pool.name}", pool.max_nodes or 0
        if limit.kind != "max_workers":
            return f"provider.{limit.kind}", getattr(cluster.provider, limit.kind)
        if limit.of:
            return f"max_workers of node type {limit.of}", cluster.node_types[limit.of].max_workers
        return "max_workers", cluster.max_workers

    def _in_order(self, offerings: Iterable[Offering]) -> list[Offering]:
        position = self._draft.costs.ranking.position
        return sorted(set(offerings), key=lambda offering: (offering.pool_index, position[offering]))


def _waiting(key: str, what: str, why: Why, count: int) -> Waiting:
    return Waiting(key, what, why.cause, why.reason, why.remedy, count, why.offerings)


def _on_offer(item: Item, nodes: Sequence[dict[str, str]]) -> str:
    """The values that there are of the first label that no node meets."""
    for requirement in (r for fallbacks in item.selectors for selector in fallbacks for r in selector):
        if not any(map(requirement.met_by, nodes)):
            values = sorted({labels[requirement.key] for labels in nodes if requirement.key in labels})
            return f" (they have {listed(values, 6)})" if values else f" (none has {requirement.key})"
    return ""


def _show(items: Iterable[Item]) -> str:
    return show_bundles(
        merged((bundle, each * item.count) for item in items for bundle, each in item.bundles)
    )
