"""What some work would buy on an idle cluster, what it would fall back to, and what it could never use.

Every answer comes from the planner itself, so that a preview and a cluster cannot disagree.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering, make_offerings
from ray_fallback_provider.planning.demand import Bundle, Gang, Layout, Tasks
from ray_fallback_provider.planning.items import Item, items_of
from ray_fallback_provider.planning.notation import (
    show_bundles,
    show_resources,
    show_selector,
)
from ray_fallback_provider.planning.passed_over import passed_over
from ray_fallback_provider.planning.plan import Launch, Plan
from ray_fallback_provider.planning.planner import Planner
from ray_fallback_provider.planning.ray_state import HEAD_RESOURCE
from ray_fallback_provider.planning.snapshot import Node, Snapshot, Stock
from ray_fallback_provider.planning.space import Axes, room_for
from ray_fallback_provider.planning.spares import spares_of
from ray_fallback_provider.planning.wording import describe

Work = Gang | Tasks

_GIB = 2**30
_OUT = Stock(0, "stockout", "", worth_waiting=False)


class Alternative(NamedTuple):
    """One row of the order of fallback: a purchase that would serve some work."""

    launches: tuple[Launch, ...]
    zones: tuple[str, ...]  # in which its first launch is tried, in order
    waiting: int  # tasks that a limit leaves over


class RuledOut(NamedTuple):
    """Offerings that some work can never use, and why."""

    offerings: tuple[Offering, ...]  # of one pool and node type
    reason: str
    whole_pool: bool  # they are all the zones in which the pool has this node type
    capped: bool  # it fits, but a limit keeps it from hosting the work by itself


class Preview:
    """Plans for a cluster that has its head and its `min_workers`, all idle, with a given stock."""

    def __init__(self, cluster: Cluster, stock: Mapping[str, Stock]) -> None:
        self._paced, self._stock = cluster, stock
        # Pacing only puts nodes off. The bill is for all of them.
        self._cluster = replace(cluster, upscaling_speed=math.inf)
        self._planner = Planner(self._cluster)
        heads = make_offerings(cluster.provider, cluster.bootstrapped, cluster.bootstrapped.head)[:1]
        self.nodes = tuple(_node("head", offering, is_head=True) for offering in heads)
        self.min_workers = self.plan([])
        floor = [launch.offering for launch in self.min_workers.launches for _ in launch.loads]
        self.nodes += tuple(_node(f"worker-{index}", offering) for index, offering in enumerate(floor))

    def plan(self, work: Sequence[Work]) -> Plan:
        return self._planner.plan_snapshot(self._snapshot(work))

    def passed_over(self, work: Sequence[Work], plan: Plan) -> Iterator[str]:
        return passed_over(self._cluster, self._snapshot(work), plan)

    def at_once(self, work: Sequence[Work]) -> int:
        """How many nodes `upscaling_speed` lets the first round launch."""
        return sum(each.count for each in Planner(self._paced).plan_snapshot(self._snapshot(work)).launches)

    def with_spares(self, work: Sequence[Work]) -> Plan:
        """The plan for the work and the room that `provider.spares` keeps free."""
        return self.plan([*work, *spares_of(self._cluster)])

    def fits_cpu_nodes(self, work: Work) -> bool:
        """Whether node types with no GPU could host all of it, whatever their stock."""
        items, axes = _items(work)
        plain = [offering for offering in self._cluster.offerings if not offering.gpus]
        return all(any(not _misfit(offering, [item], axes) for offering in plain) for item in items)

    def alternatives(self, work: Work) -> Iterator[Alternative]:
        """For this work alone. Each is what follows when the first call of the last is refused."""
        for _, alike in groupby(self._after_each_refusal(work), key=lambda each: _kinds(each.launches)):
            rows = list(alike)
            yield rows[0]._replace(zones=tuple({row.zones[0]: None for row in rows}))

    def _after_each_refusal(self, work: Work) -> Iterator[Alternative]:
        stock = dict(self._stock)
        while True:
            plan = self._planner.plan_snapshot(replace(self._snapshot([work]), stock=stock))
            if not (launches := tuple(launch for launch in plan.launches if work.key in launch.demand)):
                return
            stock[launches[0].offering.key] = _OUT
            left = sum(waiting.count for waiting in plan.waiting if waiting.demand == work.key)
            yield Alternative(launches, (launches[0].zone,), left)

    def ruled_out(self, work: Work) -> list[RuledOut]:
        """The offerings that can host none of it, or that a limit keeps from it."""
        items, axes = _items(work)
        groups: dict[tuple[str, str, str], list[Offering]] = defaultdict(list)
        for offering in self._cluster.offerings:
            groups[offering.pool.name, offering.node_type, _misfit(offering, items, axes)].append(offering)
        parts = Counter((pool, node_type) for pool, node_type, _ in groups)
        return [
            RuledOut(tuple(offerings), reason, whole_pool=parts[pool, node_type] == 1, capped=not misfit)
            for (pool, node_type, misfit), offerings in groups.items()
            if (reason := misfit or self._capped(work, offerings))
        ]

    def _capped(self, work: Work, offerings: Sequence[Offering]) -> str:
        alone = Planner(replace(self._cluster, offerings=tuple(offerings)))
        plan = alone.plan_snapshot(self._snapshot([work]))
        if any(work.key in launch.demand for launch in plan.launches):
            return ""
        reasons = (w.reason for w in plan.waiting if w.demand == work.key and w.cause.startswith("max_"))
        return next(reasons, "")

    def _snapshot(self, work: Sequence[Work]) -> Snapshot:
        # As if every wait were over, so that the whole order of fallback shows.
        work = [replace(each, waited=math.inf) for each in work]
        gangs = tuple(each for each in work if isinstance(each, Gang))
        tasks = tuple(each for each in work if isinstance(each, Tasks))
        return Snapshot(self.nodes, gangs, tasks, stock=self._stock)


def title(work: Work) -> str:
    """Without its selectors, which the command line has just given."""
    if isinstance(work, Tasks):
        return f"tasks {show_bundles(((Bundle(work.bundle.resources), work.count),))}"
    bundles = tuple((Bundle(bundle.resources), count) for bundle, count in work.layouts[0].bundles)
    return describe(work, bundles)


def _node(name: str, offering: Offering, is_head: bool = False) -> Node:
    total = {**offering.resources, HEAD_RESOURCE: 1} if is_head else offering.resources
    return Node(name, offering.node_type, offering.labels, total, total, offering.top_price or 0, is_head)


def _kinds(launches: Sequence[Launch]) -> Counter[object]:
    """Equal for one purchase in whatever zones and order of calls."""
    return Counter((each.pool, each.node_type, each.offering.price) for each in launches for _ in each.loads)


def _items(work: Work) -> tuple[list[Item], Axes]:
    layout = Layout(((work.bundle, work.count),)) if isinstance(work, Tasks) else work.layouts[0]
    axes = Axes(bundle for bundle, _ in layout.bundles)
    return items_of(work, layout, axes), axes


def _misfit(offering: Offering, items: Sequence[Item], axes: Axes) -> str:
    """Why it can host none of the items, told of the largest. Empty if it can host one."""
    space = axes.space(offering.resources, offering.resources)
    fitting = [item for item in items if room_for(space, item.shape, 1)]
    if any(item.preference(offering.labels) is not None for item in fitting):
        return ""
    if fitting:
        unmet = tuple(line for line in fitting[0].requirements if not line.met_by(offering.labels))
        return f"it does not match {show_selector(unmet)}"
    short = [(name, need) for name, need in items[0].needs.items() if offering.resources.get(name, 0) < need]
    if not short:
        return "the fractions do not fit its GPUs"
    has = {name: offering.resources.get(name, 0) for name, _ in short}
    if has.get("memory", 0) > _GIB:
        has["memory"] -= has["memory"] % _GIB
    return f"it has {show_resources(has.items())}, and one node must hold {show_resources(short)}"
