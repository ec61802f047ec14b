"""Work gets nodes from the first allowed place that has them, at once and with no surplus."""

import pytest

from ray_fallback_provider.config import labels, tags
from tests.situations.support import (
    GPU,
    LARGE,
    ON_DEMAND,
    REGION,
    SMALL,
    SPOT,
    A,
    B,
    C,
    asked,
    cluster,
    held,
    node_type,
    settles,
    stock,
)


def test_first_zone_empty(on_ec2):
    sim = on_ec2(cluster(), capacity=stock(SMALL, 0))
    job = sim.ray.tasks(GPU, 4)
    sim.round()
    assert (held(sim), asked(sim)) == ({B: 4}, [A, B])
    settles(sim, job)


def test_first_zone_has_two_of_five(on_ec2):
    sim = on_ec2(cluster(), capacity=stock(SMALL, 2))
    job = sim.ray.tasks(GPU, 5)
    sim.round()
    assert (held(sim), asked(sim)) == ({A: 2, B: 3}, [A, B])
    settles(sim, job)


def test_spot_empty_everywhere(on_ec2):
    sim = on_ec2(cluster(pools=[SPOT, ON_DEMAND]), capacity=[{"market": "spot", "count": 0}])
    job = sim.ray.tasks(GPU, 4)
    sim.round()
    assert held(sim, "zone", "market") == {(A, "on-demand"): 4}
    assert asked(sim, "zone", "market") == [(A, "spot"), (B, "spot"), (C, "spot"), (A, "on-demand")]
    settles(sim, job)


def test_tasks_select_the_third_zone(on_ec2):
    sim = on_ec2(cluster())
    job = sim.ray.tasks(GPU, 4, selector={labels.ZONE: C})
    sim.round()
    assert (held(sim), asked(sim)) == ({C: 4}, [C])
    settles(sim, job)


def test_the_reply_to_a_successful_launch_is_lost(on_ec2):
    sim = on_ec2(cluster(), faults=[{"kind": "lost_reply", "times": 1}])
    job = sim.ray.tasks(GPU, 4)
    sim.round()
    assert (held(sim), asked(sim)) == ({A: 4}, [A, A])
    settles(sim, job)


def test_preferred_type_empty_everywhere(on_ec2):
    sim = on_ec2(
        cluster({"x": node_type(SMALL, priority=1), "y": "g4dn.xlarge"}), capacity=stock(SMALL, 0, 0, 0)
    )
    job = sim.ray.tasks(GPU, 4)
    sim.round(2)
    assert held(sim, "type") == {"y": 4}
    assert asked(sim, "instance_type") == [SMALL, SMALL, SMALL, "g4dn.xlarge"]
    settles(sim, job)


def test_with_real_threads_no_event_logger_and_a_gcs_client_with_one_method(on_ec2):
    sim = on_ec2(
        cluster(pools=[SPOT, ON_DEMAND]), threads=True, capacity=[{"market": "spot"}, *stock(SMALL, 3)]
    )
    gang = sim.ray.gang([GPU] * 4, same_zone=True)
    sim.round()
    assert held(sim, "zone", "market") == {(B, "on-demand"): 4}
    settles(sim, gang)


