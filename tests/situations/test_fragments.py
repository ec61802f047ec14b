"""Two 8-GPU workers and no more: three small replicas lie on both, and a large one waits."""

import pytest

from tests.situations.support import GPU, LARGE, NODE, cluster, node_type

pytestmark = pytest.mark.slow


def fragmented(start, small=None, count=3, large=lambda ray: ray.tasks(NODE, 1), **provider):
    config = cluster({"gpu": node_type(LARGE, min_workers=2)}, max_workers=2, pack=False, **provider)
    sim = start(config)
    assert sim.until(lambda: len(sim.ray.nodes) == 3, 120)
    replicas = sim.ray.tasks(GPU, count, **(small or {"migrates": True}))
    sim.round(3)
    assert len({node.id for node in replicas.nodes}) == 2
    return sim, replicas, large(sim.ray)


def test_the_wait_is_explained_once_and_names_the_emptier_node(in_memory):
    sim, _, large = fragmented(in_memory)
    emptier = max((n for n in sim.ray.nodes if n.instance_id != sim.head_id), key=lambda n: n.free["GPU"])

    sim.run(300)

    (row,) = sim.report().waiting
    assert row.cause == "fragmentation" and emptier.instance_id in row.sentence
    assert "provider.defragment" in row.sentence
    assert sum("fragmentation" in record.getMessage() for record in sim.events) == 1
    assert not large.running and not sim.gcs.drains


@pytest.mark.parametrize(
    "large", [lambda ray: ray.tasks(NODE, 1), lambda ray: ray.gang([NODE])], ids=["actor", "gang"]
)
@pytest.mark.parametrize("small", [{"migrates": True}, {"restartable": True}], ids=["serve", "actors"])
def test_defragmenting_makes_room_on_the_same_two_instances(in_memory, small, large):
    sim, replicas, job = fragmented(in_memory, small, large=large, defragment=True)
    instances = {machine.id for machine in sim.workers()}

    assert sim.until(lambda: job.running and replicas.running, 180)
    sim.run(600)

    assert {machine.id for machine in sim.workers()} == instances and len(sim.launch_calls) == 1
    assert len({raylet.id for raylet, _ in sim.gcs.drains}) == 1


def test_work_that_would_not_restart_is_not_drained_and_the_user_is_told(in_memory):
    sim, replicas, _ = fragmented(in_memory, {"restartable": False}, defragment=True)

    sim.run(300)

    assert not sim.gcs.drains and replicas.losses == 0
    assert "would not be restarted" in sim.report().waiting[0].sentence


def test_a_cluster_that_is_simply_full_is_not_called_fragmented(in_memory):
    sim, _, _ = fragmented(in_memory, count=9, defragment=True)

    sim.run(300)

    assert not sim.gcs.drains and [row.cause for row in sim.report().waiting] == ["max_workers"]


def test_it_does_not_loop_when_small_work_takes_the_emptied_node(in_memory):
    sim, _, large = fragmented(in_memory, defragment=True)
    join = sim.ray.join

    def join_and_be_taken(*args):
        joined = join(*args)
        sim.ray.finish(large_jobs.pop())
        sim.ray.tasks(GPU, 1, migrates=True)
        sim.ray.step()
        large_jobs.append(sim.ray.tasks(NODE, 1))
        return joined

    large_jobs = [large]
    sim.ray.join = join_and_be_taken
    sim.run(4000)

    assert not large_jobs[0].running and len({raylet.id for raylet, _ in sim.gcs.drains}) == 1


def test_room_that_pending_work_is_about_to_take_is_no_reason_to_drain(in_memory):
    sim = in_memory(cluster({"gpu": LARGE}, max_workers=2, defragment=True), boot_seconds=30)
    sim.ray.placing_lag = 10
    first = sim.ray.tasks(NODE, 1, migrates=True)
    assert sim.until(lambda: first.running, 120)
    sim.ray.tasks(NODE, 2, migrates=True)

    sim.run(120)

    assert not sim.gcs.drains and [row.cause for row in sim.report().waiting] == ["max_workers"]
    assert not any("fragmentation" in message for message in sim.messages())
