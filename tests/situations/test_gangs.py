"""A gang gets all its nodes or none."""

import pytest

from ray_fallback_provider.config import labels
from tests.situations.support import (
    GPU,
    LARGE,
    MEDIUM,
    NODE,
    ON_DEMAND,
    REGION,
    SMALL,
    A,
    B,
    C,
    asked,
    cluster,
    held,
    needs_topology,
    node_type,
    settles,
    stock,
)

BIG = {"big": LARGE}


def launched(sim):
    return len(sim.ledger.machines) - 1


@needs_topology
def test_a_gang_goes_to_the_only_zone_that_holds_it(on_ec2):
    sim = on_ec2(cluster(BIG), capacity=stock(LARGE, 3, 2, 4))
    gang = sim.ray.gang([NODE] * 4, same_zone=True)
    sim.round()
    assert (held(sim), asked(sim), launched(sim)) == ({C: 4}, [A, B, C], 4)
    settles(sim, gang)


def test_upscaling_speed_never_splits_a_gang(on_ec2):
    sim = on_ec2(cluster(BIG, upscaling_speed=1.0))
    gang = sim.ray.gang([NODE] * 32)
    sim.round()
    assert held(sim) == {A: 32}
    assert [(call.min_count, call.max_count) for call in sim.launch_calls] == [(32, 32)]
    settles(sim, gang)


def test_a_gang_that_falls_short_holds_nothing(on_ec2):
    sim = on_ec2(cluster(BIG), capacity=stock(LARGE, 1, 1, 1))
    sim.ray.gang([NODE] * 4)
    sim.round(2)
    calls = len(sim.launch_calls)
    assert calls <= 12
    assert [machine.state for machine in sim.ledger.machines.values()] == ["running"] + ["gone"] * launched(
        sim
    )
    sim.round(18)
    assert (sim.workers(), len(sim.launch_calls)) == ([], calls)
    assert not sim.state.infeasible_gang_resource_requests


@pytest.mark.slow
def test_a_gang_that_cannot_be_served_causes_no_churn_and_is_served_when_stock_returns(in_memory):
    sim = in_memory(cluster(BIG), capacity=stock(LARGE, 1, 1, 1, until_seconds=1800))
    gang = sim.ray.gang([NODE] * 4)
    sim.run(175)
    assert len(sim.launch_calls) <= 12
    sim.run(1620)
    assert launched(sim) <= 3 * 10  # at most once for each expiry of a shortage
    assert sim.until(lambda: gang.running, 180 + 30)
    assert len(sim.workers()) == 4


def test_a_gang_is_put_together_from_several_zones(on_both):
    sim = on_both(cluster(BIG), capacity=stock(LARGE, 2, 1, 1))
    gang = sim.ray.gang([NODE] * 4)
    sim.round()
    assert (held(sim), launched(sim)) == ({A: 2, B: 1, C: 1}, 4)
    settles(sim, gang)


def test_gang_scope_keeps_every_gang_in_one_zone(in_memory):
    sim = in_memory(cluster(BIG, gang_scope="zone"), capacity=stock(LARGE, 2, 2, 2))
    gang = sim.ray.gang([NODE] * 4)
    sim.run(60)
    assert (sim.workers(), gang.running) == ([], False)


@needs_topology
def test_a_gang_falls_back_to_other_node_sizes(in_memory):
    sim = in_memory(
        cluster({"big": node_type(LARGE, priority=1), "half": MEDIUM}), capacity=stock(LARGE, 0, 0, 0)
    )
    gang = sim.ray.gang([{"GPU": 4}] * 4, same_zone=True)
    sim.round()
    assert held(sim, "type", "zone") == {("half", A): 4}
    settles(sim, gang)


