import pytest

from ray_fallback_provider.backends.ec2.notices import BLOCK_CLEARED_SECONDS, BLOCK_NOTICE_SECONDS
from ray_fallback_provider.backends.errors import Action, CloudError, Scope
from ray_fallback_provider.config import tags
from tests.backends.ec2.support import A, B, C, ids

pytestmark = pytest.mark.slow


def reservation(name, zone=A, count=2, instance_type="g5.xlarge", **more):
    return {"id": name, "zone": zone, "instance_type": instance_type, "count": count, **more}


def paid_for(*names, **more):
    return [{"name": "paid", "market": "reserved", "reservation_ids": list(names), **more}, {"name": "rest"}]


def test_each_usable_reservation_is_a_place_and_the_rest_are_named(aws):
    aws.play(
        reservations=[
            reservation("cr-1", B),
            reservation("cr-2", B),
            reservation("cr-cpu", instance_type="m5.large"),
            reservation("cr-far", C),
            reservation("cr-over", ends_after_seconds=0),
        ]
    )
    cluster = aws.prepare(pools=paid_for("cr-1", "cr-typo", "cr-over", "cr-cpu", "cr-far", "cr-2"))
    paid = [offering for offering in cluster.offerings if offering.market == "reserved"]
    assert [(o.place.stock_id, o.zone, o.price) for o in paid] == [("cr-1", B, 0), ("cr-2", B, 0)]
    for name, warning in zip(("cr-typo", "cr-over", "cr-far"), cluster.warnings, strict=True):
        assert name in warning


def test_a_reservation_gives_what_is_free_and_never_falls_to_on_demand(aws):
    aws.play(reservations=[reservation("cr-1")])
    cluster = aws.prepare(pools=paid_for("cr-1"))
    with pytest.raises(CloudError) as caught:
        cluster.launch(3)
    assert caught.value.refusal.verdict.fewer_may_fit
    assert [instance.market for instance in cluster.launch(3, whole=False)] == ["reserved"] * 2
    assert [machine.reservation for machine in aws.ledger.live()] == ["cr-1"] * 2


def test_a_stopped_node_starts_in_the_reservation_that_was_asked_for(aws):
    aws.play(reservations=[reservation("cr-1"), reservation("cr-2")])
    cluster = aws.prepare(pools=paid_for("cr-1", "cr-2"))
    cluster.backend.release(launched := cluster.launch())
    cluster.launch(offering=cluster.offerings[1], restart=ids(launched))
    assert [(machine.id, machine.reservation) for machine in aws.ledger.live()] == [(launched[0].id, "cr-2")]


def test_a_node_types_own_reservation_holds_unless_the_pool_says_otherwise(aws):
    aws.play(reservations=[reservation("cr-1", B), reservation("cr-head", B, instance_type="m5.large")])
    worker, head = (
        {"CapacityReservationSpecification": {"CapacityReservationTarget": {"CapacityReservationId": name}}}
        for name in ("cr-1", "cr-head")
    )
    cluster = aws.prepare(worker, head, pools=[{"name": "own"}, {"name": "more", "market": "on-demand"}])
    cluster.launch(pool="own")
    cluster.launch(pool="more")
    cluster.launch(offering=cluster.head_offering(), kind=tags.HEAD)
    assert [(m.reservation, m.where.zone) for m in aws.ledger.live()] == [
        ("cr-1", B),
        (None, A),
        ("cr-head", B),
    ]


def test_a_capacity_block_is_drained_and_closed_before_ec2_clears_it(aws):
    aws.play(reservations=[reservation("cr-block", count=3, ends_after_seconds=7200)])
    cleared = aws.clock.now() + 7200 - BLOCK_CLEARED_SECONDS
    cluster = aws.prepare(pools=paid_for("cr-block", placement_group="cluster"))
    idle, busy = cluster.launch(2)
    assert "Placement" not in aws.sent
    cluster.backend.release([idle])
    assert aws.states([idle.id]) == ["gone"]

    backend = cluster.new_backend()
    aws.clock.advance(cleared - BLOCK_NOTICE_SECONDS - 1 - aws.clock.now())
    assert backend.notices(backend.list_instances()) == []
    aws.clock.advance(1)
    (notice,) = backend.notices(backend.list_instances())
    assert (notice.instance_id, notice.deadline, notice.refusal.verdict.scope) == (
        busy.id,
        cleared,
        Scope.OFFERING,
    )
    with pytest.raises(CloudError) as caught:
        cluster.launch()
    assert caught.value.refusal.verdict.action is Action.NOT_SENT

    aws.play(reservations=[reservation("cr-block", count=3, ends_after_seconds=86400)])
    aws.clock.advance(60)
    assert backend.notices([busy]) == [], "the block has been extended"


def test_each_zone_has_its_own_placement_group_and_the_head_has_none(aws):
    cluster = aws.prepare(placement_group="cluster")
    names = []
    for zone in (A, B, A):
        cluster.launch(zone=zone)
        names.append(aws.sent["Placement"]["GroupName"])
    groups = aws.client().describe_placement_groups()["PlacementGroups"]
    assert [(group["GroupName"], group["Strategy"]) for group in groups] == [
        (n, "cluster") for n in names[:2]
    ]
    assert names[0] == names[2]
    assert cluster.offering().group.one_zone
    cluster.launch(offering=cluster.head_offering(), kind=tags.HEAD)
    assert "Placement" not in aws.sent


def test_the_users_own_placement_group_rules_out_only_the_zone_that_it_is_not_in(aws):
    cluster = aws.prepare({"Placement": {"GroupName": "mine"}})
    assert cluster.offering().group.one_zone
    cluster.launch(zone=B)
    with pytest.raises(CloudError) as caught:
        cluster.launch(zone=A)
    assert caught.value.refusal.verdict.scope is Scope.OFFERING
