"""A few dozen storms. `python -m tests.simulation` plays any number, and `--seed N` tells of one."""

import pytest

from ray_fallback_provider.sandbox.simulation import simulate
from tests.simulation.bugs import BUGS, parts_are_never_given_back
from tests.simulation.invariants import Referee, Violation
from tests.simulation.play import play
from tests.simulation.storm import kind_of
from tests.situations.support import LARGE, NODE, ON_DEMAND, cluster, stock

pytestmark = pytest.mark.slow

SEEDS = range(33)
WITH_AZURE = range(-8, 0)
# Each has shown a fault in the provider.
REGRESSIONS = (-47, 34, 80, 83, 84, 127, 167, 202, 210, 293, 335, 383, 473, 632, 712, 822, 890)
REGRESSIONS += (1051, 1118, 1163, 1262, 1437, 1836, 1933, 2205, 2322)


def named(seed):
    return f"{kind_of(seed)}-{seed}"


@pytest.mark.parametrize("seed", [*SEEDS, *WITH_AZURE], ids=named)
def test_a_storm_in_memory(seed):
    assert play(seed)["rounds"] >= 10


@pytest.mark.parametrize("seed", REGRESSIONS, ids=named)
@pytest.mark.long
def test_a_storm_that_once_showed_a_fault(seed):
    assert play(seed)["rounds"] >= 10


@pytest.mark.parametrize("seed", [0, 1, 2, 16, 53, -1, -2, -6], ids=named)
@pytest.mark.long
def test_a_storm_through_the_real_clients(seed):
    assert play(seed, memory=False)["rounds"] >= 10


@pytest.mark.parametrize("seed", SEEDS[:12], ids=named)
@pytest.mark.long
def test_a_storm_on_threads_that_race(seed):
    assert play(seed, threads=True)["rounds"] >= 10


def test_a_seed_plays_the_same_each_time():
    assert play(3) == play(3)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.plant.__name__)
@pytest.mark.long
def test_a_planted_bug_is_caught(bug):
    """A change in the provider can change which storm shows it, so those above are tried too."""
    for seed in (bug.seed, *(SEEDS if bug.memory else ())):
        with bug.plant():
            try:
                play(seed, bug.memory)
            except Violation as violation:
                if violation.invariant == bug.invariant:
                    return
    pytest.fail(f"no storm broke the invariant `{bug.invariant}`")


def test_the_referee_catches_parts_that_are_never_given_back():
    """Few storms leave a gang short for long enough, so this one is set up."""

    def short_gang():
        config = cluster({"gpu": LARGE}, pools=[ON_DEMAND], join_timeout_seconds=120)
        with simulate(config, memory=True, boot_seconds=10) as sim:
            Referee(sim)
            sim.set_scenario(capacity=stock(LARGE, 1, 1, 1))
            sim.ray.gang([NODE] * 4)
            sim.run(170)

    short_gang()
    with parts_are_never_given_back(), pytest.raises(Violation, match="part of a gang"):
        short_gang()
