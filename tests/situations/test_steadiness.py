"""The corrections for Ray's lag, and the nodes that are kept, go no further than they must."""

import pytest

from ray_fallback_provider.config import labels
from tests.situations.support import GPU, LARGE, MEDIUM, NODE, SMALL, cluster, node_type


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


WORKER = {"CPU": 1, "GPU": 1}


@pytest.mark.parametrize(
    ("datas", "nodes"),
    [
        pytest.param([{"CPU": 4, "GPU": 1, "memory": 8 << 30}] * 3, 3, id="every node and one more"),
        pytest.param([GPU] * 2, 4, id="GPUs of its own"),
        pytest.param([], 2, id="nothing"),
    ],
)
def test_what_data_requests_beside_a_running_gang_is_bought_once(in_memory, datas, nodes):
    sim = in_memory(cluster())
    gang = sim.ray.gang([WORKER] * 2)
    assert sim.until(lambda: gang.running, 60)

    sim.ray.request_resources([WORKER] * 2 + datas)
    sim.run(120)

    assert len(sim.workers()) == nodes


def test_the_summed_booking_of_a_strictly_packed_gang_is_never_bought_alone(in_memory):
    sim = in_memory(cluster({"gpu": MEDIUM}))
    sim.ray.gang([WORKER] * 4, "STRICT_PACK", selector={labels.MARKET: "spot"})
    sim.ray.request_resources([{"CPU": 4, "GPU": 4}])

    sim.run(60)

    assert not sim.launch_calls


def test_min_workers_that_cannot_be_had_neither_keep_nor_push_out_other_nodes(in_memory):
    types = {"small": node_type(SMALL, min_workers=2), "large": LARGE}
    sim = in_memory(cluster(types, max_workers=2), capacity=[{"instance_type": SMALL}])
    busy = sim.ray.tasks(NODE, 1)
    sim.ray.tasks(NODE, 1, seconds=20)

    sim.run(600)

    assert len(sim.workers()) == 1 and busy.running and busy.losses == 0
