"""Flex-start through Google's client: the back end alone, and then under Ray's autoscaler."""

import pytest

from ray_fallback_provider.backends.base import State
from ray_fallback_provider.backends.errors import Action, Cause, CloudError
from ray_fallback_provider.backends.gce.flex import UNFINISHED_SECONDS
from ray_fallback_provider.config import labels
from ray_fallback_provider.config.checks import problems_in
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.sandbox.gce.wire import unavailable
from ray_fallback_provider.sandbox.simulation import simulate
from ray_fallback_provider.simulation.scenario import Scenario
from tests.backends.gce.project import A100, FROM_SNAPSHOT, cluster, ids
from tests.backends.gce.test_autoscaler import on_gce
from tests.backends.gce.test_launch import refusal_of
from tests.situations import support
from tests.situations.support import NODE, held

pytestmark = pytest.mark.slow

FULL = {"market": "flex-start", "count": 0}
QUEUE = {"name": "queue", "market": "flex-start"}
BOTH_CLOUDS = pytest.mark.parametrize("memory", [True, False], ids=["in memory", "on the wire"])


@pytest.fixture
def flex(gce):
    gce.bootstrap(cluster(pools=[QUEUE | {"max_run_seconds": 3600}]))
    return gce


def states(backend):
    return sorted(instance.state.value for instance in backend.list_instances())


def left(gce):
    return [*gce.api.groups.templates, *gce.api.groups.groups, *gce.live_ids()]


@pytest.mark.parametrize(
    ("whole", "first"), [(True, ["queued"] * 3), (False, ["queued", "running", "running"])]
)
def test_a_gang_waits_whole_and_loose_nodes_start_as_they_fit(flex, whole, first):
    flex.play(capacity=[{"count": 2}])
    nodes = flex.launch(3, whole)
    flex.clock.advance(3 * 3600 - 1 if whole else 0)
    assert states(flex.fresh_backend()) == first
    assert flex.backend.look_up(ids(nodes)[-1:])[0].refusal.verdict.cause is Cause.QUEUE
    flex.play()
    running = flex.fresh_backend().list_instances()
    assert ids(running) == ids(nodes) == flex.live_ids()
    assert {(node.market, node.state) for node in running} == {("flex-start", State.RUNNING)}


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("room", [0, 2])
def test_nothing_is_left_once_its_nodes_are_ended_one_by_one(flex, whole, room):
    flex.play(capacity=[{"count": room}])
    first, second = flex.launch(2, whole)
    flex.fresh_backend().terminate([first.id])
    staying = [node.id for node in flex.fresh_backend().list_instances() if node.live]
    assert staying == ([] if whole and not room else [second.id])
    flex.fresh_backend().release([second])
    assert left(flex) == []


def test_a_node_has_notice_of_its_end_and_its_group_goes_with_it(flex):
    flex.launch()
    flex.clock.advance(3400)
    [notice] = flex.backend.notices(flex.backend.list_instances())
    assert notice.deadline == flex.clock.now() + 200
    flex.clock.advance(200)
    assert (flex.fresh_backend().list_instances(), left(flex)) == ([], [])


def test_vms_that_a_listing_does_not_show_yet_are_not_swept_away(flex):
    flex.play(faults=[{"kind": "list_lag", "seconds": 60}])
    first, second = flex.launch(2)
    flex.backend.list_instances()
    flex.backend.terminate([first.id])
    assert flex.live_ids() == [second.id]


@pytest.mark.parametrize("step", ["instanceGroupManagers", "resizeRequests"])
@pytest.mark.parametrize("resent", [True, False])
def test_a_launch_that_broke_off_is_finished_or_cleared_by_another_process(flex, monkeypatch, step, resent):
    answer, request = flex.api.answer, flex.request(2)

    def breaks_off(verb, path, query, body):
        if verb == "POST" and path.endswith(step):
            raise unavailable()
        return answer(verb, path, query, body)

    with monkeypatch.context() as patch:
        patch.setattr(flex.api, "answer", breaks_off)
        assert refusal_of(flex.backend.launch, request).verdict.action is Action.SETTLE
    flex.config = cluster()  # and the pool has left the file
    later = flex.fresh_backend()
    if resent:
        assert ids(later.launch(request)) == flex.live_ids()
    else:
        flex.clock.advance(UNFINISHED_SECONDS + 1)
        assert {node.refusal.code for node in later.list_instances()} == {"NeverRequested"}
    later.terminate(ids(later.list_instances()))
    assert left(flex) == []


@pytest.mark.parametrize("cause", ["denied", "failed"])
def test_a_refusal_leaves_nothing_however_often_it_is_repeated(flex, cause):
    if cause == "denied":
        flex.api.denied.add("resizeRequests.insert")
    flex.play(capacity=[{"error": "CONDITION_NOT_MET"}])
    request = flex.request(2)
    assert refusal_of(flex.backend.launch, request).verdict.cause is Cause.CONFIG
    with pytest.raises(CloudError):
        flex.fresh_backend().launch(request)
    assert left(flex) == []


def test_another_clusters_request_is_left_alone(gce):
    gce.play(capacity=[FULL])
    gce.bootstrap(cluster(name="Train", pools=[QUEUE]))
    theirs, their_backend = gce.launch(), gce.backend
    gce.bootstrap(cluster(name="train", pools=[QUEUE]))
    assert gce.backend.list_instances() == []
    gce.backend.terminate(ids(theirs))
    assert states(their_backend) == ["queued"]