def test_a_gang_never_spans_regions(in_memory):
    pools = [ON_DEMAND, {"name": "ohio", "region": "us-east-2", "node_config": {"ImageId": "ami-0abc"}}]
    capacity = [{"instance_type": LARGE, "region": region, "count": 2} for region in (REGION, "us-east-2")]
    sim = in_memory(cluster(BIG, pools=pools), capacity=capacity)
    gang = sim.ray.gang([NODE] * 4)
    sim.run(60)
    assert (sim.workers(), gang.running) == ([], False)


@pytest.mark.parametrize("same_zone", [False, pytest.param(True, marks=needs_topology)])
def test_a_gang_takes_what_is_free_of_a_reservation_and_is_topped_up_in_that_zone(on_both, same_zone):
    reserved = {"name": "paid-for", "market": "reserved", "reservation_ids": ["cr-0abc"]}
    reservation = {"id": "cr-0abc", "zone": B, "instance_type": LARGE, "count": 6}
    sim = on_both(cluster(BIG, pools=[reserved, ON_DEMAND]), reservations=[reservation])
    gang = sim.ray.gang([NODE] * 8, same_zone=same_zone)
    sim.round()
    assert held(sim, "market", "zone") == {("reserved", B): 6, ("on-demand", B): 2}
    assert launched(sim) == 8
    settles(sim, gang)


def test_gang_hold_seconds_keeps_the_parts_for_that_long(in_memory):
    sim = in_memory(
        cluster(BIG, gang_hold_seconds=100, idle_timeout_minutes=1), capacity=stock(LARGE, 2, 1, 0)
    )
    sim.ray.gang([NODE] * 4)
    sim.run(95)
    assert len(sim.workers()) == launched(sim) == 3
    sim.run(25)
    assert {machine.state for machine in sim.ledger.machines.values() if machine.id != sim.head_id} == {
        "gone"
    }


def test_held_parts_are_completed_when_stock_returns(in_memory):
    capacity = [*stock(LARGE, 2, 1), {"instance_type": LARGE, "until_seconds": 100}]
    sim = in_memory(cluster(BIG, gang_hold_seconds=600, idle_timeout_minutes=1), capacity=capacity)
    gang = sim.ray.gang([NODE] * 4)
    assert sim.until(lambda: gang.running, 240)
    assert launched(sim) == 4


@pytest.mark.parametrize(("kind", "seconds"), [("die_pending", 30), ("never_join", 330)])
class TestAMemberIsLostBeforeItJoins:
    config = cluster(BIG, join_timeout_seconds=300, idle_timeout_minutes=60)

    def test_the_rest_are_rolled_back_if_it_cannot_be_replaced(self, in_memory, kind, seconds):
        sim = in_memory(self.config, capacity=stock(LARGE, 3, 1, 0), faults=[{"kind": kind, "zone": B}])
        sim.ray.gang([NODE] * 4)
        sim.round()
        assert held(sim)[A] == 3
        sim.run(seconds)
        assert sim.workers() == []
        assert "stopped" not in {machine.state for machine in sim.ledger.machines.values()}

    def test_it_is_replaced_if_it_can_be(self, in_memory, kind, seconds):
        sim = in_memory(self.config, faults=[{"kind": kind, "times": 1}])
        gang = sim.ray.gang([NODE] * 4)
        assert sim.until(lambda: gang.running, seconds + 30)
        assert (len(sim.workers()), launched(sim)) == (4, 5)


@needs_topology
@pytest.mark.parametrize(("second_zone", "holds"), [(2, {B: 2}), (0, {})])
def test_half_a_gang_is_never_kept(on_both, second_zone, holds):
    sim = on_both(cluster(BIG, zones=(A, B)), capacity=stock(LARGE, 1, second_zone))
    sim.ray.gang([NODE] * 2, same_zone=True)
    sim.round(3)
    assert held(sim) == holds
    assert [(w.is_gang, w.cause) for w in sim.report().waiting] == [
        (True, "booting" if holds else "shortage")
    ]


