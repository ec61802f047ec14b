"""The corrections for Ray's lag, and the nodes that are kept, go no further than they must."""

import pytest

from tests.situations.support import GPU, SMALL, cluster, node_type


def test_new_work_just_after_a_node_has_joined_is_bought_for_at_once(in_memory):
    sim = in_memory(cluster())
    job = sim.ray.tasks(GPU, 3)
    assert sim.until(lambda: job.running, 60)
    sim.round()

    sim.ray.tasks(GPU, 1)
    sim.round()

    assert len(sim.workers()) == 4


@pytest.mark.parametrize("ends", [0, 1])
@pytest.mark.parametrize("floor", ["min_workers", "request_resources"])
def test_a_floor_that_a_busy_node_meets_keeps_no_idle_one(in_memory, floor, ends):
    sim = in_memory(cluster({"gpu": node_type(SMALL, min_workers=int(floor == "min_workers"))}))
    if floor == "request_resources":
        sim.ray.request_resources([GPU])
    jobs = [sim.ray.tasks(GPU, 1), sim.ray.tasks(GPU, 1)]
    assert sim.until(lambda: all(job.running for job in jobs), 60)

    sim.ray.finish(jobs[ends])
    sim.run(400)

    assert len(sim.workers()) == 1 and jobs[1 - ends].losses == 0
