"""Keeps the history as the controller runs: events, each node's life, the cost, and the month's budget."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ray_fallback_provider.backends.base import Instance, State
from ray_fallback_provider.clock import SteadyClock
from ray_fallback_provider.config import labels
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.pools import DEFAULT_POOL
from ray_fallback_provider.control.actions import Actions, ReadActors, View
from ray_fallback_provider.control.events import Event, Note, Resolved
from ray_fallback_provider.control.history.costs import ALL_IDLE, IDLE, TASKS, CostBook, Stake, Usage
from ray_fallback_provider.control.history.store import HistoryStore, Json, day_of
from ray_fallback_provider.control.listing import InstanceCache
from ray_fallback_provider.control.nodes import NodeRecord, PhaseChange
from ray_fallback_provider.control.observation import Actor
from ray_fallback_provider.control.offerings import OfferingIndex
from ray_fallback_provider.control.report import NodeRow, Report, WorkRow

ACTORS_SECONDS = 45.0  # from the last use of one reading of the actors, until the next is asked for
NO_TEAM = "no team"
WARN_AT = 0.8  # of the budget
MAX_UNWRITTEN = 10_000  # events, while the disk refuses them


def budget_sentence(spent: float, budget: float | None) -> tuple[str, str] | None:
    """How far the month's budget is used, in a word and in a sentence. None while that is no news."""
    if budget is None or spent < WARN_AT * budget:
        return None
    text = f"This month has cost ${spent:,.2f} of provider.max_usd_per_month (${budget:,.2f})."
    if spent < budget:
        return "nearly spent", f"{text} At 100%, nothing more is bought."
    return (
        "spent",
        f"{text} Nothing more is bought until it is raised or the month ends. Running work goes on.",
    )


class Recorder:
    """A sink of the event log, which writes once a round. No fault of the disk stops the autoscaler."""

    def __init__(self, folder: Path, clock: SteadyClock) -> None:
        self._clock = clock
        self._store = HistoryStore(folder)
        self._book = CostBook(self._store)
        self._unwritten: list[Json] = []
        self._last_round: float | None = None
        self._actors: Mapping[str, Sequence[Actor]] | None = None
        self._actors_at = float("-inf")
        with suppress(OSError):  # writing will fail too, and say so
            self._book.open(self._wall_time())

    def over_budget(self, cluster: Cluster) -> bool:
        budget = cluster.provider.max_usd_per_month
        return budget is not None and self._book.usd_this_month(self._wall_time()) >= budget

    def note(self, event: Event) -> None:
        if isinstance(event, Note):
            self._unwritten.append({"at": self._wall_time(), "kind": event.kind, "message": event.text})
        elif isinstance(event, PhaseChange) and event.node.instance:
            # A new autoscaler finds the old one's nodes, which is no change in their lives.
            found_again = self._last_round is None and event.node.id in self._book.bills
            if not found_again or not event.node.instance.live:
                self._unwritten.append({"at": self._wall_time(), **_life(event.node, event.node.instance)})

    def record(self, view: View, cache: InstanceCache, index: OfferingIndex) -> Actions:
        """Call it once in each round, before the plan."""
        now = self._wall_time()
        billed = [each for each in cache.live() if _bills(view, each)]
        if self._last_round is None:
            # The head's own machine may have been stopped, and started again by `ray up`.
            booted = min(psutil.boot_time(), now)
            live_since = {each.id: booted if each.is_head else 0 for each in billed}
            self._book.catch_up(now, dict.fromkeys(view.raylets, 0.0) | live_since)
        if view.now - self._actors_at >= ACTORS_SECONDS and any(r.used for r in view.raylets.values()):
            yield ReadActors()
        if view.actors is not None:
            self._actors, self._actors_at = view.actors, view.now
        view = replace(view, actors=self._actors)
        usages = {each.id: _usage(view, each, index) for each in billed}
        self._book.advance(
            now, view.now - (view.now if self._last_round is None else self._last_round), usages
        )
        self._last_round = view.now
        if news := budget_sentence(self._book.usd_this_month(now), view.cluster.provider.max_usd_per_month):
            yield Note(
                "warning",
                news[1],
                "budget",
                (day_of(now)[:7], news[0], view.cluster.provider.max_usd_per_month),
            )
        for name, why in self._store.skipped.items():
            yield Note(
                "warning", f"The history's {name} is left out of this month's cost: {why}.", ("history", name)
            )

    def write(self) -> Actions:
        """Call it at the end of each round."""
        try:
            self._store.append_events(self._unwritten)
            self._unwritten.clear()
            self._book.save()
        except OSError as error:
            del self._unwritten[:-MAX_UNWRITTEN]
            yield Note("warning", f"The history cannot be written: {error}", "history")
        else:
            yield Resolved("history")

    def completed(self, report: Report, cluster: Cluster) -> Report:
        """With the month's cost, and each node's age, cost and work."""

        def with_bill(row: NodeRow) -> NodeRow:
            if (bill := self._book.bills.get(row.id)) is None:
                return row
            work = tuple(
                WorkRow(job=j, team=team, share=part) for j, team, part in bill.usage.stakes if j != IDLE
            )
            usd = None if row.usd_per_hour is None else bill.usd
            return row.model_copy(update={"since": bill.since, "usd": usd, "work": work})

        spent, budget = self._book.usd_this_month(report.at), cluster.provider.max_usd_per_month
        nodes = tuple(map(with_bill, report.nodes))
        return report.model_copy(
            update={"nodes": nodes, "usd_this_month": spent, "max_usd_per_month": budget}
        )

    def _wall_time(self) -> float:
        return self._clock.now() + self._clock.offset