def test_repair_buys_only_the_lost_node(on_both):
    sim = on_both(cluster({name: node_type(SMALL, resources={name: 1}, max_workers=2) for name in "abc"}))
    gang = sim.ray.gang([{name: 1} for name in "abc"], "STRICT_SPREAD")
    sim.round()
    settles(sim, gang)
    sim.ledger.set_state(sim.ledger.machines[gang.pieces[0].node.instance_id], "gone")
    sim.round()
    assert (held(sim, "type"), launched(sim)) == ({"a": 1, "b": 1, "c": 1}, 4)
    settles(sim, gang)


def test_a_strictly_spread_gang_is_not_repaired_onto_its_own_nodes(in_memory):
    sim = in_memory(cluster(BIG))
    gang = sim.ray.gang([GPU] * 3, "STRICT_SPREAD")
    sim.round()
    settles(sim, gang)
    sim.ledger.set_state(sim.workers()[0], "gone")
    sim.round()
    assert launched(sim) == 4
    settles(sim, gang)


@needs_topology
def test_a_gang_that_lost_a_node_gets_it_in_its_own_zone(in_memory):
    sim = in_memory(cluster(BIG), capacity=stock(LARGE, 0, until_seconds=60))
    gang = sim.ray.gang([NODE] * 3, same_zone=True)
    sim.run(200)
    sim.ledger.set_state(sim.workers()[0], "gone")
    sim.round()
    assert (held(sim), launched(sim)) == ({B: 3}, 4)
    settles(sim, gang)


@pytest.mark.parametrize("gpu_at", [0, 15, 30])
def test_the_order_of_bundles_buys_no_spare_node(in_memory, gpu_at):
    types = {"head": node_type("m5.4xlarge"), "gpu": "g5.4xlarge", "cpu": "m5.4xlarge"}
    sim = in_memory(cluster(types))
    gang = sim.ray.gang([{"CPU": 1, "GPU": int(index == gpu_at)} for index in range(31)])
    sim.round()
    assert held(sim, "type") == {"gpu": 1}
    settles(sim, gang)


def test_an_idle_node_stays_for_the_gang_that_counts_on_it(in_memory):
    sim = in_memory(cluster(idle_timeout_minutes=1), boot_seconds=180)
    warm_up = sim.ray.tasks(GPU, seconds=5)
    assert sim.until(lambda: warm_up.finished_at, 220)
    gang = sim.ray.gang([GPU] * 2)
    assert sim.until(lambda: gang.running, 200)
    assert (launched(sim), len(sim.launch_calls), sim.gcs.drains) == (2, 2, [])


def test_an_impossible_gang_holds_up_no_other_work(in_memory):
    sim = in_memory(cluster({**BIG, "small": SMALL}), capacity=stock(LARGE, 2, 0, 0))
    impossible = sim.ray.gang([NODE] * 3 + [{"GPU": 4}])
    others = sim.ray.gang([{"GPU": 4}]), sim.ray.tasks(GPU, 2, selector={labels.NODE_GROUP: "small"})
    assert sim.until(lambda: all(job.running for job in others), 45)
    assert (held(sim, "type"), impossible.running) == ({"big": 1, "small": 2}, False)


def test_under_max_workers_whole_gangs_are_served_oldest_first(in_memory):
    sim = in_memory(cluster(BIG, max_workers=5), capacity=stock(LARGE, 0, 0, 0, until_seconds=60))
    older = sim.ray.gang([NODE] * 4, seconds=100)
    sim.round()
    younger = sim.ray.gang([NODE] * 3)
    assert sim.until(lambda: older.running, 240)
    assert (len(sim.workers()), younger.running) == (4, False)
    assert sim.until(lambda: younger.running, 120)
    assert launched(sim) == 4


def test_a_gang_whose_node_was_taken_by_tasks_gets_what_is_missing(in_memory):
    sim = in_memory(cluster(BIG), boot_seconds=60)
    gang = sim.ray.gang([NODE] * 2)
    sim.run(50)
    tasks = sim.ray.tasks(GPU, 3)
    assert sim.until(lambda: gang.running and tasks.running, 120)
    assert launched(sim) == 3


