"""The benchmarks run, their judge can say no, and what they show of plans holds. Nothing is timed."""

import pytest

pytestmark = pytest.mark.slow


def test_the_optimum_knows_a_plan_that_is_too_small():
    from benchmarks.optimum import Program
    from benchmarks.workloads import MACHINES, Group, Need

    program = Program(MACHINES, [Group("PACK", (Need(5, 0),) * 3), Group("STRICT_SPREAD", (Need(3, 0),) * 2)])
    assert program.best() == {"g4dn.metal": 3}
    assert program.is_hosted_by({"g4dn.metal": 1, "p4d.24xlarge": 2})
    assert not program.is_hosted_by({"g4dn.metal": 2, "g4dn.12xlarge": 9})


def test_small_mixes_are_planned_optimally():
    from benchmarks import packing

    scores, _ = packing.measure({"ours": packing.ours}, seed=1, mixes=60)
    assert (scores["ours"].optimal, scores["ours"].too_small) == (60, 0)


def test_a_round_on_a_thousand_nodes_serves_everything():
    from benchmarks import speed, workloads

    request = speed.make_request(seed=0, scale=1)
    played = speed.our_round(request)
    assert played.waiting == 0
    assert 1 <= workloads.totals(played.bought)[0] / speed.gpus_lacking(request) < 1.3
