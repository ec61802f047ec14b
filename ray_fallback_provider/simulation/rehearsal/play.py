"""Plays a scenario's workload through its shortages and faults, until it is done or cannot go on."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count

from ray_fallback_provider.backends import clouds
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.control.events import Attempted, Note
from ray_fallback_provider.control.report import AttemptRow, EventRow, Report
from ray_fallback_provider.simulation.rehearsal.inputs import Inputs
from ray_fallback_provider.simulation.rehearsal.judging import misses
from ray_fallback_provider.simulation.rehearsal.meter import Meter
from ray_fallback_provider.simulation.rehearsal.outcome import Ending, Outcome, WorkOutcome, extend
from ray_fallback_provider.simulation.rehearsal.pace import (
    SETTLING_SECONDS,
    Pace,
    chosen_delays,
    idle_timeout,
    world,
)
from ray_fallback_provider.simulation.rehearsal.work import Played
from ray_fallback_provider.simulation.scenario import Scenario, Workload
from ray_fallback_provider.simulation.simulation import ROUND_SECONDS, Simulation, StandIns, start

DEFAULT_HOURS = 7 * 24
PATIENCE_SECONDS = 3600.0  # after the scenario's last change; longer than any cool-down that an offering gets
TRIES = 3  # for work that loses its nodes again and again


def rehearse(inputs: Inputs, seconds: float, skip: bool = True, stand_ins: StandIns | None = None) -> Outcome:
    """It stops after `seconds` at the latest. Without `skip`, all rounds run."""
    scenario, config = inputs.scenario, inputs.written if stand_ins else inputs.config
    # The head comes up before the trouble begins.
    with start(config, scenario.calm(), stand_ins=stand_ins, bootstrapped=not stand_ins) as sim:
        # Ray adopts a node in the round after its launch, and that is part of `boot_seconds`.
        sim.early_boot_seconds = ROUND_SECONDS
        sim.strict = sim.is_ours  # stock Ray logs each refused launch as an error
        sim.ledger.assumed_call_seconds = {name: cloud.call_seconds for name, cloud in clouds().items()}
        sim.set_scenario(scenario)
        outcome = _Rehearsal(sim, scenario).run(seconds, skip)
    outcome.notes = inputs.notes
    outcome.misses = list(misses(scenario.expect, outcome)) if scenario.expect else []
    return outcome


def _arrivals(workload: Iterable[Workload]) -> Iterator[Workload]:
    for work in workload:
        for turn in range(work.repeat or 1):
            yield work.model_copy(
                update={"after_seconds": work.after_seconds + turn * (work.every_seconds or 0)}
            )


def _rounds(seconds: float) -> int:
    return math.ceil(max(0, seconds) / ROUND_SECONDS)


class _Rehearsal:
    def __init__(self, sim: Simulation, scenario: Scenario) -> None:
        self._sim, self._start = sim, sim.clock.now()
        self._cluster = cluster = Cluster.from_config(sim.config)
        self._played = [Played(work) for work in _arrivals(scenario.workload)]
        arrivals = [played.work.after_seconds for played in self._played]
        changes = [*arrivals, *(entry.last_news for entry in scenario.entries)]
        self._meter = Meter(sim, cluster)
        self._pace = Pace(sim, cluster, (self._start + seconds for seconds in arrivals))
        self._events: list[EventRow] = []
        self._attempts: list[AttemptRow] = []
        self._report = Report(cluster=cluster.name, at=0)  # stock Ray makes none
        self._asked: set[str] = set()  # the keys of offerings
        sim.sinks.append(self._note)
        unreachable = sum(fault.times or 1 for fault in scenario.faults if fault.kind == "never_join")
        # Each costs the wait for it, and then its offering's cool-down.
        booting = scenario.boot_seconds + unreachable * (
            cluster.provider.join_timeout_seconds + PATIENCE_SECONDS
        )
        self._patience = PATIENCE_SECONDS + chosen_delays(cluster) + booting
        # The last time that any work ran, and that there was progress; or when the scenario will last change.
        self._ran_at = self._advanced_at = max(changes)
        self._progress = (0, 0)

    def run(self, limit: float, skip: bool) -> Outcome:
        sim = self._sim
        while (ending := self._ending(limit)) is None:
            for played in self._played:
                if not played.jobs and played.work.after_seconds <= sim.elapsed:
                    played.submit(sim)
            sim.ray.step()
            for played in self._played:
                if (ends_at := played.serves_until) is not None:
                    self._pace.expect(ends_at)
                    played.end_if_due(sim)
            self._play(sim.round)
            self._report = sim.report() if sim.is_ours else self._report
            quiet = self._pace.quiet_seconds(self._report) if skip else 0
            self._skip(min(quiet, limit - sim.elapsed))
        for played in self._played:
            played.sum_up(self._start, self._report.waiting)
        work: dict[str, WorkOutcome] = {}
        for played in self._played:
            names = (f"{played.outcome.name} #{n}" if n > 1 else played.outcome.name for n in count(1))
            work[next(name for name in names if name not in work)] = played.outcome
        for name, played in zip(work, self._played, strict=True):
            played.outcome.name = name if played.work.repeat else played.outcome.name
        nodes, calls = list(self._meter.nodes.values()), len(sim.launch_calls)
        return Outcome(
            self._cluster.name, ending, sim.elapsed, calls, self._attempts, work, nodes, self._events, []
        )

    def _note(self, event: object) -> None:
        if isinstance(event, Attempted):
            self._attempts.append(event.row(self._sim.elapsed))
            self._asked.add(event.offering.key)
        elif isinstance(event, Note):
            self._events.append(EventRow(at=self._sim.elapsed, kind=event.kind, message=event.text))

    def _skip(self, seconds: float) -> None:
        """Let this long pass with no round, or less if the world changes or a job has its turn."""
        sim, rounds = self._sim, _rounds(seconds)
        before, job_ran = world(sim), False
        while rounds and not job_ran and before == world(sim):
            step = max(1, _rounds(min(rounds * ROUND_SECONDS, self._pace.until_the_world_moves())))
            job_ran = sim.clock.next_turn <= step * ROUND_SECONDS
            self._play(partial(sim.wait, step * ROUND_SECONDS))
            rounds -= step

    def _play(self, pass_time: Callable[[], None]) -> None:
        sim, began = self._sim, self._sim.elapsed
        states = [(played, state) for played in self._played if (state := played.state)]
        self._meter.look({job: played.outcome for played, _ in states for job in played.jobs})
        pass_time()
        self._meter.count()
        for played, state in states:
            extend(played.outcome.spans, began, sim.elapsed, state)
            if state != "waiting":
                self._ran_at = max(self._ran_at, sim.elapsed)
        finished = sum(piece.finished for job in sim.ray.jobs for piece in job.pieces)
        # While the provider still finds new places to try, it has not run out of them.
        delivered = {(node.pool, node.node_type, node.place) for node in self._meter.nodes.values()}
        tried = len(delivered) + len(self._asked)
        if (finished, tried) != self._progress:
            self._progress = finished, tried
            self._advanced_at = max(self._advanced_at, sim.elapsed)
            self._ran_at = max(self._ran_at, sim.elapsed)

    def _ending(self, limit: float) -> Ending | None:
        sim, now, types = self._sim, self._sim.elapsed, self._cluster.node_types
        if all(played.jobs for played in self._played) and not sim.ray.open_jobs:
            # The idle nodes that the work leaves behind are part of its cost.
            at_rest = len(sim.workers()) <= sum(node_type.min_workers for node_type in types.values())
            timeout = max(idle_timeout(sim, name) for name in types)
            overdue = now > (patient_until := self._advanced_at + self._patience + timeout)
            self._pace.expect(self._start + patient_until)
            if self._cluster.provider.spares:  # which never go
                ended_at = max(job.finished_at or 0 for job in sim.ray.jobs)
                self._pace.expect(rests_at := ended_at + timeout + SETTLING_SECONDS)
                at_rest = at_rest or sim.clock.now() >= rests_at
            if at_rest or overdue or now >= limit or not sim.ledger.machines[sim.head_id].live:
                return "finished"
        elif not sim.ledger.machines[sim.head_id].live:
            return "head_ended"
        elif now >= limit:
            return "time_limit"
        else:
            longest = max((played.work.run_seconds for played in self._played if played.state), default=0)
            if now > min(self._ran_at, self._advanced_at + TRIES * longest) + self._patience:
                return "stalled"
        return None
