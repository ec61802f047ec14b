"""Ray places a gang on any nodes that fit, also on those that were not bought for it."""

import pytest

from tests.situations.support import LARGE, NODE, A, B, cluster, held, node_type, stock


def with_a_node_left_in_the_first_zone(in_memory, spec=LARGE, **keys):
    config = cluster({"big": spec}, idle_timeout_minutes=60, **keys)
    sim = in_memory(config, capacity=stock(LARGE, 1), boot_seconds=60)
    task = sim.ray.tasks(NODE, 1)
    assert sim.until(lambda: task.running, 120)
    sim.ray.finish(task)
    sim.run(30)
    gang = sim.ray.gang([NODE] * 2)
    assert sim.until(lambda: gang.running, 120)
    sim.round(3)
    return sim


def warnings(sim):
    return [event.message for event in sim.report().events if event.kind == "warning"]


@pytest.mark.parametrize(("scope", "zones"), [("zone", {B: 2}), ("region", {A: 1, B: 1})])
def test_an_idle_node_goes_early_only_if_it_is_outside_the_gangs_scope(in_memory, scope, zones):
    sim = with_a_node_left_in_the_first_zone(in_memory, gang_scope=scope)
    assert (held(sim), warnings(sim)) == (zones, [])


def test_a_node_of_min_workers_stays_and_the_user_is_told_once_of_the_split(in_memory):
    sim = with_a_node_left_in_the_first_zone(in_memory, node_type(LARGE, min_workers=1), gang_scope="zone")
    assert held(sim)[A] == 1
    (warning,) = warnings(sim)
    assert f"across {A} and {B}" in warning
    assert "ray.io/availability-zone" in warning
