"""The launcher's timing of queues. tests/backends/slurm holds the same against a real Slurm."""

from collections import Counter

import pytest

from ray_fallback_provider.control.owners import PRIORITY_KEY
from tests.situations.support import GPU, NODE, SMALL, cluster, held, node_type

pytestmark = pytest.mark.slow

FIRST = {"name": "first", "cloud": "slurm", "partition": "p1", "wait_seconds": 60}
SECOND = {"name": "second", "cloud": "slurm", "partition": "p2", "wait_seconds": 60}
CLOUD = {"name": "cloud", "cloud": "aws"}
HEADS = {"name": "heads", "cloud": "slurm", "partition": "cpu", "node_types": ["head"]}


def busy(*partitions, **when):
    return [{"cloud": "slurm", "zone": name, "count": 0, **when} for name in partitions]


def on_slurm(in_memory, pools, capacity, gpus=1, min_workers=0, **keys):
    flags = {"gres": f"gpu:{gpus}", "cpus-per-task": 4, "mem": "8G"}
    types = {
        "head": {"node_config": {"sbatch": {"cpus-per-task": 1, "mem": "4G"}}, "resources": {"CPU": 0}},
        "gpu": {"node_config": {"sbatch": flags}, "resources": {}, "min_workers": min_workers},
        **({"rented": node_type(SMALL)} if CLOUD in pools else {}),
    }
    pools = [pool if pool is CLOUD else {**pool, "node_types": ["gpu"]} for pool in pools]
    return in_memory(cluster(types, pools=[*pools, HEADS], **keys), capacity=capacity)


def in_line(sim):
    return Counter(machine.where.zone for machine in sim.memory.queues.waiting)


@pytest.mark.parametrize("limit", [{}, {"max_workers": 2}, {"max_gpus": 2}], ids=str)
def test_a_job_waits_its_time_and_then_moves_to_the_next_queue(in_memory, limit):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1"), **limit)
    job = sim.ray.tasks(GPU, 2)

    sim.run(55)
    assert in_line(sim) == {"p1": 2} and sim.report().waiting[0].cause == "queue"

    assert sim.until(lambda: job.running, 60)
    assert held(sim) == {"p2": 2} and not in_line(sim) and len(sim.launch_calls) == 2


@pytest.mark.parametrize(
    "submit", [lambda r: r.tasks(GPU, 2), lambda r: r.gang([GPU] * 2), lambda r: r.train([GPU] * 2)]
)
def test_when_no_queue_has_room_we_keep_our_place_in_the_last(in_memory, submit):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1") + busy("p2", until_seconds=2000))
    job = submit(sim.ray)

    sim.run(1900)
    assert in_line(sim) == {"p2": 2} and len(sim.launch_calls) == 2

    assert sim.until(lambda: job.running, 200)
    assert held(sim) == {"p2": 2} and len(sim.launch_calls) == 2


def test_we_go_back_to_an_earlier_queue_once_it_has_room(in_memory):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1", until_seconds=500) + busy("p2"))
    job = sim.ray.tasks(GPU, 1)

    assert sim.until(lambda: job.running, 600)

    assert held(sim) == {"p1": 1} and not in_line(sim) and len(sim.launch_calls) == 3


def test_work_that_comes_later_gets_in_line_too(in_memory):
    sim = on_slurm(in_memory, [FIRST], busy("p1"))
    sim.ray.tasks(GPU, 1)
    sim.run(300)

    sim.ray.tasks(GPU, 2)
    sim.run(300)

    assert in_line(sim) == {"p1": 3} and len(sim.launch_calls) == 2


def test_an_empty_cloud_does_not_cost_us_our_place_and_a_short_one_only_part_of_it(in_memory):
    sim = on_slurm(in_memory, [FIRST, CLOUD], [*busy("p1"), {"cloud": "aws", "count": 0}])
    sim.ray.tasks(GPU, 3)
    sim.run(600)
    places = {machine.id for machine in sim.memory.queues.waiting}
    assert len(places) == 3 and [call.where.cloud for call in sim.launch_calls].count("slurm") == 1

    sim.set_scenario(capacity=[*busy("p1"), {"cloud": "aws", "count": 2}])
    sim.run(300)

    assert held(sim, "cloud")["aws"] == 2
    (kept,) = sim.memory.queues.waiting
    assert kept.id in places