@pytest.mark.parametrize(
    ("selector", "fallbacks", "empty", "where"),
    [
        ({labels.ZONE: f"!{A}"}, [], [], (B, "spot")),
        ({labels.ZONE: f"in({C},{B})"}, [], [{"zone": B}], (C, "spot")),
        ({labels.ZONE: f"!in({A},{B})"}, [], [{"market": "spot"}], (C, "on-demand")),
        ({labels.MARKET: "on-demand"}, [], [{"zone": A}], (B, "on-demand")),
        ({labels.POOL: "!spot", labels.ZONE: C}, [], [], (C, "on-demand")),
        # The workload's own order comes before that of the pools.
        ({labels.ZONE: C}, [{labels.ZONE: B}], [{"zone": C, "market": "spot"}], (C, "on-demand")),
        ({labels.ZONE: C}, [{labels.ZONE: B}, {}], [{"zone": C}], (B, "spot")),
        ({labels.ZONE: C}, [{labels.ZONE: B}, {}], [{"zone": C}, {"zone": B}], (A, "spot")),
        ({labels.ZONE: "mars-1a"}, [{labels.MARKET: "on-demand"}], [], (A, "on-demand")),
    ],
)
def test_selectors_decide_which_offerings_are_tried(in_memory, selector, fallbacks, empty, where):
    sim = in_memory(cluster(pools=[SPOT, ON_DEMAND]), capacity=[{"instance_type": SMALL, **e} for e in empty])
    job = sim.ray.tasks(GPU, 2, selector=selector, fallbacks=fallbacks)
    sim.round()
    assert held(sim, "zone", "market") == {where: 2}
    assert len(set(asked(sim, "zone", "market"))) == len(sim.launch_calls)
    settles(sim, job)


def test_work_that_selects_an_empty_zone_waits_for_it_and_holds_up_no_other(on_both):
    sim = on_both(cluster(), capacity=stock(SMALL, 0))
    picky, easy = sim.ray.tasks(GPU, 2, selector={labels.ZONE: A}), sim.ray.tasks(GPU, 2)
    sim.round()
    settles(sim, easy)
    assert (held(sim), picky.pending) == ({B: 2}, 2)
    assert not sim.state.infeasible_resource_requests


def test_only_work_that_no_offering_could_host_is_infeasible(in_memory):
    sim = in_memory(cluster(), capacity=stock(SMALL, 0, 0, 0))
    sim.ray.tasks(GPU)
    sim.ray.tasks({"GPU": 2})
    sim.ray.tasks({"CPU": 1}, selector={labels.ZONE: "mars-1a"})
    sim.ray.gang([GPU] * 2)
    sim.ray.gang([GPU] * 2, "STRICT_PACK")
    sim.round(2)
    shapes = [dict(request.resources_bundle) for request in sim.state.infeasible_resource_requests]
    assert sorted(shapes, key=str) == [{"CPU": 1}, {"GPU": 2}]
    assert ["STRICT_PACK" in gang.details for gang in sim.state.infeasible_gang_resource_requests] == [True]


def test_accelerator_types_and_static_labels_choose_the_node_type(on_both):
    types = {
        "t4": "g4dn.xlarge",
        "a10": SMALL,
        "lab": node_type("g5.4xlarge", labels={"team": "lab", labels.ZONE: B}),
    }
    sim = on_both(cluster(types))
    jobs = [
        sim.ray.tasks({"GPU": 1, "accelerator_type:T4": 0.001}),
        sim.ray.tasks(GPU, selector={labels.ACCELERATOR: "A10G", "team": "!lab"}),
        sim.ray.tasks(GPU, selector={"team": "lab"}),
    ]
    sim.round()
    assert held(sim, "type", "zone") == {("t4", A): 1, ("a10", A): 1, ("lab", B): 1}
    settles(sim, *jobs)


def test_every_node_is_labelled_with_where_it_is(on_both):
    pools = [SPOT, {"name": "ohio", "region": "us-east-2", "node_config": {"ImageId": "ami-0abc"}}]
    sim = on_both(cluster(pools=pools), capacity=[{"zone": A}, *stock(SMALL, 0, 1, 0)])
    job = sim.ray.tasks(GPU, 2)
    sim.round()
    settles(sim, job)
    assert held(sim, "region", "market", "pool") == {
        (REGION, "spot", "spot"): 1,
        ("us-east-2", "on-demand", "ohio"): 1,
    }
    assert len(sim.ray.nodes) == 3
    for node in sim.ray.nodes:
        machine = sim.ledger.machines[node.instance_id]
        where, said = machine.where, node.labels
        assert (said[labels.ZONE], said[labels.REGION], said[labels.MARKET]) == (
            where.zone,
            where.region,
            where.market,
        )
        assert (said[labels.NODE_GROUP], said[labels.CLOUD]) == (machine.tags[tags.NODE_TYPE], "aws")
        assert said.get(labels.ACCELERATOR) == (None if node.is_head else "A10G")


