"""Each refusal rules out what it is about, for a while, and the user is told its cause."""

import pytest

from ray_fallback_provider.config import labels
from tests.situations.support import (
    GPU,
    MEDIUM,
    ON_DEMAND,
    REGION,
    SMALL,
    SPOT,
    A,
    B,
    C,
    D,
    E,
    F,
    asked,
    cluster,
    held,
    node_type,
    settles,
    stock,
)

pytestmark = pytest.mark.slow


def test_a_type_with_no_stock_is_left_alone_while_another_serves(on_both):
    types = {"x": node_type(SMALL, priority=1), "y": "g4dn.xlarge"}
    capacity = [{"instance_type": SMALL}, {"instance_type": "g4dn.xlarge", "count": 5}]
    sim = on_both(cluster(types, pools=[SPOT]), capacity=capacity)
    job = sim.ray.tasks(GPU, 2)
    sim.round()
    assert held(sim, "type") == {"y": 2}
    settles(sim, job)
    sim.ray.tasks(GPU)
    sim.round()
    assert held(sim, "type") == {"y": 3}
    assert asked(sim, "instance_type").count(SMALL) == 3


def test_a_failed_launch_is_not_listed_as_launching_and_is_tried_again(in_memory):
    config = cluster({"gpu": node_type(SMALL, max_workers=5)})
    sim = in_memory(config, capacity=[{"instance_type": SMALL, "until_seconds": 600}])
    job = sim.ray.tasks(GPU, 5)
    sim.round(2)
    assert not sim.state.pending_instance_requests
    assert not sim.state.pending_instances
    assert [node.state for node in sim.report().nodes] == ["running"]
    assert sim.state.failed_instance_requests
    sim.run(590)
    assert len(sim.launch_calls) <= 3 * 4  # each zone once in three minutes
    assert sim.until(lambda: job.running, 180 + 30)
    assert len(sim.workers()) == 5


@pytest.mark.parametrize("first", [0, 40])
def test_a_short_delivery_asks_the_next_zone_for_exactly_the_rest(on_both, first):
    sim = on_both(cluster(pools=[SPOT], upscaling_speed=100), capacity=stock(SMALL, first, 64))
    job = sim.ray.tasks(GPU, 64)
    sim.round()
    assert [(call.where.zone, call.max_count) for call in sim.launch_calls] == [(A, 64), (B, 64 - first)]
    assert len(sim.workers()) == 64
    settles(sim, job)


def test_a_spot_quota_rules_out_spot_in_every_zone(on_both):
    quota = {"market": "spot", "count": 2, "error": "MaxSpotInstanceCountExceeded"}
    sim = on_both(cluster(zones=(A, B), pools=[SPOT, ON_DEMAND]), capacity=[quota])
    job = sim.ray.tasks(GPU, 5)
    sim.round()
    assert held(sim, "market") == {"spot": 2, "on-demand": 3}
    # A launch that is cut short at the quota comes with no error, so one more call is needed to hear it.
    # EC2's spot quota may refuse a whole call for several, so the back end then asks for one.
    assert asked(sim, "market").count("spot") <= 3
    settles(sim, job)


def test_a_quota_is_reported_as_one(on_both):
    quota = {"instance_type": MEDIUM, "count": 1, "error": "VcpuLimitExceeded"}
    sim = on_both(cluster({"gpu": MEDIUM}), capacity=[quota])
    sim.ray.tasks({"GPU": 4}, 4)
    sim.round(3)
    assert len(sim.workers()) == 1
    assert C not in asked(sim)
    (quota,) = [shortage for shortage in sim.report().shortages if shortage.cause == "quota"]
    assert all(word in f"{quota.what} {quota.detail}" for word in ("VcpuLimitExceeded", REGION, "on-demand"))
    (waiting,) = sim.report().waiting
    assert "quota" in waiting.sentence
    assert "3" in waiting.what
    assert any("VcpuLimitExceeded" in failure.reason for failure in sim.state.failed_instance_requests)


def test_zones_are_tried_in_the_order_written(on_both):
    order = [D, E, F, A, B, C]
    sim = on_both(cluster(zones=order, pools=[SPOT]), capacity=stock(SMALL, 0, 0, 1, 0, 0, 0))
    job = sim.ray.tasks(GPU)
    sim.round()
    assert (asked(sim), held(sim)) == (order, {C: 1})
    settles(sim, job)


def test_when_everything_is_out_each_place_is_logged_once_with_its_own_cause(on_ec2):
    codes = {A: "InsufficientInstanceCapacity", B: "Unsupported", C: "SpotMaxPriceTooLow"}
    codes |= {
        D: "UnfulfillableCapacity",
        E: "InsufficientFreeAddressesInSubnet",
        F: "InsufficientVolumeCapacity",
    }
    capacity = [{"zone": zone, "market": "spot", "error": code} for zone, code in codes.items()]
    sim = on_ec2(cluster(zones=[D, E, F, A, B, C], pools=[SPOT]), capacity=capacity)
    sim.ray.tasks(GPU)
    sim.round(3)
    said = sim.messages()
    for zone, code in codes.items():
        assert any(zone in line and code in line for line in said)
    assert {code for code in codes.values() if any(code in s.detail for s in sim.report().shortages)} == {
        *codes.values()
    }
    sim.round(5)
    assert sim.messages() == said


