"""A rehearsal skips rounds. These hold it to one that plays them all, and count what it still plays."""

from pathlib import Path

import pytest

from ray_fallback_provider.backends.errors import STOCKOUT_SECONDS
from ray_fallback_provider.simulation.rehearsal import pace
from ray_fallback_provider.simulation.rehearsal.inputs import load
from ray_fallback_provider.simulation.rehearsal.play import rehearse
from ray_fallback_provider.simulation.scenario import Scenario
from ray_fallback_provider.simulation.simulation import Simulation
from tests.situations.support import LARGE, ON_DEMAND, SMALL, SPOT, A, B, cluster

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "cluster_configs"
DAY = 86400
REPLICA = {"replicas": "{GPU: 1}", "run_seconds": 900}


def spot_first(types=None, **keys):
    return cluster(types or {"gpu": SMALL}, **{"pools": [SPOT, ON_DEMAND], "idle_timeout_minutes": 1, **keys})


def spot_out(until, **match):
    return {"market": "spot", "until_seconds": until, **match}


def reclaimed(at, **match):
    return {"kind": "interrupt", "seconds": 0, "after_seconds": at, "until_seconds": at + 5, **match}


def story(config, scenario, skip, more_nodes_than=1):
    outcome = rehearse(load(config, scenario), DAY, skip)
    assert outcome.finished and len(outcome.nodes) > more_nodes_than
    spans = [each.spans for each in (*outcome.work.values(), *outcome.nodes)]
    return spans, outcome.attempts, [(event.at, event.kind) for event in outcome.events]


TIMERS = {
    "a refused return": (
        spot_first(return_after_minutes=2),
        {"capacity": [spot_out(400)], "workload": [REPLICA]},
    ),
    "a cool-down that ends": (
        spot_first(return_after_minutes=1, zones=[A]),
        {"faults": [reclaimed(150)], "workload": [REPLICA]},
    ),
    "a trial": (
        spot_first(return_after_minutes=1, zones=[A]),
        {"faults": [reclaimed(60), reclaimed(600)], "workload": [{**REPLICA, "run_seconds": 2500}]},
    ),
    "a node that costs too much": (
        spot_first({"cpu": "m5.large", "big": LARGE}, consolidate=True, pools=[ON_DEMAND]),
        {
            "workload": [
                {"gang": "{GPU: 8}", "run_seconds": 70},
                {**REPLICA, "replicas": "{CPU: 1}", "after_seconds": 110},
            ]
        },
    ),
    "a node that never joins": (
        spot_first(join_timeout_seconds=200),
        {"faults": [{"kind": "never_join", "times": 1}], "workload": [{**REPLICA, "run_seconds": 60}]},
    ),
    "a search that ends": (
        spot_first(),
        {
            "capacity": [spot_out(100)],
            "boot_seconds": 333,
            "call_seconds": 9,
            "workload": [
                {"tasks": "{GPU: 1}", "after_seconds": at, "run_seconds": 300} for at in (0, 295, 500)
            ],
        },
    ),
}


@pytest.mark.parametrize(("config", "keys"), TIMERS.values(), ids=TIMERS)
def test_no_timer_is_skipped(config, keys):
    scenario = Scenario(**{"boot_seconds": 30, "call_seconds": 0, **keys})
    assert story(config, scenario, skip=True) == story(config, scenario, skip=False)


RETURNS = spot_first(pools=[{**SPOT, "wait_seconds": 60}, ON_DEMAND], return_after_minutes=7)
SPOT_COMES_BACK = Scenario(
    capacity=[spot_out(1000)],
    faults=[{"kind": "throttle", "after_seconds": 1900, "times": 4}],
    workload=[
        {"replicas": "2x{GPU: 1}", "run_seconds": 2000},
        {"tasks": "{GPU: 1}", "run_seconds": 60, "after_seconds": 1903},
    ],
)


@pytest.mark.extra
@pytest.mark.parametrize(
    "files",
    [(RETURNS, SPOT_COMES_BACK), (EXAMPLES / "aws.yaml", EXAMPLES / "scenarios" / "rough_night.yaml")],
)
def test_skipping_quiet_rounds_changes_no_figure(files):
    assert story(*files, skip=True)[:2] == story(*files, skip=False, more_nodes_than=5)[:2]


@pytest.mark.parametrize("back_at", [560, 575, 590, 700])
def test_spot_that_comes_back_while_it_is_being_refused_is_found(monkeypatch, back_at):
    """The three zones are asked from 560 s on, for 9 s each, and only the first gets room."""
    monkeypatch.setattr(pace, "EXACT_SECONDS", 0)
    scenario = Scenario(
        capacity=[{"market": "spot", "zone": A, "after_seconds": back_at, "count": 1}, spot_out(DAY)],
        boot_seconds=30,
        call_seconds=9,
        workload=[{**REPLICA, "run_seconds": 3000}],
    )
    outcome = rehearse(load(spot_first(return_after_minutes=8), scenario), DAY)
    (found,) = [each.at for each in outcome.attempts if (each.market, each.outcome) == ("spot", "launched")]
    assert back_at <= found <= back_at + STOCKOUT_SECONDS + 60


def test_room_that_our_own_idle_node_gives_back_is_found():
    """A return is refused just as one of the gang's nodes goes."""
    pools = [{"name": "paid", "market": "reserved", "reservation_ids": ["cr-0abc"]}, SPOT, ON_DEMAND]
    replicas = {"replicas": "3x{GPU: 1}", "run_seconds": 9000, "after_seconds": 600}
    scenario = Scenario(
        capacity=[spot_out(DAY)],
        reservations=[{"id": "cr-0abc", "zone": B, "instance_type": SMALL, "count": 2}],
        workload=[{"gang": "2x{GPU: 1}", "run_seconds": 4200}, replicas],
    )
    config = spot_first(pools=pools, return_after_minutes=30, idle_timeout_minutes=5)
    lives = [node.spans for node in rehearse(load(config, scenario), DAY).nodes if node.market == "reserved"]
    freed_at = min(spans[-1].end for spans in lives)
    assert freed_at < lives[2][0].start <= freed_at + STOCKOUT_SECONDS + 60


def test_a_day_with_returns_takes_few_rounds(monkeypatch):
    """Spot is out for ten hours, and is taken back once. A real cluster plays 17,280 rounds in a day."""
    rounds, play = [], Simulation.round
    monkeypatch.setattr(Simulation, "round", lambda sim: rounds.append(play(sim)))
    scenario = Scenario(
        capacity=[spot_out(36_000)],
        faults=[reclaimed(60_000, zone=zone) for zone in (A, B)],
        workload=[{"replicas": "3x{GPU: 1}", "run_seconds": DAY}],
    )
    outcome = rehearse(load(spot_first(return_after_minutes=5), scenario), 2 * DAY)
    (work,) = outcome.work.values()
    first = min(node.spans[0].start for node in outcome.nodes if node.market == "spot")
    assert work.lost and 36_000 <= first <= 36_000 + STOCKOUT_SECONDS + 10
    assert len(rounds) < 200