def test_the_head_falls_back_but_never_to_spot(on_both):
    sim = on_both(cluster(pools=[SPOT]), capacity=[{"zone": A}])
    assert [(m.where.zone, m.where.market) for m in sim.machines()] == [(B, "on-demand")]


def test_the_head_takes_none_of_a_spot_pools_nodes(on_both):
    sim = on_both(cluster(pools=[{**SPOT, "max_nodes": 2, "zones": [B]}]))
    job = sim.ray.tasks(GPU, 2)
    sim.round()
    settles(sim, job)
    (head,) = (node for node in sim.ray.nodes if node.is_head)
    assert (head.labels[labels.POOL], head.labels[labels.ZONE]) == ("default", B)


def test_one_gpu_task_does_not_rent_eight_because_they_are_spot(in_memory):
    pools = [{**SPOT, "node_types": ["big"]}, {**ON_DEMAND, "node_types": ["small"]}]
    sim = in_memory(cluster({"big": LARGE, "small": SMALL}, pools=pools))
    job = sim.ray.tasks(GPU)
    sim.round()
    assert held(sim, "type") == {"small": 1}
    settles(sim, job)


def test_the_preferred_pool_is_tried_again_when_its_shortage_expires(in_memory):
    sim = in_memory(cluster(pools=[SPOT, ON_DEMAND]), capacity=[{"market": "spot", "until_seconds": 60}])
    for seconds in (90, 100, 5):
        sim.ray.tasks(GPU)
        sim.run(seconds)
    assert [machine.where.market for machine in sim.workers()] == ["on-demand", "on-demand", "spot"]


@pytest.mark.parametrize(
    "submit", [lambda ray: ray.tasks(GPU, 2), lambda ray: ray.gang([GPU] * 2)], ids=["tasks", "gang"]
)
class TestWaitSeconds:
    config = cluster(pools=[{**SPOT, "wait_seconds": 300}, ON_DEMAND])

    def test_later_pools_are_used_only_after_it(self, in_memory, submit):
        sim = in_memory(self.config, capacity=[{"market": "spot"}])
        job = submit(sim.ray)
        sim.run(295)
        assert set(asked(sim, "market")) == {"spot"}
        sim.run(15)
        assert held(sim, "market") == {"on-demand": 2}
        settles(sim, job)

    def test_stock_that_returns_meanwhile_is_taken(self, in_memory, submit):
        sim = in_memory(self.config, capacity=[{"market": "spot", "until_seconds": 100}])
        job = submit(sim.ray)
        sim.run(320)
        assert (held(sim, "market"), job.running) == ({"spot": 2}, True)

    def test_new_work_waits_its_own_time(self, in_memory, submit):
        sim = in_memory(self.config, capacity=[{"market": "spot"}])
        first = submit(sim.ray)
        assert sim.until(lambda: first.running, 400)
        sim.run(60)
        submit(sim.ray)
        sim.run(200)
        assert held(sim, "market") == {"on-demand": 2}


def test_a_slow_pool_holds_up_no_other_claim(in_memory):
    sim = in_memory(cluster())

    def slow_in_a(step):
        if (step.method, step.phase) == ("launch", "sent") and step.args[0].offering.zone == A:
            sim.clock.sleep(100)

    sim.on_step.append(slow_in_a)
    slow = sim.ray.tasks(GPU, 2, selector={labels.ZONE: A})
    sim.round()
    quick = sim.ray.tasks(GPU, 2, selector={labels.ZONE: B})
    assert sim.until(lambda: quick.running, 30)
    assert sim.until(lambda: slow.running, 130)
    assert (held(sim), asked(sim)) == ({A: 2, B: 2}, [B, A])
