"""Skips the rounds in which nothing can happen, so that days of steady work take seconds."""

import math
from collections.abc import Iterable, Iterator

from ray_fallback_provider.backends.errors import STOCKOUT_SECONDS
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.control.history.recorder import WARN_AT
from ray_fallback_provider.control.report import Report
from ray_fallback_provider.control.rules.waste import LASTING_SECONDS, LOOK_SECONDS
from ray_fallback_provider.simulation.simulation import ROUND_SECONDS, Simulation

SETTLING_SECONDS = 3 * ROUND_SECONDS  # Ray takes a few rounds to act on a change
TIMER_SECONDS = 2 * ROUND_SECONDS  # a timer that leads to anything shows it within two rounds
NOTICE_SECONDS = 600.0  # no notice comes earlier than this before a machine's end
WATCHFUL_SECONDS = 60.0  # the longest gap while the provider may have a timer that it does not report
BOOTING_SECONDS = 30.0  # the longest gap while a node may pass its join deadline
STEADY_SECONDS = 900.0  # with no change in the machines or the work
# After a change in the scenario alone, this is long enough for a refused offering to be asked again.
RETRIED_SECONDS = STOCKOUT_SECONDS + 2 * WATCHFUL_SECONDS
RETURNING_SECONDS = 600.0  # the longest gap once steady, while a node may yet be moved
LONGEST_SECONDS = 2400.0  # the provider takes a much longer gap for a head that was paused


def idle_timeout(sim: Simulation, node_type: str) -> float:
    own = sim.config["available_node_types"][node_type].get("idle_timeout_s")
    return sim.config["idle_timeout_minutes"] * 60 if own is None else own


def chosen_delays(cluster: Cluster) -> float:
    """The most that the cluster file itself can make work wait."""
    return cluster.provider.gang_hold_seconds + sum(pool.wait_seconds for pool in cluster.pools)


def _budget_news(report: Report, now: float) -> float:
    """When the nodes of this report will have spent enough for the next warning or the stop."""
    rate, spent = sum(node.usd_per_hour or 0 for node in report.nodes), report.usd_this_month or 0
    marks = (share * (report.max_usd_per_month or 0) for share in (WARN_AT, 1))
    return min(
        (now - ROUND_SECONDS + 3600 * (m - spent) / rate for m in marks if rate and m > spent),
        default=math.inf,
    )


class Pace:
    """Says when a rehearsal's next round is needed."""

    def __init__(self, sim: Simulation, cluster: Cluster, planned: Iterable[float]) -> None:
        """`planned` holds the moments at which work arrives, by the simulation's clock."""
        self._sim, self._cluster = sim, cluster
        self._moments = set(planned)
        self._turns: object = None
        self._state: object = None
        self._calls: object = None
        self._settled_at = sim.clock.now()
        self._steady_at = self._settled_at + STEADY_SECONDS

    def expect(self, moment: float) -> None:
        self._moments.add(moment)

    def quiet_seconds(self, report: Report) -> float:
        """How long no round is needed, given the report of the one that has just been played."""
        sim, now = self._sim, self._sim.clock.now()
        turns = [entry.turn_at(sim.elapsed) for entry in sim.ledger.scenario.entries]
        state = (
            len(sim.ray.open_jobs),
            [machine.id for machine in sim.machines()],
            [(node.id, list(node.pieces)) for node in sim.ray.nodes],
        )
        # While only a return is tried, and refused again and again, no retry needs to be on time.
        calls = len(sim.launch_calls), report.events[-1:]
        if turns != self._turns:
            self._steady_at = max(self._steady_at, now + RETRIED_SECONDS)
        if state != self._state:
            self._steady_at = now + STEADY_SECONDS
            self._moments |= {now + LOOK_SECONDS, now + LOOK_SECONDS + LASTING_SECONDS}
        is_steady = now > self._steady_at and not self._waits(report)
        if (turns, state) != (self._turns, self._state) or (calls != self._calls and not is_steady):
            self._turns, self._state, self._calls = turns, state, calls
            # What was refused in the last round may be asked for again then, whatever its shortage says.
            self._moments |= {now - ROUND_SECONDS + STOCKOUT_SECONDS, now + STOCKOUT_SECONDS}
            self._settled_at = now + SETTLING_SECONDS
        if now < self._settled_at or self._in_motion(report, is_steady):
            return 0
        budget_news = _budget_news(report, now)
        if not is_steady:
            self._moments.update(filter(None, (shortage.next_try for shortage in report.shortages)))
        self._moments = {m for m in (*self._moments, *self._foreseen()) if m + TIMER_SECONDS > now}
        return min(min((*self._moments, budget_news)) - now, self._longest(report, is_steady) - ROUND_SECONDS)

    def _waits(self, report: Report) -> bool:
        return any(job.pending for job in self._sim.ray.open_jobs) or any(
            row.cause != "launching" for row in report.waiting
        )

    def _in_motion(self, report: Report, is_steady: bool) -> bool:
        soon = self._sim.clock.now() + NOTICE_SECONDS
        sim = self._sim
        if not sim.is_ours:
            return len(sim.machines()) > len(sim.ray.nodes) or any(job.pending for job in sim.ray.open_jobs)
        still = ("running", "queued", "launching") if is_steady else ("running", "queued")
        delays = -math.inf if is_steady else chosen_delays(self._cluster) + SETTLING_SECONDS
        # The rehearsal itself notices the end of a boot.
        booting = {id for id, status in sim.tracked().items() if status == "RAY_INSTALLING"}
        return (
            any(node.state not in still and node.id not in booting for node in report.nodes)
            or any(row.seconds <= delays and row.cause != "booting" for row in report.waiting)
            or any(end <= soon for end in self._ends())
        )

    def _ends(self) -> Iterator[float]:
        """When the clouds will take or stop machines."""
        return (at for m in self._sim.machines() for at in (m.ends_at, m.maintenance_at) if at is not None)

    def _foreseen(self) -> Iterator[float]:
        sim, minutes = self._sim, self._cluster.provider.return_after_minutes
        yield from (
            sim.ledger.started_at + e.next_change(sim.elapsed - 1e-6) for e in sim.ledger.scenario.entries
        )
        yield from (end - NOTICE_SECONDS for end in self._ends())
        for node in sim.ray.nodes:
            if not node.pieces:
                yield node.idle_since + idle_timeout(sim, node.node_type)
            if minutes is not None:
                yield node.joined_at + minutes * 60
            for piece in node.pieces:
                yield (piece.placed_at or 0) + (piece.job.seconds or 0)

    def _longest(self, report: Report, is_steady: bool) -> float:
        sim, cluster = self._sim, self._cluster
        may_return = cluster.provider.return_after_minutes is not None and any(
            machine.tags[tags.POOL] != cluster.pools[0].name for machine in sim.workers()
        )
        shrinking = report.savings and cluster.provider.consolidate
        warned = any(m.unhealthy_since or m.maintenance_at for m in sim.machines())
        if any(node.state == "booting" for node in report.nodes):
            return BOOTING_SECONDS
        if self._waits(report) or warned:
            return WATCHFUL_SECONDS
        if may_return or shrinking:
            return RETURNING_SECONDS if is_steady else WATCHFUL_SECONDS
        return LONGEST_SECONDS
