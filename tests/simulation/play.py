"""Plays one storm and the calm after it, under the referee."""

from collections import Counter

from ray_fallback_provider.launching import runtime
from ray_fallback_provider.ray_bridge import driver
from ray_fallback_provider.sandbox.simulation import simulate
from tests.simulation.invariants import Referee, Violation
from tests.simulation.storm import Storm

CALM_ROUND_SECONDS = 15  # fewer rounds, for speed
RECOVERY_SECONDS = 3600  # shortages expire, and then the work may have to run one job after another


def play(seed, kind, memory=True, seconds=400, watch=lambda sim, storm: None):
    """Raises Violation. Returns how often each thing happened."""
    storm = Storm(seed, kind, seconds)
    with simulate(storm.config, storm.calm, memory=memory, boot_seconds=storm.boot_seconds, seed=seed) as sim:
        _start_a_neighbour(sim)
        vars(sim.ray).update(storm.lags)
        referee, tally = Referee(sim), Counter()
        watch(sim, storm)
        jobs = _weather(sim, storm, referee, tally)
        _recover(sim, storm, jobs)
        _wind_down(sim, referee)
        return tally + Counter(
            {
                "rounds": sim.rounds,
                "launch calls": len(sim.launch_calls),
                "instances": len(sim.ledger.machines) - 2,
                "interruptions": sum(m.end_reason == "interrupted" for m in sim.ledger.machines.values()),
                "drains of busy nodes": sum(why == "preemption" for _, why in sim.gcs.drains),
                "jobs served": sum(job.started_at is not None for job in jobs),
            }
        )


def _start_a_neighbour(sim):
    """Its name starts with ours, which a careless filter would match."""
    config = {**sim.config, "cluster_name": f"{sim.config['cluster_name']}-2"}
    with runtime.use(sim.launchers_runtime()):
        driver.launch_head(driver.new_provider(config), config)


def _weather(sim, storm, referee, tally):
    rng, jobs, arrivals = storm.random, {}, list(storm.arrivals)

    def trouble(step):
        if step.phase == "sent" and sim.clock.in_job and storm.call_seconds:
            sim.clock.sleep(rng.uniform(0, storm.call_seconds))
        # Listings are many, and a crash in one is like a crash between rounds.
        if rng.random() < storm.crash_chance * (5 if step.method in ("launch", "terminate") else 1):
            tally["crashes"] += 1
            sim.crash()

    sim.set_scenario(storm.scenario)
    sim.on_step.append(trouble)
    while (elapsed := sim.clock.now() - sim.ledger.started_at) < storm.seconds:
        while arrivals and arrivals[0].at <= elapsed:
            arrival = arrivals.pop(0)
            if job := arrival.submit(sim.ray):
                jobs[job] = arrival
        if rng.random() < storm.loss_chance and sim.workers():
            machine = rng.choice(sim.workers())
            referee.struck.add(machine.id)
            tally["nodes lost"] += 1
            if (node := sim.ray.node_on(machine.id)) and rng.random() < 0.5:
                sim.ray.kill(node)
            else:
                sim.ledger.set_state(machine, "gone")
        referee.note_needs()
        sim.round()
    sim.on_step.remove(trouble)
    return jobs


def _recover(sim, storm, jobs):
    sim.set_scenario(storm.calm)
    sim.round_seconds = CALM_ROUND_SECONDS
    sim.ray.request_resources([])
    feasible = [job for job, arrival in jobs.items() if storm.feasible(arrival)]

    def done():
        # Work beyond the limits may stay pending. But one that keeps nodes for ever would block the rest.
        for job in sim.ray.open_jobs:
            if job not in feasible and job.nodes and job.pending:
                sim.ray.finish(job)
        return all(job.finished_at for job in feasible)

    if not sim.until(done, RECOVERY_SECONDS):
        left = [jobs[job] for job in feasible if not job.finished_at]
        raise Violation(
            "demand unserved", f"{left}; the report says {[w.sentence for w in sim.report().waiting]}"
        )


def _wind_down(sim, referee):
    for job in sim.ray.open_jobs:
        sim.ray.finish(job)
    floor = sum(spec.get("min_workers", 0) for spec in sim.config["available_node_types"].values())

    def at_rest():
        return len(sim.workers()) == floor and sim.tracked() == {m.id: "RAY_RUNNING" for m in sim.machines()}

    if not sim.until(at_rest, RECOVERY_SECONDS):
        raise Violation(
            "untracked", f"at rest, the clouds hold {[m.id for m in sim.workers()]}; Ray has {sim.tracked()}"
        )
    sim.down()
    if sim.machines():
        raise Violation("untracked", f"`ray down` left {[machine.id for machine in sim.machines()]}")
    referee.check()
