"""What launching relies on, held against every back end that has a rig in `rigs/`."""

import itertools
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

from ray_fallback_provider.backends.base import LaunchRequest, State
from ray_fallback_provider.backends.errors import Action, Cause, CloudError, Scope
from ray_fallback_provider.config import tags

RIGS = {
    path.stem: import_module(f"tests.backends.rigs.{path.stem}")
    for path in sorted((Path(__file__).parent / "rigs").glob("[a-z]*.py"))
}
_numbers = itertools.count()


class Cluster:
    def __init__(self, rig, name):
        self.rig, self.name, self.backend = rig, name, rig.backend(name)

    def request(self, count=1, whole=True, market="on-demand", restart=()):
        offering, token = self.rig.offering(self.name, market), str(uuid.uuid4())
        own = {
            tags.CLUSTER: self.name,
            tags.KIND: tags.WORKER,
            tags.NODE_TYPE: offering.node_type,
            tags.NAME: f"ray-{self.name}-worker",
            tags.STATUS: "uninitialized",
            tags.POOL: offering.pool.name,
            tags.MARKET: offering.market,
            tags.CLAIM: token,
        }
        return LaunchRequest(offering, count, whole, token, own, tuple(restart))

    def listed(self):
        return {instance.id: instance for instance in self.backend.list_instances()}

    def until(self, condition):
        for _ in range(200):
            if found := condition():
                return found
            self.rig.wait()
        pytest.fail(f"it never came about; the cluster has {self.listed()}")

    def until_all(self, wanted, state):
        def arrived():
            found = [instance for instance in self.listed().values() if instance.id in wanted]
            return [i.state for i in found] == [state] * len(wanted) and found

        return self.until(arrived)

    def run(self, count=1, **details):
        return self.until_all(ids(self.backend.launch(self.request(count, **details))), State.RUNNING)

    def until_ended(self, ended):
        self.until(lambda: not ended & self.rig.live())
        self.until(lambda: not any(i.live for i in self.listed().values() if i.id in ended))

    def stopped(self, count=1):
        instances = self.run(count)
        self.backend.release(instances)
        return ids(self.until_all(ids(instances), State.STOPPED))

    def refusal(self, request):
        with pytest.raises(CloudError) as caught:
            self.backend.launch(request)
        return caught.value.refusal.verdict

    def settle(self, request):
        """The same request until its outcome is known, as the launcher sends it."""
        for _ in range(10):
            try:
                return self.backend.launch(request)
            except CloudError as error:
                assert error.refusal.verdict.action in (Action.WAIT, Action.SETTLE)
                self.rig.wait()
        pytest.fail("the launch was never settled")