def test_what_flex_start_cannot_sell_is_passed_over_or_refused(gce):
    assert gce.bootstrap(cluster({"machineType": "n1-standard-8"}, pools=[QUEUE])) == ()
    with pytest.raises(ConfigError, match="made from a template"):
        gce.bootstrap(cluster(FROM_SNAPSHOT, pools=[QUEUE]))
    assert "AWS has no `flex-start`" in str(problems_in(support.cluster(pools=[QUEUE]))[0])
    spot = {"name": "s", "market": "spot", "max_run_seconds": 600}
    assert "only with `market: flex-start`" in str(problems_in(on_gce(pools=[spot]))[0])


def test_a_node_type_that_asks_for_flex_start_itself_falls_back_without_its_time_limit(gce):
    scheduling = {"provisioningModel": "FLEX_START", "maxRunDuration": {"seconds": 900}}
    pools = [{"name": "own"}, {"name": "d", "market": "on-demand"}]
    offerings = gce.bootstrap(cluster({**A100, "scheduling": scheduling}, pools=pools))
    own, later = (gce.held(gce.launch(offering=each)[0])["scheduling"] for each in offerings[::3])
    assert (own["maxRunDuration"], later) == ({"seconds": "900"}, {"onHostMaintenance": "TERMINATE"})


def flex_calls(sim):
    return [call for call in sim.ledger.launch_calls if call.where.market == "flex-start"]


@BOTH_CLOUDS
def test_a_gang_keeps_its_place_through_a_restart_and_starts_whole(memory):
    config = on_gce(pools=[{"name": "spot", "market": "spot"}, QUEUE | {"wait_seconds": 400}])
    capacity = [{"market": "spot"}, FULL | {"count": 1, "until_seconds": 300}]
    with simulate(config, Scenario(capacity=capacity), memory=memory, boot_seconds=10) as sim:
        gang = sim.ray.gang([NODE] * 2)
        sim.until(lambda: False, 120)
        sim.restart()
        assert sim.workers() == []
        assert sim.until(lambda: gang.running, 300), sim.messages()
        assert {node.labels[labels.MARKET] for node in gang.nodes} == {"flex-start"}
        assert len(flex_calls(sim)) == 1
        assert sim.ledger.machines[sim.head_id].where.market == "on-demand"


def test_a_request_that_a_restart_knows_only_from_the_journal_is_not_billed():
    config = on_gce(pools=[QUEUE | {"wait_seconds": 400}])
    with simulate(config, Scenario(capacity=[FULL]), memory=True) as sim:
        sim.ray.gang([NODE] * 2)
        sim.run(20)
        sim.set_scenario(capacity=[FULL], faults=[{"kind": "list_error"}])
        sim.restart()
        sim.run(60)
        assert [node.state for node in sim.report().nodes if node.id != sim.head_id] == ["queued"] * 2


@BOTH_CLOUDS
def test_after_wait_seconds_the_next_pool_serves_and_the_place_is_given_up(memory):
    config = on_gce(pools=[QUEUE | {"wait_seconds": 100}, {"name": "d", "market": "on-demand"}])
    scenario = Scenario(capacity=[FULL | {"until_seconds": 200}])
    with simulate(config, scenario, memory=memory, boot_seconds=10) as sim:
        gang = sim.ray.gang([NODE] * 2)
        assert sim.until(lambda: gang.running, 160) and sim.elapsed >= 100
        assert len(flex_calls(sim)) == 1
        sim.until(lambda: False, 120)
        assert held(sim, "market") == {"on-demand": 2}


@pytest.mark.parametrize("limit", [{}, {"max_workers": 2}], ids=str)
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(("free", "after", "way"), [("b", 0, "ab"), ("a", 60, "abca"), ("b", 60, "abcab")])
def test_work_goes_round_the_zones_queues_until_one_has_room(limit, whole, free, after, way):
    config = on_gce(pools=[QUEUE | {"wait_seconds": 20}], **limit)
    zone = f"{config['provider']['region']}-{free}"
    capacity = [FULL | {"zone": zone, "count": 2, "after_seconds": after}, FULL]
    with simulate(config, Scenario(capacity=capacity), memory=True, boot_seconds=10) as sim:
        work = sim.ray.gang([NODE] * 2) if whole else sim.ray.tasks(NODE, 2)
        assert sim.until(lambda: work.running, 200), sim.messages()
        assert "".join(call.where.zone[-1] for call in flex_calls(sim)) == way
        assert held(sim) == {zone: 2} and not sim.memory.queues.waiting


def test_each_lap_of_the_zones_takes_twice_as_long_and_still_leaves_for_a_later_pool():
    config = on_gce(pools=[QUEUE | {"wait_seconds": 20}, {"name": "d", "market": "on-demand"}])
    machine = config["available_node_types"]["a2"]["node_config"]["machineType"]
    capacity = [FULL, {"market": "on-demand", "instance_type": machine, "until_seconds": 900}]
    with simulate(config, Scenario(capacity=capacity), memory=True, boot_seconds=10) as sim:
        gang = sim.ray.gang([NODE] * 2)
        sim.run(900)
        assert 10 <= len(flex_calls(sim)) <= 13 and len(sim.memory.queues.waiting) == 2
        assert sim.until(lambda: gang.running, 250), sim.messages()
        assert held(sim, "market") == {"on-demand": 2} and not sim.memory.queues.waiting


@BOTH_CLOUDS
def test_a_node_is_drained_and_replaced_before_its_run_time_ends(memory):
    with simulate(on_gce(pools=[QUEUE | {"max_run_seconds": 600}]), memory=memory, boot_seconds=10) as sim:
        replica = sim.ray.tasks(NODE, 1, migrates=True)
        assert sim.until(lambda: replica.running, 60)
        [first] = replica.nodes
        assert sim.until(lambda: replica.running and replica.nodes != [first], 570), sim.messages()
