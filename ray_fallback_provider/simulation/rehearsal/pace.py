"""Skips the rounds in which nothing can happen, so that days of steady work take seconds."""

import math
from collections.abc import Iterable, Iterator

from ray_fallback_provider.backends.errors import STOCKOUT_SECONDS
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.control.alarms import Poll
from ray_fallback_provider.control.history.recorder import WARN_AT
from ray_fallback_provider.control.report import Report
from ray_fallback_provider.control.rules.joining import RAY_INSTALL_SECONDS
from ray_fallback_provider.simulation.scenario import Capacity, Fault, Match
from ray_fallback_provider.simulation.simulation import ROUND_SECONDS, Simulation

SETTLING_SECONDS = 3 * ROUND_SECONDS  # Ray takes a few rounds to act on a change
TIMER_SECONDS = 2 * ROUND_SECONDS  # a timer that leads to anything shows it within two rounds
NOTICE_SECONDS = 600.0  # no notice comes earlier than this before a machine's end
WATCHFUL_SECONDS = 60.0  # the longest gap while the provider may have a timer that sets no alarm
GANG_SECONDS = 30.0  # the same, while the nodes of a gang boot
# The longest gap while any node has not joined: the provider takes a much longer one for a paused head.
LONGEST_SECONDS = 2400.0
EXACT_SECONDS = 3600.0  # for this long, even a retry that is sure to be refused is played
# The provider meets these without launching anything.
_FAULTS_OF_LISTINGS = ("list_error", "outage", "expired_credentials", "zone_outage")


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


def world(sim: Simulation) -> object:
    """A value that changes whenever the machines or the work do, or a fault uses up one of its `times`."""
    return (
        len(sim.ray.open_jobs),
        [(m.id, m.state, m.ends_at, m.maintenance_at, m.unhealthy_since) for m in sim.machines()],
        [(node.id, node.draining, list(node.pieces)) for node in sim.ray.nodes],
        sim.ledger.times_used,
    )


