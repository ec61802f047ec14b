"""With `return_after_minutes`, work goes back to an earlier pool that has room again."""

import pytest

from ray_fallback_provider.config import labels
from tests.situations.support import GPU, LARGE, ON_DEMAND, SMALL, SPOT, cluster, held, node_type

pytestmark = pytest.mark.slow

NO_SPOT = [{"market": "spot", "count": 0}]


def fallen_back(in_memory, submit, types=None, **provider):
    config = cluster(types, pools=[SPOT, ON_DEMAND], **{"return_after_minutes": 10, **provider})
    sim = in_memory(config, capacity=NO_SPOT)
    job = submit(sim.ray)
    assert sim.until(lambda: job.running, 120)
    assert set(held(sim, "market")) == {"on-demand"}
    return sim, job


def test_replicas_go_back_one_at_a_time_and_never_before_the_new_node_has_joined(on_both):
    sim, replicas = fallen_back(on_both, lambda ray: ray.tasks(GPU, 2, migrates=True), return_after_minutes=4)
    sim.set_scenario(capacity=[])
    sizes = []

    def watch():
        sizes.append(len(sim.workers()))
        assert (
            len([node for node in sim.ray.nodes if node.instance_id != sim.head_id and not node.draining])
            >= 2
        )

    sim.on_round.append(watch)
    sim.run(200)
    assert held(sim, "market") == {"on-demand": 2}

    sim.run(200)
    assert held(sim, "market") == {"spot": 2}
    assert replicas.running and replicas.losses == 0 and max(sizes) == 3


def test_a_restartable_actor_is_moved_too(in_memory):
    sim, actor = fallen_back(in_memory, lambda ray: ray.tasks(GPU, 1))
    sim.set_scenario(capacity=[])

    sim.run(1500)

    assert actor.running and actor.losses == 1 and held(sim, "market") == {"spot": 1}


@pytest.mark.parametrize(
    "submit",
    [
        pytest.param(lambda ray: ray.gang([GPU] * 2), id="gang"),
        pytest.param(lambda ray: ray.tasks(GPU, 1, restartable=False), id="not restartable"),
        pytest.param(
            lambda ray: ray.tasks(GPU, 1, selector={labels.MARKET: "on-demand"}), id="selects its market"
        ),
    ],
)
def test_work_that_may_not_move_is_left_alone(in_memory, submit):
    sim, job = fallen_back(in_memory, submit)
    calls = len(sim.launch_calls)
    sim.set_scenario(capacity=[])

    sim.run(1500)

    assert job.losses == 0 and len(sim.launch_calls) == calls and not sim.gcs.drains


@pytest.mark.parametrize(
    "provider", [{"return_after_minutes": None}, {"max_gpus": 1}, {"max_workers": 1}], ids=str
)
def test_nothing_moves_without_the_key_or_past_a_limit(in_memory, provider):
    sim, _ = fallen_back(in_memory, lambda ray: ray.tasks(GPU, 1, migrates=True), **provider)
    sim.set_scenario(capacity=[])

    sim.run(1500)

    assert held(sim, "market") == {"on-demand": 1} and not sim.gcs.drains and not sim.report().waiting


def test_while_the_earlier_pool_stays_out_it_is_asked_only_as_its_shortages_expire(in_memory):
    sim, _ = fallen_back(in_memory, lambda ray: ray.tasks(GPU, 1, migrates=True))
    calls = len(sim.launch_calls)

    sim.run(600 + 900)

    assert 3 <= len(sim.launch_calls) - calls <= 3 * (900 // 180 + 1)
    assert held(sim, "market") == {"on-demand": 1} and not sim.gcs.drains


def test_one_gpu_does_not_go_back_to_eight(in_memory):
    sim, _ = fallen_back(
        in_memory, lambda ray: ray.tasks(GPU, 1, migrates=True), {"one": SMALL, "eight": LARGE}
    )
    sim.set_scenario(capacity=[{"market": "spot", "instance_type": SMALL, "count": 0}])

    sim.run(1500)

    assert held(sim, "type", "market") == {("one", "on-demand"): 1}


@pytest.mark.parametrize(("card", "rented"), [("a10g", SMALL), ("a100", LARGE)])
def test_work_goes_back_to_a_slurm_card_of_unknown_size(in_memory, card, rented):
    types = {
        "head": {"node_config": {"sbatch": {"cpus-per-task": 1, "mem": "4G"}}, "resources": {"CPU": 0}},
        "own": {"node_config": {"sbatch": {"gres": f"gpu:{card}:1", "mem": "8G"}}, "resources": {}},
        "rented": rented,
    }
    pools = [
        {"name": "ours", "cloud": "slurm", "partition": "p", "wait_seconds": 10},
        {"cloud": "aws", **ON_DEMAND},
    ]
    sim = in_memory(cluster(types, pools=pools, return_after_minutes=2))
    sim.set_scenario(capacity=[{"zone": "p", "count": 0, "until_seconds": 100}])
    replica = sim.ray.tasks(GPU, 1, migrates=True)
    assert sim.until(lambda: replica.running, 100) and held(sim, "type") == {"rented": 1}

    sim.run(300)

    assert replica.running and held(sim, "type") == {"own": 1}


def test_work_does_not_go_back_to_a_card_of_another_size(in_memory):
    types = {"a100-40": LARGE, "a100-80": "p4de.24xlarge"}
    pools = [{**SPOT, "node_types": ["a100-40"]}, {**ON_DEMAND, "node_types": ["a100-80", "head"]}]
    sim = in_memory(cluster(types, pools=pools, return_after_minutes=1), capacity=NO_SPOT)
    replica = sim.ray.tasks(GPU, 1, migrates=True)
    assert sim.until(lambda: replica.running, 120)
    sim.set_scenario(capacity=[])

    sim.run(500)

    assert held(sim, "type") == {"a100-80": 1}


def test_no_move_begins_while_the_calls_for_waiting_work_are_out(in_memory):
    types = {"one": SMALL, "eight": LARGE}
    sim, _ = fallen_back(
        in_memory, lambda ray: ray.tasks(GPU, 1, migrates=True), types, return_after_minutes=2
    )
    sim.set_scenario(capacity=[{"instance_type": LARGE, "count": 0}], call_seconds=20)
    sim.ray.gang([{"GPU": 8}])

    sim.run(600)

    assert held(sim, "market") == {"on-demand": 1}


def test_idle_min_workers_go_back(in_memory):
    config = cluster(
        {"gpu": node_type(SMALL, min_workers=1)}, pools=[SPOT, ON_DEMAND], return_after_minutes=10
    )
    sim = in_memory(config, capacity=NO_SPOT)
    sim.run(60)
    assert held(sim, "market") == {"on-demand": 1}
    sim.set_scenario(capacity=[])

    sim.run(1200)

    assert held(sim, "market") == {"spot": 1} and len(sim.ledger.machines) == 3