def test_a_gang_leaves_the_line_only_for_a_whole_gang(in_memory):
    sim = on_slurm(in_memory, [FIRST, CLOUD], [*busy("p1"), {"cloud": "aws", "count": 2}])
    gang = sim.ray.gang([GPU] * 3)
    sim.run(600)
    assert in_line(sim) == {"p1": 3} and not held(sim)

    sim.set_scenario(capacity=busy("p1"))

    assert sim.until(lambda: gang.running, 300)
    assert held(sim, "cloud") == {"aws": 3} and not in_line(sim)


@pytest.mark.parametrize("seconds", [20, 300])
def test_a_job_that_nothing_waits_for_any_more_is_cancelled(in_memory, seconds):
    sim = on_slurm(in_memory, [FIRST], busy("p1"), gpus=8)
    jobs = [sim.ray.tasks(GPU, 1), sim.ray.gang([NODE] * 2)]
    sim.run(seconds)
    assert in_line(sim) == {"p1": 3}

    for job in jobs:
        sim.ray.finish(job)
    sim.run(60)

    assert not in_line(sim) and not sim.workers()


def test_min_workers_fall_back_from_a_full_queue(in_memory):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1"), min_workers=2)

    sim.run(200)

    assert held(sim) == {"p2": 2} and not in_line(sim) and len(sim.launch_calls) == 2


def test_a_restarted_autoscaler_still_leaves_a_full_queue(in_memory):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1"))
    job = sim.ray.tasks(GPU, 2)
    sim.run(30)

    sim.restart()

    assert sim.until(lambda: job.running, 150)
    assert held(sim) == {"p2": 2} and not in_line(sim) and len(sim.launch_calls) == 2


def test_a_replacement_moves_on_from_a_full_queue_before_the_notice_ends(in_memory):
    sim = on_slurm(in_memory, [{**FIRST, "wait_seconds": 200}, SECOND], busy("p1"))
    job = sim.ray.tasks(GPU, 1)
    assert sim.until(lambda: job.running, 300)
    (old,) = sim.workers()

    old.ends_at = sim.clock.now() + 600  # its time limit, of which the last quarter is notice
    sim.run(580)

    assert held(sim) == {"p2": 2} and not in_line(sim) and len(sim.launch_calls) == 4


def test_work_inherits_the_place_in_line_of_its_nodes_replacement(in_memory):
    sim = on_slurm(in_memory, [FIRST], [])
    job = sim.ray.tasks(GPU, 1)
    assert sim.until(lambda: job.running, 60)
    sim.set_scenario(capacity=busy("p1"))

    sim.workers()[0].ends_at = sim.clock.now() + 600
    sim.run(1200)

    assert in_line(sim) == {"p1": 1} and len(sim.launch_calls) == 2


def test_work_may_try_a_queue_in_which_only_other_work_is_overdue(in_memory):
    config = on_slurm(lambda config, **_: config, [FIRST, SECOND], [])
    large = {"gres": "gpu:8", "cpus-per-task": 4, "mem": "8G"}
    config["available_node_types"]["large"] = {"node_config": {"sbatch": large}, "resources": {}}
    config["provider"]["pools"][1]["node_types"] = ["gpu", "large"]
    sim = in_memory(config, capacity=[*busy("p1"), *busy("p2", instance_type="large")])
    sim.ray.tasks(NODE)
    small = sim.ray.tasks({**GPU, "CPU": 1}, selector={"ray.io/node-group": "gpu"})

    assert sim.until(lambda: small.running, 120)


def test_a_queued_gang_moves_on_though_an_urgent_one_waits_for_the_same_limit(in_memory):
    """The urgent one would take the room that the jobs give up, but it cannot be bought while they stay."""
    sim = on_slurm(in_memory, [FIRST, SECOND], [], max_gpus=4, make_room_after_seconds=None)
    sim.set_scenario(capacity=busy("p1"))
    queued = sim.ray.gang([GPU] * 3, seconds=30)
    sim.run(20)
    urgent = sim.ray.gang([GPU] * 4, selector={"ray-fallback/pool": "second"}, seconds=30)
    urgent.metadata = {PRIORITY_KEY: "1"}

    assert sim.until(lambda: queued.finished_at and urgent.finished_at, 900)


def test_jobs_that_start_together_during_a_restart_do_not_stay_over_a_limit(in_memory):
    sim = on_slurm(in_memory, [FIRST, SECOND], busy("p1"), max_gpus=2)
    sim.boot_seconds = 120
    sim.ray.tasks(GPU, 5)
    sim.crash_at("launch", "after", nth=2)
    assert sim.until(lambda: held(sim) == {"p2": 2}, 120)
    sim.set_scenario(capacity=[])
    sim.wait(5)
    assert len(sim.workers()) == 4

    sim.run(30)

    assert len(sim.workers()) == 2
