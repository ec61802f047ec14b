"""Chooses among spot zones for loose work: steady ones first, and with `spares`, not all in one.

The planner has chosen the node types and the market. Here each of its spot nodes may go to another zone that
sells the same type, if that costs little more and the work has no wish for the planned one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ray_fallback_provider.config import labels
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.planning.demand import Tasks
from ray_fallback_provider.planning.limits import Limits
from ray_fallback_provider.planning.plan import Launch, Plan
from ray_fallback_provider.planning.snapshot import Load, Node, Snapshot

PRICE_TOLERANCE = 1.5


class Exposure:
    """How much of the spares' resource each spot zone holds outside gangs, and how much the spares cover."""

    def __init__(self, spares: Sequence[Tasks], nodes: Iterable[Node]) -> None:
        self._resource = "GPU" if any(spare.bundle.gpus for spare in spares) else "CPU"
        self._cover = sum(dict(x.bundle.resources).get(self._resource, 0) * x.count for x in spares)
        self._held: dict[str, float] = defaultdict(float)
        for node in nodes if self._cover else ():
            if node.labels.get(labels.MARKET) == "spot" and not (node.leaving or node.groups or node.gangs):
                self._held[node.labels.get(labels.ZONE, "")] += node.total.get(self._resource, 0)

    def excess(self, offering: Offering, more: int = 1) -> float:
        """By how much its zone would be over the cover, with `more` nodes of it."""
        size = offering.resources.get(self._resource, 0) if self._cover else 0
        return size and max(0, self._held[offering.zone] + more * size - max(size, self._cover))

    def add(self, offering: Offering) -> None:
        self._held[offering.zone] += offering.resources.get(self._resource, 0)


def spread(
    plan: Plan,
    cluster: Cluster,
    snapshot: Snapshot,
    spares: Sequence[Tasks],
    strikes: Callable[[Offering], int],
) -> Plan:
    loose = [
        x for x in plan.launches if x.market == "spot" and not x.gangs and (spares or strikes(x.offering))
    ]
    if not loose:
        return plan
    limits, exposure = Limits.of(cluster, snapshot), Exposure(spares, snapshot.nodes)
    for launch in plan.launches:
        limits.draw(launch.offering, launch.count)
    last_pool = {each.key: each.before_pool for each in snapshot.replacements if each.before_pool is not None}
    moved: dict[Offering, list[Load]] = {}
    for launch in loose:
        planned = launch.offering
        others = [o for o in cluster.offerings if _stands_in(o, planned)]
        for load in launch.loads:
            limits.draw(planned, -1)
            end = min((last_pool.get(share.demand, len(cluster.pools)) for share in load), default=0)
            able = (
                o
                for o in others
                if o.pool_index < end and not limits.stopping(o) and _suits(load, o, planned)
            )
            # If every zone is at what the spares cover, the one with the fewest strikes takes the node.
            best = min(
                (planned, *able), key=lambda o: (exposure.excess(o) > 0, strikes(o), exposure.excess(o))
            )
            limits.draw(best)
            exposure.add(best)
            moved.setdefault(best, []).append(load)
    launches = [launch for launch in plan.launches if launch not in loose]
    for offering, loads in moved.items():
        demand = dict.fromkeys(share.demand for load in loads for share in load)
        launches.append(Launch(offering, tuple(loads), tuple(demand)))
    return replace(plan, launches=tuple(launches))


def _stands_in(other: Offering, planned: Offering) -> bool:
    in_reach = other.pool_index <= planned.pool_index or not planned.pool.wait_seconds
    cheap = (other.price or 0) <= PRICE_TOLERANCE * (planned.price or 0)
    return other.market == "spot" and other.node_type == planned.node_type and in_reach and cheap


def _suits(load: Load, other: Offering, planned: Offering) -> bool:
    """Whether each of the work's selectors says the same of both."""
    selectors = (selector for share in load for selector in share.bundle.selectors)
    return all(
        len({all(line.met_by(o.labels) for line in each) for o in (other, planned)}) == 1
        for each in selectors
    )