def test_a_gang_that_fits_on_paper_but_that_ray_does_not_place_gets_help(in_memory):
    sim = in_memory(cluster(BIG))
    # Two nodes hold 4 + 2 + 2 and 3 + 3 + 2, but Ray fills the first with 4 + 3.
    gang = sim.ray.gang([{"GPU": n} for n in (4, 3, 3, 2, 2, 2)])
    sim.run(30)
    assert (len(sim.ray.nodes), gang.running) == (3, False)
    assert sim.until(lambda: gang.running, 300)
    assert launched(sim) == 3


@pytest.mark.parametrize(("books_ahead", "gap"), [(0, 0), (5, 0), (5, 5)])
class TestTrain:
    def start(self, in_memory, books_ahead, gap, **settings):
        sim = in_memory(cluster(BIG, idle_timeout_minutes=1), boot_seconds=200, **settings)
        sim.ray.train_gap = gap
        return sim, sim.ray.train([NODE] * 4, books_ahead=books_ahead)

    def test_its_request_and_its_remade_gang_are_bought_once(self, in_memory, books_ahead, gap):
        sim, run = self.start(in_memory, books_ahead, gap)
        assert sim.until(lambda: run.running, 240)
        assert [(call.min_count, call.max_count) for call in sim.launch_calls] == [(4, 4)]
        settles(sim, run)

    def test_its_request_buys_no_part_of_a_gang_that_cannot_be_served(self, in_memory, books_ahead, gap):
        sim, _ = self.start(in_memory, books_ahead, gap, capacity=stock(LARGE, 2, 1, 0))
        rounds_with_nodes = []
        sim.on_round.append(lambda: rounds_with_nodes.append(bool(sim.workers())))
        sim.run(400)
        assert sum(rounds_with_nodes) <= 3  # one for each try to put it together


def test_a_data_request_beside_train_buys_only_what_exceeds_the_gang(in_memory):
    sim = in_memory(cluster(BIG))
    run = sim.ray.train([NODE] * 2)
    sim.ray.request_resources([NODE])
    sim.run(120)
    assert (run.running, launched(sim)) == (True, 3)


def test_help_keeps_the_nodes_that_ray_may_yet_use(in_memory):
    sim = in_memory(cluster({"small": SMALL, "medium": MEDIUM}, idle_timeout_minutes=1))
    # Ray gives the roomiest nodes to the GPU bundles, so it takes three medium ones to leave one over.
    gang = sim.ray.gang([GPU, GPU, {"CPU": 40}], strategy="STRICT_SPREAD")
    assert sim.until(lambda: gang.running, 900)
    sim.run(120)
    assert held(sim, "type") == {"medium": 3}


@pytest.mark.slow
def test_when_help_fails_its_nodes_are_not_kept(in_memory):
    sim = in_memory(cluster({"small": SMALL, "medium": MEDIUM}, idle_timeout_minutes=1))
    gang = sim.ray.gang([GPU] * 4 + [{"CPU": 40}], strategy="STRICT_SPREAD")
    sim.run(900)
    assert (gang.running, held(sim, "type")) == (False, {"small": 4, "medium": 1})


def test_reserved_parts_are_kept_while_their_gang_tries_other_places(in_memory):
    reserved = {"name": "paid-for", "market": "reserved", "reservation_ids": ["cr-0abc"]}
    spot = {"name": "spot", "market": "spot", "wait_seconds": 300}
    sim = in_memory(
        cluster(BIG, pools=[reserved, spot, ON_DEMAND], gang_scope="zone"),
        reservations=[{"id": "cr-0abc", "zone": B, "instance_type": LARGE, "count": 2}],
        capacity=[{"market": "spot", "count": 1}],
    )
    gang = sim.ray.gang([NODE] * 4)
    assert sim.until(lambda: gang.running, 400)
    assert held(sim, "market", "zone") == {("reserved", B): 2, ("on-demand", B): 2}
    assert launched(sim) == 4