def ids(instances):
    return {instance.id for instance in instances}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=getattr(module, "MARKS", ())) for name, module in RIGS.items()],
)
def any_rig(request, tmp_path_factory):
    with RIGS[request.param].rig(tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


@pytest.fixture
def rig(any_rig):
    yield any_rig
    any_rig.reset()


@pytest.fixture
def ours(rig):
    return Cluster(rig, f"c{next(_numbers)}")


@pytest.fixture
def theirs(rig, ours):
    """Its name starts with ours, which a careless filter would match."""
    return Cluster(rig, f"{ours.name}-b")


def needs(rig, *abilities):
    if lacking := rig.lacks & set(abilities):
        pytest.skip(f"does not apply to this cloud: {', '.join(lacking)}")


def test_a_new_cluster_has_no_instance(ours):
    assert ours.backend.list_instances() == []
    assert ours.backend.look_up([]) == []
    ours.backend.terminate([])
    ours.backend.release([])


def test_an_instance_is_where_its_offering_says_and_has_its_tags(rig, ours):
    request = ours.request(2)
    launched = ours.backend.launch(request)
    running = ours.until_all(ids(launched), State.RUNNING)

    assert len(launched) == 2
    assert ids(launched) == rig.live()
    offering = request.offering
    for instance in (*launched, *running, *ours.backend.look_up(sorted(ids(launched)))):
        assert instance.live
        assert re.fullmatch(r"[\w.:/@%+=,-]+", instance.id, re.ASCII)
        assert (instance.site, instance.zone, instance.market) == (
            offering.site,
            offering.zone,
            offering.market,
        )
        assert instance.instance_type == offering.group.instance_type
        assert request.tags.items() <= instance.tags.items()
    assert all(instance.internal_ip for instance in running)


def test_a_spot_instance_says_so(rig, ours):
    needs(rig, "spot")
    (instance,) = ours.run(market="spot")
    assert instance.market == "spot"


def test_the_same_request_from_another_process_adds_nothing(rig, ours):
    request = ours.request(2)
    first = ours.backend.launch(request)
    assert ids(rig.backend(ours.name).launch(request)) == ids(first) == rig.live()


def test_launches_from_several_threads_each_get_their_own(rig, ours):
    requests = [ours.request() for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(ours.backend.launch, requests))
    assert [[i.tags[tags.CLAIM] for i in result] for result in results] == [[r.token] for r in requests]
    assert ids(itertools.chain(*results)) == rig.live()
    assert len(rig.live()) == 3


def test_a_whole_request_gets_all_or_none(rig, ours):
    needs(rig, "refuse")
    rig.limit(2)
    verdict = ours.refusal(ours.request(3))
    assert (verdict.action, verdict.scope, verdict.cause) == (Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT)
    assert verdict.fewer_may_fit
    assert not rig.live()


def test_a_loose_request_gets_what_there_is_and_no_more_when_repeated(rig, ours):
    needs(rig, "refuse")
    rig.limit(2)
    request = ours.request(3, whole=False)
    launched = ours.backend.launch(request)
    assert len(launched) == 2
    rig.limit(4)
    assert ids(rig.backend(ours.name).launch(request)) == ids(launched) == rig.live()


def test_a_loose_request_that_gets_nothing_is_refused(rig, ours):
    needs(rig, "refuse")
    rig.limit(0)
    assert ours.refusal(ours.request(2, whole=False)).action is Action.MOVE_ON


@pytest.mark.parametrize("kind", ["throttle", "server_error", "lost_reply"])
def test_a_launch_that_meets_a_fault_is_made_once(rig, ours, kind):
    needs(rig, kind)
    request = ours.request(2)
    rig.fault(kind)
    assert ids(ours.settle(request)) == rig.live()
    assert len(rig.live()) == 2


@pytest.mark.parametrize("kind", ["list_error", "outage", "expired_credentials"])
def test_a_listing_that_fails_never_reads_as_no_nodes(rig, ours, kind):
    needs(rig, kind)
    ours.run()
    rig.fault(kind, times=None)
    with pytest.raises(CloudError):
        rig.backend(ours.name).list_instances()


def test_an_instance_that_lags_is_neither_called_gone_nor_forgotten(rig, ours):
    needs(rig, "list_lag")
    request = ours.request()
    rig.fault("list_lag", seconds=60)
    (instance,) = ours.settle(request)
    fresh = rig.backend(ours.name)
    assert all(found.live for found in fresh.look_up([instance.id]))

    def ended():
        with suppress(CloudError):
            fresh.terminate([instance.id])
            return True

    ours.until(ended)
    ours.until_ended({instance.id})


def test_a_death_while_pending_gives_its_reason(rig, ours):
    needs(rig, "die_pending")
    request = ours.request()
    rig.fault("die_pending", seconds=30)
    try:
        (instance,) = ours.backend.launch(request)
    except CloudError as error:
        refusal = error.refusal
    else:
        (dead,) = ours.until(
            lambda: [i for i in ours.backend.look_up([instance.id]) if i.state is State.GONE]
        )
        refusal = dead.refusal
    assert (refusal.verdict.scope, refusal.verdict.cause) == (Scope.OFFERING, Cause.STOCKOUT)
    assert not rig.live()


def test_terminating_ends_only_those_named_and_can_be_repeated(rig, ours):
    doomed, kept = sorted(ids(ours.run(2)))
    ours.backend.terminate([doomed])
    ours.until_ended({doomed})
    ours.backend.terminate([doomed])
    rig.backend(ours.name).terminate([doomed])

    assert rig.live() == {kept}
    ours.until(lambda: [i.state for i in ours.backend.look_up([doomed])] == [State.GONE])


def test_another_clusters_instance_is_never_shown_or_touched(rig, ours, theirs):
    (own,), (other,) = ours.run(), theirs.run()
    assert set(ours.listed()) == {own.id}
    assert not any(instance.live for instance in ours.backend.look_up([other.id]))
    for misdeed in (
        lambda: ours.backend.set_tags(other.id, {tags.STATUS: "taken"}),
        lambda: ours.backend.release([other]),
        lambda: ours.backend.terminate([other.id, own.id]),
    ):
        with suppress(CloudError):
            misdeed()

    ours.until_ended({own.id})
    assert rig.live() == {other.id}
    assert theirs.listed()[other.id].tags == other.tags


def test_new_tags_join_the_old_and_outlive_the_process(rig, ours):
    first, second = ours.run(2)
    new = {tags.STATUS: "up-to-date", "ray-runtime-config": "0f" * 26}
    ours.backend.set_tags(first.id, new)
    seen = {instance.id: instance.tags for instance in rig.backend(ours.name).list_instances()}
    assert seen == {first.id: {**first.tags, **new}, second.id: second.tags}


def test_a_released_instance_no_longer_runs(rig, ours):
    instances = ours.run()
    ours.backend.release(instances)
    ours.until_ended(ids(instances))
    assert not rig.live()


def test_a_released_spot_instance_is_not_kept(rig, ours):
    needs(rig, "spot")
    instances = ours.run(market="spot")
    ours.backend.release(instances)
    ours.until_ended(ids(instances))
    assert all(instance.state is State.GONE for instance in ours.listed().values())


def test_a_stopped_instance_starts_again_once_under_its_new_claim(rig, ours):
    needs(rig, "restart")
    stopped = ours.stopped(2)
    request = ours.request(2, restart=sorted(stopped))
    started = ours.backend.launch(request)

    assert all(instance.live and instance.tags[tags.CLAIM] == request.token for instance in started)
    assert ids(rig.backend(ours.name).launch(request)) == ids(started) == stopped == rig.live()
    assert {i.tags[tags.CLAIM] for i in ours.until_all(stopped, State.RUNNING)} == {request.token}


def test_a_stopped_instance_that_cannot_start_is_a_stockout(rig, ours):
    needs(rig, "restart", "start_refused")
    request = ours.request(restart=ours.stopped())
    rig.fault("start_refused")
    verdict = ours.refusal(request)
    assert (verdict.action, verdict.cause) == (Action.MOVE_ON, Cause.STOCKOUT)
    assert not rig.live()


def test_another_clusters_stopped_instance_is_not_started(rig, ours, theirs):
    needs(rig, "restart")
    stopped = theirs.stopped()
    ours.refusal(ours.request(restart=stopped))
    assert not rig.live()
    assert set(theirs.listed()) == stopped


def test_a_stopped_instance_can_be_terminated(rig, ours):
    needs(rig, "restart")
    ours.backend.terminate(sorted(ours.stopped()))
    ours.until(lambda: all(instance.state is State.GONE for instance in ours.listed().values()))


def test_only_an_interrupted_instance_gets_a_notice(rig, ours):
    needs(rig, "spot", "interrupt")
    instances = ours.run(2, market="spot")
    assert ours.backend.notices(instances) == []
    rig.fault("interrupt", seconds=120)

    (notice,) = ours.until(lambda: ours.backend.notices(ours.backend.list_instances()))
    assert notice.instance_id in rig.live()
    assert 0 <= notice.deadline - ours.backend.clock.now() <= 120
    assert (notice.refusal.verdict.scope, notice.refusal.verdict.cause) == (
        Scope.OFFERING,
        Cause.INTERRUPTION,
    )
    ours.until_ended({notice.instance_id})
    assert len(rig.live()) == 1