def test_a_zone_that_does_not_sell_a_type_still_serves_others(on_ec2):
    unsold = [{"instance_type": SMALL, "zone": zone, "error": "Unsupported"} for zone in (A, B, C, F)]
    sim = on_ec2(cluster({"gpu": SMALL, "cpu": "m5.4xlarge"}, zones=()), capacity=unsold)
    gpu_work = sim.ray.tasks(GPU, 2)
    sim.round()
    cpu_work = sim.ray.tasks({"CPU": 16}, selector={labels.ZONE: F})
    sim.round()
    assert held(sim, "type", "zone") == {("gpu", D): 2, ("cpu", F): 1}
    settles(sim, gpu_work, cpu_work)


def test_a_fallback_zone_gets_its_own_network(on_ec2):
    def pool(name, zone, subnet, group):
        return {
            "name": name,
            "zones": [zone],
            "node_config": {"SubnetIds": [subnet], "SecurityGroupIds": [group]},
        }

    first, second = ("subnet-0000000a", "sg-0000000a"), ("subnet-0000000b", "sg-0000000b")
    subnets = [{"id": first[0], "zone": A}, {"id": second[0], "zone": B}]
    config = cluster(pools=[pool("one", A, *first), pool("two", B, *second)])
    sim = on_ec2(config, subnets=subnets, capacity=stock(SMALL, 0, 3))
    job = sim.ray.tasks(GPU)
    sim.round()
    assert (asked(sim), held(sim)) == ([A, B], {B: 1})
    request = str(sim.launch_calls[-1].request)
    assert [name in request for name in (*first, *second)] == [False, False, True, True]
    settles(sim, job)


@pytest.mark.parametrize(
    ("code", "tried"),
    [
        (
            "InsufficientFreeAddressesInSubnet",
            [(A, "spot"), (B, "spot"), (C, "spot"), ("us-east-2a", "on-demand")],
        ),
        ("MaxSpotInstanceCountExceeded", [(A, "spot"), (A, "spot"), (A, "on-demand")]),  # for two, then one
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", [(A, "spot"), (A, "on-demand")]),
        ("PendingVerification", [(A, "spot"), ("us-east-2a", "on-demand")]),
    ],
)
def test_an_error_rules_out_its_whole_scope(on_ec2, code, tried):
    ohio = {"name": "ohio", "region": "us-east-2", "node_config": {"ImageId": "ami-0abc"}}
    sim = on_ec2(cluster(pools=[SPOT, ON_DEMAND, ohio]), capacity=[{"market": "spot", "error": code}])
    job = sim.ray.tasks(GPU, 2)
    sim.round()
    assert asked(sim, "zone", "market") == tried
    settles(sim, job)


def test_a_config_error_is_reported_and_not_retried_in_every_zone(on_ec2):
    sim = on_ec2(cluster(), capacity=[{"instance_type": SMALL, "error": "InvalidAMIID.NotFound"}])
    sim.ray.tasks(GPU, 2)
    sim.round(3)
    assert asked(sim) == [A]
    assert [(s.cause, "InvalidAMIID.NotFound" in s.detail) for s in sim.report().shortages] == [
        ("config error", True)
    ]


@pytest.mark.parametrize("kind", ["throttle", "server_error", "lost_reply"])
def test_a_call_with_no_definite_answer_is_repeated_in_the_same_place(on_both, kind):
    sim = on_both(cluster(), faults=[{"kind": kind, "times": 5}])
    job = sim.ray.tasks(GPU, 3)
    assert sim.until(lambda: job.running, 90)
    assert (held(sim), asked(sim), len(sim.ledger.machines)) == ({A: 3}, [A] * 6, 4)
    settles(sim, job)


def test_a_region_that_is_down_is_left_for_the_next(in_memory):
    pools = [{"name": "ohio", "region": "us-east-2", "node_config": {"ImageId": "ami-0abc"}}, ON_DEMAND]
    sim = in_memory(cluster(pools=pools), faults=[{"kind": "outage", "region": "us-east-2"}])
    job = sim.ray.tasks(GPU, 2)
    # One call's outcome takes five minutes to give up on. Each further zone must not cost the same again.
    assert sim.until(lambda: job.running, 400)
    assert held(sim, "region") == {REGION: 2}


def test_instances_that_die_while_pending_are_replaced_elsewhere(on_both):
    sim = on_both(cluster(), faults=[{"kind": "die_pending", "zone": A}])
    job = sim.ray.tasks(GPU, 2)
    assert sim.until(lambda: job.running, 45)
    assert (held(sim), asked(sim)) == ({B: 2}, [A, B])
    settles(sim, job)


def test_a_node_that_never_joins_is_terminated_and_its_offering_rested(in_memory):
    sim = in_memory(cluster(join_timeout_seconds=300), faults=[{"kind": "never_join", "zone": A}])
    job = sim.ray.tasks(GPU, 2)
    sim.run(295)
    assert held(sim) == {A: 2}
    assert sim.until(lambda: job.running, 50)
    assert (held(sim), asked(sim)) == ({B: 2}, [A, B])
    assert {m.state for m in sim.ledger.machines.values() if not m.reachable} == {"gone"}
    assert [(s.cause, A in s.what) for s in sim.report().shortages] == [("never joined", True)]
