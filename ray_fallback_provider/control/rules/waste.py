"""Finds nodes that cost far more than their work needs, such as eight GPUs that one CPU replica holds."""

from collections import Counter
from functools import cache, partial
from typing import NamedTuple

from ray_fallback_provider.config import labels
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.actions import Actions, ReadActors, View
from ray_fallback_provider.control.alarms import Poll
from ray_fallback_provider.control.events import Note, Resolved
from ray_fallback_provider.control.nodes import NodeRecord, Phase
from ray_fallback_provider.control.observation import fits
from ray_fallback_provider.control.rules.movable import needs_of
from ray_fallback_provider.planning.demand import Bundle

LOOK_SECONDS = 60.0
LASTING_SECONDS = 300.0  # work comes and goes, and a node that is underused for a moment is no waste
FAR_MORE = 2


class Saving(NamedTuple):
    """The offerings that could hold a node's work at under half its price, the cheapest first."""

    since: float
    offerings: tuple[Offering, ...]
    usd_per_hour: float


class Waste:
    """The rule that names such nodes. With `consolidate`, the rule for moves then replaces them."""

    def __init__(self) -> None:
        self._found: dict[str, Saving] = {}
        self._looked_at = float("-inf")
        self._has_choice = False

    def savings(self, view: View) -> dict[str, Saving]:
        """By node id."""
        return {
            id: x
            for id, x in self._found.items()
            if view.alive(id) and view.reached(x.since + LASTING_SECONDS)
        }

    def check(self, view: View) -> Actions:
        consolidate = view.cluster.provider.consolidate
        if view.now - self._looked_at >= LOOK_SECONDS:
            self._looked_at, before = view.now, self._found
            self._found = self._look(view)
            self._has_choice = _has_choice(view)
            yield from (Resolved(("waste", id)) for id in before.keys() - self._found.keys())
            for id, saving in () if consolidate else self.savings(view).items():
                yield Note("move", sentence(view.nodes[id], saving, consolidate), ("waste", id))
        if self._has_choice:
            view.alarms.polls.add(Poll(self._looked_at + LOOK_SECONDS, LOOK_SECONDS))
        if self._found and consolidate:
            yield ReadActors()

    def _look(self, view: View) -> dict[str, Saving]:
        counted_on, types = set[str]().union(*view.plan.hosts.values()), view.cluster.node_types
        running = [node for node in view.nodes.values() if node.phase is Phase.RUNNING and not node.is_head]
        have, found = Counter(node.node_type for node in running), {}
        cheaper = cache(partial(_cheaper, view))

        @cache
        def fitting(needs: Bundle, market: str, price: float) -> tuple[Offering, ...]:
            return tuple(o for o in cheaper(market, price, needs.gpus) if fits(needs, o.resources, o.labels))

        for node in running:
            raylet, price = node.raylet, node.price
            if not (raylet and price and raylet.used) or raylet.node.groups or node.id in counted_on:
                continue
            if node.node_type in types and have[node.node_type] <= types[node.node_type].min_workers:
                continue
            # Within its own market: to leave on-demand for spot is a return.
            market = node.labels.get(labels.MARKET, "on-demand")
            if not cheaper(market, price, raylet.used.get("GPU", 0)):
                continue
            if offerings := fitting(needs_of(view, node, raylet), market, price):
                since = self._found[node.id].since if node.id in self._found else view.now
                found[node.id] = Saving(since, offerings, price - (offerings[0].price or 0))
        return found


def sentence(node: NodeRecord, saving: Saving, consolidate: bool) -> str:
    remedy = (
        "it is replaced once all its work can be restarted"
        if consolidate
        else "set provider.consolidate: true"
    )
    return (
        f"{node.id} ({node.node_type}) costs ${node.price:.2f} an hour, and its work would fit on "
        f"{saving.offerings[0].node_type}, which saves ${saving.usd_per_hour:.2f} an hour; {remedy}."
    )


def _has_choice(view: View) -> bool:
    """Whether any market has an offering that costs far more than another."""
    dearest = {o.market: o.price or 0 for o in sorted(view.cluster.offerings, key=lambda o: o.price or 0)}
    return any(_cheaper(view, market, price, 0) for market, price in dearest.items())


def _cheaper(view: View, market: str, price: float, gpus: float) -> tuple[Offering, ...]:
    cheap = (o for o in view.cluster.offerings if o.price is not None and FAR_MORE * o.price < price)
    able = (o for o in cheap if o.market == market and view.cluster.node_types[o.node_type].max_workers)
    return tuple(sorted((o for o in able if o.gpus >= gpus), key=lambda o: o.price or 0))
