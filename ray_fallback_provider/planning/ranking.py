"""`rank_by`: a chain of small rules, each of which breaks the ties of the last. A lower score is better."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_fallback_provider.config.models import Rule as RuleName
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.planning.limits import micro_usd
from ray_fallback_provider.planning.space import UNIT, size_of, units

_LAST = 1 << 20  # beyond every zone's index


@dataclass(frozen=True)
class Viewpoint:
    """What the rules must know of the work."""

    prices: Mapping[Offering, int]
    pool_order: tuple[int, ...] = ()  # none: as in the file
    home: frozenset[str] = field(default_factory=frozenset)
    is_gang: bool = False


class Rule(NamedTuple):
    score: Callable[[Offering, Viewpoint], int]  # of one node
    adds: bool  # a purchase scores the sum of its nodes; if not, the score is a place in an order


def _pool(offering: Offering, view: Viewpoint) -> int:
    return view.pool_order.index(offering.pool_index) if view.pool_order else offering.pool_index


def _fit(offering: Offering, view: Viewpoint) -> int:
    return units(offering.gpus)


def _priority(offering: Offering, view: Viewpoint) -> int:
    return -offering.priority


def _price(offering: Offering, view: Viewpoint) -> int:
    return view.prices[offering]


def _span(offering: Offering, view: Viewpoint) -> int:
    return int(view.is_gang)


def _zone(offering: Offering, view: Viewpoint) -> int:
    return offering.zone_index - (_LAST if offering.zone in view.home else 0)


RULES: Mapping[RuleName, Rule] = {
    "pool": Rule(_pool, adds=False),
    "fit": Rule(_fit, adds=True),
    "priority": Rule(_priority, adds=False),
    "price": Rule(_price, adds=True),
    "span": Rule(_span, adds=True),
    "zone": Rule(_zone, adds=False),
}


def order_pools(gpus_needed: Mapping[int, float], hourly: Iterable[int], pools: int) -> tuple[int, ...]:
    """The file's order, but a pool that bills by the hour goes behind those that need under half its GPUs."""
    hourly, places = set(hourly), {pool: (pool,) for pool in range(pools)}
    behind: dict[int, tuple[int, ...]] = dict(places)
    for pool in sorted(hourly & gpus_needed.keys(), reverse=True):
        leaner = [
            behind[later] for later, n in gpus_needed.items() if later > pool and 2 * n < gpus_needed[pool]
        ]
        if leaner:
            behind[pool] = (*max(leaner), pool)
    order = tuple(sorted(behind, key=behind.__getitem__))
    return () if order == tuple(places) else order


def ranking_prices(offerings: Sequence[Offering]) -> dict[Offering, int]:
    """An unknown price counts as the node's size at the dearest known rate, so that the smallest wins."""
    rates: dict[bool, float] = {}
    for offering in offerings:
        if offering.price:
            rate = micro_usd(offering.price) / size_of(offering.resources)
            rates[offering.gpus > 0] = max(rate, rates.get(offering.gpus > 0, 0))

    def price(offering: Offering) -> int:
        if offering.price is not None:
            return micro_usd(offering.price)
        rate = rates.get(offering.gpus > 0) or max(rates.values(), default=micro_usd(0.05) / UNIT)
        # Whole rates keep eight small nodes exactly as dear as one of eight times the size.
        return size_of(offering.resources) * max(1, round(rate))

    return {offering: price(offering) for offering in offerings}


class Ranking:
    """One cluster's chain."""

    def __init__(self, offerings: Sequence[Offering], rank_by: Sequence[RuleName]) -> None:
        self.names = tuple(dict.fromkeys(rank_by))
        self.prices = ranking_prices(offerings)
        self.pools = max((offering.pool_index for offering in offerings), default=0) + 1
        self.position = {offering: index for index, offering in enumerate(offerings)}
        sizes = {offering: size_of(offering.resources) for offering in offerings}
        self.rules = tuple(RULES[name] for name in self.names)
        # What the user's rules leave tied goes to the smallest, the fewest nodes, and the file's order.
        self.tie_breakers = (
            Rule(lambda offering, _: sizes[offering], adds=True),
            Rule(lambda offering, _: 1, adds=True),
            Rule(lambda offering, _: self.position[offering], adds=True),
        )

    def key(self, purchase: Mapping[Offering, int], view: Viewpoint) -> tuple[tuple[int, ...], ...]:
        """One entry for each rule. Where GPUs are bought, their nodes decide the rules that order."""
        main = _main(purchase)
        return tuple(
            (sum(rule.score(offering, view) * count for offering, count in purchase.items()),)
            if rule.adds
            else tuple(sorted({rule.score(offering, view) for offering in main}))
            for rule in (*self.rules, *self.tie_breakers)
        )

    def keys(
        self, purchases: Sequence[Mapping[Offering, int]], home: frozenset[str], is_gang: bool
    ) -> list[tuple[tuple[int, ...], ...]]:
        """Sort keys for several ways to serve the same work."""
        needed: dict[int, float] = {}
        free = set()
        for purchase in filter(None, purchases):
            first = min(_main(purchase), key=lambda offering: offering.pool_index)
            gpus = sum(offering.gpus * count for offering, count in purchase.items())
            needed[first.pool_index] = min(gpus, needed.get(first.pool_index, gpus))
            if not first.billed_hourly:
                free.add(first.pool_index)
        order = order_pools({pool: n for pool, n in needed.items() if n}, needed.keys() - free, self.pools)
        return [self.key(purchase, Viewpoint(self.prices, order, home, is_gang)) for purchase in purchases]


def _main(purchase: Mapping[Offering, int]) -> list[Offering]:
    return [offering for offering in purchase if offering.gpus] or list(purchase)