class Pace:
    """Says when a rehearsal's next round is needed.

    A round that has changed nothing would be followed by more of the same, until the world changes or a timer
    runs out. While no work waits, the timers are the alarms that the provider's rules set. While some does,
    there are others too, and so a round is played each minute.
    """

    def __init__(self, sim: Simulation, cluster: Cluster, planned: Iterable[float]) -> None:
        """`planned` holds the moments at which work arrives, by the simulation's clock."""
        self._sim, self._cluster = sim, cluster
        self._moments = set(planned)
        self._world: object = None
        self._books: object = None  # the count of launch calls, and the provider's latest event
        self._retries: set[float] = set()  # for waiting work
        self._changed_at = self._world_changed_at = sim.clock.now()
        self._relief = -math.inf  # when the scenario next makes room, in seconds since it began
        self._news: dict[Poll, float] = {}  # when each could first find any

    def expect(self, moment: float) -> None:
        self._moments.add(moment)

    def quiet_seconds(self, report: Report) -> float:
        """How long no round is needed, given the report of the one that has just been played."""
        sim, now, waits = self._sim, self._sim.clock.now(), self._waits(report)
        alarms, seen = sim.alarms(), world(sim)
        books = len(sim.launch_calls), report.events[-1:]
        retries = [at for shortage in report.shortages if (at := shortage.next_try)]
        if has_changed := seen != self._world:
            self._world_changed_at = now
        news = self._next_news((at for at in alarms.deadlines if at >= now), retries)
        # A poll is not named in every round: none is while a node is being replaced.
        polls = {*alarms.polls, *(poll for poll in self._news if poll.at >= now)}
        self._news = {poll: min(news, self._news.get(poll, news)) for poll in polls}
        if (seen, books) != (self._world, self._books):
            self._world, self._books, self._changed_at = seen, books, now
            # What was refused may be asked for again then, whatever its shortage says.
            self._retries |= {now - ROUND_SECONDS + STOCKOUT_SECONDS, now + STOCKOUT_SECONDS}
        settling = (waits or not sim.is_ours) and now < self._changed_at + SETTLING_SECONDS
        if has_changed or settling or self._in_motion(report):
            return 0
        self._retries = {at for at in (*self._retries, *retries) if waits and at + TIMER_SECONDS > now}
        self._moments = {at for at in self._moments if at + TIMER_SECONDS > now}
        soonest = min(
            *self._moments,
            *self._retries,
            *(at for at in self._foreseen(waits) if at + TIMER_SECONDS > now),
            *alarms.deadlines,
            *map(self._next_poll, alarms.polls),
            _budget_news(report, now),
            now + self._longest(waits) - ROUND_SECONDS,
        )
        return soonest - now

    def until_the_world_moves(self) -> float:
        """Seconds until a machine may next change with no round, by the scenario or a job."""
        sim = self._sim
        return min(sim.ledger.next_change - sim.elapsed, sim.clock.next_turn)

    def _next_news(self, deadlines: Iterable[float], retries: list[float]) -> float:
        """When a place that had no room in the last round may have some, if the world stays as it is."""
        sim = self._sim
        now, began = sim.clock.now(), sim.ledger.started_at
        # Room that has come since a refusal is still to be found.
        refused_at = min([now - ROUND_SECONDS, *(at - STOCKOUT_SECONDS for at in retries)])
        if self._world_changed_at > refused_at:
            return now
        if self._relief <= (since := refused_at - began):
            self._relief = min((_relief(e, since) for e in sim.ledger.scenario.entries), default=math.inf)
        # The shortage of a stockout is over by the next try, which would only renew it.
        return min([began + self._relief, *deadlines, *(at for at in retries if at > now + STOCKOUT_SECONDS)])

    def _next_poll(self, poll: Poll) -> float:
        """When to play this poll: the first of its regular times at which it could find anything new."""
        news = self._news[poll]
        if poll.every >= STOCKOUT_SECONDS and self._sim.elapsed < EXACT_SECONDS:
            return poll.at
        return max(poll.at, news + (poll.at - news) % poll.every) if news < math.inf else news

    def _waits(self, report: Report) -> bool:
        """Whether work waits for anything but a call's answer or a boot."""
        causes = {row.cause for row in report.waiting}
        unexplained = not causes and any(job.pending for job in self._sim.ray.open_jobs)
        return unexplained or not causes <= {"launching", "booting"}

    def _in_motion(self, report: Report) -> bool:
        sim, now = self._sim, self._sim.clock.now()
        if not sim.is_ours:
            return len(sim.machines()) > len(sim.ray.nodes) or any(job.pending for job in sim.ray.open_jobs)
        delays = chosen_delays(self._cluster) + SETTLING_SECONDS
        # The rehearsal itself notices the end of a boot.
        tracked = sim.tracked()
        booting = {id for id, status in tracked.items() if status == "RAY_INSTALLING"}
        return (
            any(node.state not in ("running", "queued") and node.id not in booting for node in report.nodes)
            or any(status not in ("RAY_INSTALLING", "RAY_RUNNING") for status in tracked.values())
            or any(node.joined_at > now - TIMER_SECONDS for node in sim.ray.nodes)
            or any(row.seconds <= delays and row.cause != "booting" for row in report.waiting)
            or any(end <= now + NOTICE_SECONDS for end in self._ends())
        )

    def _ends(self) -> Iterator[float]:
        """When the clouds will take or stop machines."""
        return (at for m in self._sim.machines() for at in (m.ends_at, m.maintenance_at) if at is not None)

    def _foreseen(self, waits: bool) -> Iterator[float]:
        """The timers of the scenario, the work and Ray."""
        sim = self._sim
        for entry in sim.ledger.scenario.entries:
            if waits or (isinstance(entry, Fault) and entry.kind in _FAULTS_OF_LISTINGS):
                yield sim.ledger.started_at + entry.next_change(sim.elapsed - TIMER_SECONDS)
        yield from (end - NOTICE_SECONDS for end in self._ends())
        for machine in sim.machines():
            if not sim.ray.node_on(machine.id):
                yield machine.started_at + RAY_INSTALL_SECONDS + SETTLING_SECONDS
        for node in sim.ray.nodes:
            if not node.pieces and not node.is_head:
                yield node.idle_since + idle_timeout(sim, node.node_type)
            for piece in node.pieces:
                if piece.job.seconds is not None:
                    yield (piece.placed_at or 0) + piece.job.seconds

    def _longest(self, waits: bool) -> float:
        sim = self._sim
        booting = len(sim.machines()) > len(sim.ray.nodes)
        if booting and any(j.is_gang and j.pending for j in sim.ray.open_jobs):
            return GANG_SECONDS
        warned = any(machine.unhealthy_since or machine.maintenance_at for machine in sim.machines())
        if waits or warned:
            return WATCHFUL_SECONDS
        # The provider also forgets things as time passes, and that sets no alarm.
        return LONGEST_SECONDS if booting else max(LONGEST_SECONDS, sim.clock.now() - self._world_changed_at)


def _relief(entry: Match, elapsed: float) -> float:
    """When this entry next makes room: as it ends, or as it begins if it has room of its own."""
    change = entry.next_change(elapsed)
    has_room = isinstance(entry, Capacity) and entry.count
    return change if has_room or entry.turn_at(elapsed) is not None else change + entry.length