def _life(node: NodeRecord, instance: Instance) -> Json:
    pool = node.labels.get(labels.POOL, DEFAULT_POOL)
    return {
        "kind": "node",
        "message": f"{node.id} is {node.phase.value}: {node.node_type} in {instance.zone} (pool {pool}).",
        "node": node.id,
        "phase": node.phase.value,
        "node_type": node.node_type,
        "instance_type": instance.instance_type,
        "pool": pool,
        "zone": instance.zone,
        "market": instance.market,
        "usd_per_hour": node.price,
    }


def _bills(view: View, instance: Instance) -> bool:
    """Whether a live instance is taken to cost money."""
    node = view.nodes.get(instance.id)
    # Until its launch call has an answer, the cloud may still find no host for it.
    unplaced = instance.state is State.PENDING and not (node and (node.instance or node.raylet))
    return instance.state is not State.QUEUED and not unplaced


def _usage(view: View, instance: Instance, index: OfferingIndex) -> Usage:
    node = view.nodes.get(instance.id)
    if node is None or node.instance is None:  # it bills already, though its launch call has no answer yet
        gpus = index.resources_of(instance.node_type).get("GPU", 0)
        return Usage(
            index.labels_of(instance).get(labels.POOL, DEFAULT_POOL), index.prices_of(instance)[0], gpus
        )
    return Usage(
        node.labels.get(labels.POOL, DEFAULT_POOL),
        node.price,
        node.resources.get("GPU", 0),
        _stakes(view, node),
    )


def _stakes(view: View, node: NodeRecord) -> Sequence[Stake]:
    if node.raylet is None or node.raylet.node.idle:
        return ALL_IDLE
    total, used = node.raylet.node.total, node.raylet.used
    names = ("GPU",) if total.get("GPU") else ("CPU", "memory")
    part = min(1.0, max(used.get(name, 0) / (total.get(name) or 1) for name in names))
    shares = view.demand.owners.shares(node.raylet, view.actors_on(node.raylet))
    jobs = [Stake(owner.name, owner.team or NO_TEAM, share) for owner, share in shares.items()]
    rest = Stake(TASKS, TASKS, part - sum(shares.values())), Stake(IDLE, IDLE, 1 - part)
    return [stake for stake in (*jobs, *rest) if stake.part > 1e-9]
