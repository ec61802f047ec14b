"""Nodes that cost more than they need, spot that stays up, spare room, and prices that change."""

from ray_fallback_provider.config import labels
from ray_fallback_provider.simulation.memory import MemoryBackend
from tests.situations.support import (
    GPU,
    LARGE,
    NODE,
    ON_DEMAND,
    SMALL,
    SPOT,
    A,
    B,
    C,
    D,
    cluster,
    held,
    running,
    said,
    stock,
)

CPU = {"CPU": 1}
PRICES = {LARGE: 22, "m5.4xlarge": 0.8}


def run(sim, seconds, step=20):
    sim.round_seconds = step
    sim.run(seconds)
    sim.round_seconds = 5


def one_cpu_on_eight_gpus(in_memory, consolidate, **work):
    sim = in_memory(cluster({"cpu": "m5.4xlarge", "gpu": LARGE}, prices=PRICES, consolidate=consolidate))
    gang = running(sim, sim.ray.gang([NODE]))
    job = running(sim, sim.ray.tasks(CPU, **work))
    sim.ray.finish(gang)
    run(sim, 500)
    return sim, job


def test_a_replica_moves_off_a_node_that_is_far_too_dear_for_it(in_memory):
    sim, replica = one_cpu_on_eight_gpus(in_memory, True, migrates=True)

    assert held(sim, "type") == {"cpu": 1} and replica.running and replica.losses == 0


def test_without_consolidate_the_node_and_the_saving_are_named_once(in_memory):
    sim, _ = one_cpu_on_eight_gpus(in_memory, False, migrates=True)

    (saving,) = sim.report().savings
    assert (saving.node, round(saving.usd_per_hour, 2)) == (sim.workers()[0].id, 21.2)
    assert held(sim, "type") == {"gpu": 1} and said(sim, "provider.consolidate") == 1


def test_work_that_would_not_restart_or_that_selects_its_node_is_not_consolidated(in_memory):
    for work in ({"restartable": False}, {"selector": {labels.NODE_GROUP: "gpu"}}):
        sim, job = one_cpu_on_eight_gpus(in_memory, True, **work)

        assert len(sim.launch_calls) == 1 and job.losses == 0


def test_work_does_not_move_from_spot_to_spot_for_no_saving(in_memory):
    pools = [{**SPOT, "name": zone, "zones": [zone], "prices": {SMALL: 0.4}} for zone in (A, B)]
    sim = in_memory(cluster(pools=pools, return_after_minutes=1), capacity=stock(SMALL, 0, until_seconds=60))
    running(sim, sim.ray.tasks(GPU, migrates=True))

    run(sim, 600)

    assert held(sim) == {B: 1} and len(sim.launch_calls) == 2


def lose(sim, job):
    sim.ledger.interrupt(sim.workers()[0], 0)
    sim.round(2)
    running(sim, job)


def test_new_work_prefers_the_spot_zone_that_has_not_taken_nodes_back(in_memory):
    sim = in_memory(cluster(pools=[SPOT], idle_timeout_minutes=1))
    first = running(sim, sim.ray.tasks(GPU))
    lose(sim, first)
    sim.ray.finish(first)
    run(sim, 1200, 100)
    sim.restart()

    running(sim, sim.ray.tasks(GPU))

    assert held(sim) == {B: 1}


def test_work_goes_back_to_an_unsteady_place_only_once_a_node_has_lasted_there(in_memory):
    sim = in_memory(cluster(zones=[A], pools=[SPOT, ON_DEMAND], return_after_minutes=1))
    replica = running(sim, sim.ray.tasks(GPU, migrates=True))
    lose(sim, replica)
    run(sim, 600)
    assert held(sim, "market") == {"spot": 1}  # one loss is no bad record
    lose(sim, replica)

    run(sim, 1200)
    assert held(sim, "market") == {"spot": 1, "on-demand": 1}
    assert [node.labels[labels.MARKET] for node in replica.nodes] == ["on-demand"]
    run(sim, 700)
    assert held(sim, "market") == {"spot": 1} and replica.losses == 2


def test_a_spare_is_kept_and_bought_again_when_work_takes_it(in_memory):
    sim = in_memory(cluster(spares="1x{GPU: 1}", idle_timeout_minutes=1))
    run(sim, 200)
    assert len(sim.workers()) == len(sim.launch_calls) == 1

    job = sim.ray.tasks(GPU, seconds=60)
    sim.round(2)
    assert job.running and len(sim.workers()) == 2
    run(sim, 300)
    assert len(sim.workers()) == 1


def test_with_a_spare_the_loss_of_one_zone_costs_no_boot(in_memory):
    sim = in_memory(cluster(zones=(A, B, C, D), pools=[SPOT], spares="1x{GPU: 1}"), boot_seconds=100)
    replicas = running(sim, sim.ray.tasks(GPU, 3, migrates=True))
    assert held(sim) == dict.fromkeys((A, B, C, D), 1)

    sim.ledger.interrupt(sim.ledger.machines[next(iter(replicas.nodes)).instance_id], 0)
    sim.round(2)

    assert replicas.running and replicas.losses == 1


def test_an_unsteady_zone_gets_more_than_the_spare_covers_only_after_an_hour(in_memory):
    sim = in_memory(cluster(zones=[A], pools=[SPOT, ON_DEMAND], return_after_minutes=1, spares="1x{GPU: 1}"))
    replica = running(sim, sim.ray.tasks(GPU, migrates=True))
    for machine in sim.workers():
        sim.ledger.interrupt(machine, 0)
    sim.round(2)
    running(sim, replica)

    run(sim, 3000, 60)
    assert held(sim, "market") == {"spot": 1, "on-demand": 1}
    run(sim, 2400, 60)
    assert held(sim, "market") == {"spot": 2}


def test_a_spare_gives_its_share_of_a_limit_to_work_that_waits(in_memory):
    sim = in_memory(cluster({"gpu": SMALL, "large": LARGE}, spares="1x{GPU: 1}", max_gpus=8))
    run(sim, 60)

    running(sim, sim.ray.tasks(NODE))

    assert held(sim, "type") == {"large": 1}


def test_spot_prices_are_read_again_each_hour_and_rank_the_zones(in_memory, monkeypatch):
    def prices(backend, offerings):
        return {o.key: 0.2 if o.zone == C else 0.9 for o in offerings}

    monkeypatch.setattr(MemoryBackend, "prices", prices)
    sim = in_memory(cluster(pools=[SPOT], rank_by=["price"]))
    first = running(sim, sim.ray.tasks(GPU))
    run(sim, 3700, 1000)
    sim.round()

    running(sim, sim.ray.tasks({**GPU, **CPU}))

    assert first.running and held(sim) == {A: 1, C: 1}
    assert sorted(n.usd_per_hour for n in sim.report().nodes if not n.is_head) == [0.2, 0.9]
