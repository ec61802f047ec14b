"""`ray-fallback rehearse`. The expected figures are worked out by hand, in the comments."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import ray
import yaml
from click.testing import CliRunner

from ray_fallback_provider.cli.main import main
from ray_fallback_provider.simulation.rehearsal.inputs import load
from ray_fallback_provider.simulation.rehearsal.play import rehearse
from ray_fallback_provider.simulation.scenario import Scenario
from tests.situations.support import LARGE, ON_DEMAND, SMALL, SPOT, A, B, C, cluster, node_type, stock

EXAMPLES = Path(__file__).parents[2] / "cluster_configs"
PRICES = {"m5.large": 1, LARGE: 30}
UNPRICED = {"gpu": node_type("zz9.large", resources={"CPU": 1, "GPU": 1})}
GANG = {"gang": "2x{GPU: 8}", "run_seconds": 3600}
TASK = {"tasks": "{GPU: 1}", "run_seconds": 60}


def large(**keys):
    return cluster({"gpu": LARGE}, prices=PRICES, idle_timeout_minutes=1, **keys)


@pytest.fixture
def run(tmp_path):
    def run(config, scenario, *options):
        paths = []
        for name, data in (("cluster.yaml", config), ("scenario.yaml", scenario)):
            paths.append(data if isinstance(data, Path) else tmp_path / name)
            if not isinstance(data, Path):
                paths[-1].write_text(data if isinstance(data, str) else yaml.safe_dump(data, sort_keys=False))
        return CliRunner().invoke(main, ["rehearse", *map(str, (*paths, *options))], catch_exceptions=False)

    return run


@pytest.fixture
def played(run):
    def played(config, scenario, *options, status=0):
        result = run(config, {"boot_seconds": 30, "call_seconds": 0, **scenario}, "--json", *options)
        assert (result.exit_code, result.stderr) == (status, ""), result.output
        return json.loads(result.stdout)

    return played


def workers(outcome, *keys):
    return sorted(tuple(node[key] for key in keys) for node in outcome["nodes"] if not node["is_head"])


def test_the_figures_of_a_fallback(played):
    outcome = played(large(), {"capacity": stock(LARGE, 0, 1), "workload": [{**GANG, "same_zone": True}]})
    assert workers(outcome, "zone") == [(C,), (C,)]
    assert (outcome["seconds_to_capacity"], outcome["launch_calls"]) == (30, 3)
    assert outcome["work"][0]["finished_at"] == 3630
    # Each node boots for 30 s, works for an hour and idles for a minute; Ray takes a few rounds to remove it.
    seconds = outcome["seconds"]
    assert 3690 <= seconds <= 3710
    assert outcome["usd"] == pytest.approx((2 * 30 + 1) * seconds / 3600, abs=0.1)
    assert outcome["gpu_hours"] - outcome["idle_gpu_hours"] == pytest.approx(16, abs=0.001)
    assert outcome["idle_gpu_hours"] == pytest.approx(16 * (seconds - 3600) / 3600, abs=0.03)


@pytest.mark.parametrize(("stated", "seconds"), [(None, 40), (20, 90)])
def test_calls_take_time_and_an_assumed_time_is_named(played, stated, seconds):
    outcome = played(large(), {"call_seconds": stated, "capacity": stock(LARGE, 0, 0), "workload": [TASK]})
    # Three calls, of 3 s each unless stated, and the boot, up to the next round.
    assert outcome["seconds_to_capacity"] == seconds
    assert any("3 s on AWS" in note for note in outcome["notes"]) == (stated is None)


def test_a_quota_counts_vcpus_and_ends_on_time(played):
    quotas = [{"family": "p", "vcpus": 191, "until_seconds": 100}]  # one node has 96
    outcome = played(large(zones=[A]), {"quotas": quotas, "workload": [{**GANG, "run_seconds": 60}]})
    assert outcome["seconds_to_capacity"] > 100
    assert any("quota" in event["message"] for event in outcome["events"] if event["kind"] == "refusal")


def test_replicas_keep_to_their_limit_for_a_node(played):
    work = {"replicas": "4x{GPU: 1}", "max_replicas_per_node": 2, "run_seconds": 60}
    assert len(workers(played(large(), {"workload": [work]}), "zone")) == 2


def test_work_waits_out_an_outage_that_would_have_stopped_the_head(played):
    scenario = {"capacity": [{"until_seconds": 400}], "workload": [{**TASK, "after_seconds": 100}]}
    outcome = played(large(), scenario)
    # Refused at 100 s and at 280 s, since a stockout is believed for three minutes. Launched at 460 s.
    assert outcome["seconds_to_capacity"] == 460 + 30 - 100
    assert outcome["gpu_hours"] - outcome["idle_gpu_hours"] == pytest.approx(1 / 60, abs=0.001)


def test_the_parts_of_a_gang_that_fell_short_are_paid_for(played):
    scenario = {"capacity": stock(LARGE, 1, 0, 0), "workload": [GANG]}
    outcome = played(large(gang_hold_seconds=60), scenario, "--hours", 0.04, status=1)
    assert outcome["ending"] == "time_limit"
    assert outcome["seconds_to_capacity"] is None
    assert outcome["idle_gpu_hours"] == outcome["gpu_hours"] == pytest.approx(8 / 60, abs=0.012)


@pytest.mark.slow
def test_a_gang_that_loses_a_node_idles_the_rest_and_starts_over(played):
    faults = [{"kind": "interrupt", "after_seconds": 1000, "seconds": 0, "times": 1}]
    outcome = played(large(pools=[SPOT]), {"faults": faults, "workload": [GANG]})
    (work,) = outcome["work"]
    assert (work["seconds_to_capacity"], work["lost"], work["seconds_waiting"]) == (30, 1, 60)
    assert work["finished_at"] == 1030 + 3600
    assert outcome["gpu_hours"] - outcome["idle_gpu_hours"] == pytest.approx(16 * 4570 / 3600, abs=0.001)


@pytest.mark.slow
def test_work_that_cannot_run_fails_with_the_reason(run):
    workload = [TASK, {**GANG, "selector": {"ray.io/availability-zone": "us-east-1z"}}, GANG]
    result = run(large(max_gpus=8), {"workload": workload})
    assert result.exit_code == 1
    assert "Time to capacity: never" in result.stdout
    reasons = [line for line in result.stdout.splitlines() if line.startswith("- gang")]
    assert ["us-east-1z" in reasons[0], "max_gpus" in reasons[1]] == [True, True]
    assert "\x1b" not in result.stdout


@pytest.mark.slow
def test_a_pool_whose_nodes_never_join_is_waited_out_however_long_that_takes(played):
    config = large(pools=[SPOT, ON_DEMAND], join_timeout_seconds=500, zones=[A], max_failed_joins=None)
    faults = [{"kind": "never_join", "times": 6}]
    outcome = played(config, {"faults": faults, "workload": [TASK]})
    assert outcome["seconds_to_capacity"] > 3600 + 30


def test_an_unknown_price_is_never_counted_as_free(run):
    config = cluster(UNPRICED, prices={"m5.large": 1}, idle_timeout_minutes=1)
    assert "Cost:             at least $0.0" in run(config, {"boot_seconds": 5, "workload": [TASK]}).stdout


OUTAGE = {"capacity": stock(LARGE, 0), "workload": [{**TASK, "name": "it"}]}
REFUSED, LAUNCHED = {"zone": A, "outcome": "stockout"}, {"zone": B, "outcome": "launched"}


def test_all_that_is_expected_holds_at_its_ceiling(played):
    expect = {"attempts": [REFUSED, LAUNCHED], "seconds_to_capacity": "30s", "launch_calls": 2, "usd": 2}
    outcome = played(large(), {**OUTAGE, "expect": {**expect, "ran_in": {"it": f"{C}, {B} on-demand"}}})
    assert [(a["zone"], a["instance_type"]) for a in outcome["attempts"]] == [(A, LARGE), (B, LARGE)]
    assert workers(outcome, "instance_type") == [(LARGE,)]


@pytest.mark.parametrize(
    ("expect", "words"),
    [
        ({"attempts": [LAUNCHED, REFUSED]}, f"{A} stockout <- not found after those above {B} launched"),
        ({"seconds_to_capacity": {"it": 29}}, "seconds_to_capacity of it at most 29 s 30 s"),
        ({"usd": 0.5}, "usd at most $0.50 $1."),
        ({"launch_calls": 1}, "launch_calls at most 1 2"),
        ({"ran_in": "spot"}, f"ran_in of it spot {B} on-demand, on {LARGE} A100"),
        ({"finished": False}, "finished false true"),
    ],
)
def test_a_miss_fails_with_expected_beside_got(run, expect, words):
    result = run(large(), {**OUTAGE, "boot_seconds": 30, "call_seconds": 0, "expect": expect})
    assert result.exit_code == 1
    assert words in " ".join(result.stdout.partition("Not as the scenario expects")[2].split())


def test_work_may_be_expected_not_to_finish(played):
    scenario = {"capacity": [{}], "workload": [TASK], "expect": {"finished": False}}
    assert played(large(), scenario, "--hours", 0.01)["ending"] == "time_limit"


def test_an_unknown_price_meets_no_ceiling(played):
    config = cluster(UNPRICED, idle_timeout_minutes=1)
    (miss,) = played(config, {"workload": [TASK], "expect": {"usd": 1000}}, status=1)["misses"]
    assert "unknown" in miss["got"]


def test_all_events_are_listed_on_request(run):
    few, every = (run(large(), OUTAGE, *flags).stdout for flags in ([], ["--all-events"]))
    assert ["has joined" in few, "has joined" in every, "stockout: 1 x gpu" in every] == [False, True, True]


@pytest.mark.slow
def test_files_are_compared_in_one_table_with_a_stock_one(run, tmp_path):
    theirs = large()
    theirs["provider"] = {"type": "aws", "region": "us-east-1", "availability_zone": f"{A},{B},{C}"}
    (tmp_path / "stock.yaml").write_text(yaml.safe_dump(theirs))
    scenario = {"capacity": stock(LARGE, 1, 2), "workload": [{**GANG, "same_zone": True, "run_seconds": 60}]}
    result = run(large(), scenario, "--compare", tmp_path / "stock.yaml", "--hours", 0.2)
    assert result.exit_code == 0
    header, ours, other = result.stdout.splitlines()[:3]
    assert header.split()[:2] == ["File", "Ending"] and ours.split()[1] == "finished"
    assert "stock.yaml" in other and "model of its provider" in result.stdout


UNMATCHED = [
    ({"capacity": [{"zone": "us-east-1d"}]}, "capacity[0].zone", f"{A}, {B}, {C}"),
    ({"capacity": [{"instance_type": "p4d.24xlage"}]}, "capacity[0].instance_type", LARGE),
    ({"capacity": [{"market": "spot"}]}, "capacity[0].market", "on-demand"),
    ({"capacity": [{"zone": A}, {"zone": A, "count": 2}]}, "capacity[1]", "first entry"),
    ({"faults": [{"kind": "outage", "region": "us-west-2"}]}, "faults[0].region", "us-east-1"),
    ({"faults": [{"kind": "outage", "cloud": "gcp"}]}, "faults[0].cloud", "aws"),
    ({"faults": [{"kind": "interrupt"}]}, "faults[0]", "only spot"),
    ({"faults": [{"kind": "list_error", "zone": A}]}, "faults[0]", "whole region"),
    ({"quotas": [{"family": "g", "vcpus": 8}]}, "quotas[0].family", "no quota family"),
    ({"quotas": [{"instance_type": "m5.large", "gpus": 8}]}, "quotas[0]", "limits none"),
    ({"subnets": [{"id": "subnet-1", "zone": A}]}, "subnets[0].id", "no subnet"),
    ({"slurm": {"partitions": {"gpu": {}}}}, "slurm.partitions.gpu", "no partition"),
    (
        {"reservations": [{"id": "cr-1", "zone": A, "instance_type": LARGE, "count": 1}]},
        "reservations[0].id",
        "no reservation",
    ),
]
BAD_WORK = [
    ({"workload": []}, "workload", "no work"),
    ({"workload": [{}]}, "workload[0]", "one of"),
    ({"workload": [{**GANG, **TASK}]}, "workload[0]", "one of"),
    ({"workload": [{**TASK, "same_zone": True}]}, "workload[0]", "only a gang"),
    ({"workload": [{**TASK, "max_replicas_per_node": 1}]}, "workload[0]", "only `replicas`"),
    ({"workload": [{"gang": "4 GPUs"}]}, "workload[0].gang", "Write it like"),
    ({"workload": [{"tasks": {"GPU": 1}}]}, "workload[0].tasks", "quotes"),
    ({"workload": [{**TASK, "selector": {"zone": "a b"}}]}, "workload[0].selector", "key=in(a,b)"),
    ({"workload": [{"tasks": "1000000x{CPU: 1}"}]}, "workload", "10,000"),
]


@pytest.mark.parametrize(("scenario", "key", "words"), UNMATCHED + BAD_WORK)
def test_a_scenario_that_would_rehearse_nothing_is_refused(run, scenario, key, words):
    result = run(large(), {"workload": [TASK], **scenario})
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert "scenario.yaml:" in line and f" {key}: " in line and words in line


def test_an_unmatched_entry_can_be_allowed_and_is_then_noted(played):
    outcome = played(large(), {"capacity": [{"cloud": "gcp"}], "workload": [TASK]}, "--allow-unmatched")
    assert "the cluster has no cloud `gcp`" in outcome["notes"][0]


def test_a_bad_cluster_file_is_refused_with_its_line(run):
    result = run(large(max_gpu=8), {"workload": [TASK]}, "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.exit_code, problem["key"], problem["line"] > 1) == (2, "provider.max_gpu", True)


def test_files_that_only_a_real_launch_needs_may_be_missing(played):
    auth = {"ssh_user": "ubuntu", "ssh_private_key": "/nowhere/key.pem"}
    docker = {"image": "rayproject/ray", "container_name": "ray"}
    config = {**large(), "auth": auth, "docker": docker, "file_mounts": {"/data": "/nowhere/data"}}
    assert played(config, {"workload": [TASK]})["ending"] == "finished"


def test_the_picture_shows_the_wait_to_scale_and_keeps_names_as_text(played, tmp_path):
    name = "</text><script>\x07&"
    outcome = played(large(), {"workload": [{**TASK, "name": name}]}, "--svg", tmp_path / "out.svg")
    svg = ElementTree.parse(tmp_path / "out.svg")
    assert "</text><script> &" in [text.text for text in svg.iterfind(".//{*}text")]
    widths = {
        box[0].text.rpartition(": ")[2]: float(box.get("width")) for box in svg.iterfind("{*}rect[{*}title]")
    }
    assert outcome["seconds_to_capacity"] == 30
    assert widths["running from 30s to 1m 30s"] == pytest.approx(
        2 * widths["waiting from 0s to 30s"], abs=0.2
    )


@pytest.mark.parametrize("target", ["cluster.yaml", "missing/out.svg"])
def test_the_picture_needs_a_place_of_its_own(run, tmp_path, target):
    result = run(large(), {"workload": [TASK]}, "--svg", tmp_path / target)
    assert (result.exit_code, "--svg" in result.stderr) == (2, True)
    assert "cluster_name" in (tmp_path / "cluster.yaml").read_text()


@pytest.mark.slow
def test_gce_falls_back_to_its_second_region(played):
    scenario = {"capacity": [{"region": "us-central1"}], "workload": [GANG]}
    outcome = played(EXAMPLES / "gce.yaml", scenario)
    assert workers(outcome, "pool", "zone") == [("oregon", "us-west1-a")] * 2
    assert outcome["seconds_to_capacity"] == 120 + 30  # the spot pool's wait_seconds, and a boot


BUSY = {"partitions": {"fast": {"nodes": 2, "gpus": 8, "busy": True}, "slow": {"nodes": 2, "gpus": 8}}}


@pytest.mark.slow
def test_slurm_moves_on_to_the_second_queue(played):
    outcome = played(EXAMPLES / "slurm.yaml", {"slurm": BUSY, "workload": [GANG]})
    assert workers(outcome, "zone") == [("slow",)] * 2
    assert 60 + 30 <= outcome["seconds_to_capacity"] <= 60 + 30 + 10


@pytest.mark.slow
def test_work_that_outlasts_a_slurm_job_never_finishes(played):
    scenario = {"slurm": BUSY, "workload": [{**GANG, "run_seconds": 20 * 3600}]}  # `slow` gives 12 hours
    outcome = played(EXAMPLES / "slurm.yaml", scenario, status=1)
    assert (outcome["ending"], outcome["seconds"]) == ("head_ended", 48 * 3600)
    assert outcome["work"][0]["lost"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "markets"), [("replicas", ["on-demand", "spot"]), ("tasks", ["on-demand"])])
def test_replicas_go_back_to_spot_with_no_gap_and_tasks_are_left_to_finish(played, kind, markets):
    config = cluster({"gpu": SMALL}, pools=[SPOT, ON_DEMAND], return_after_minutes=5)
    scenario = {"capacity": [{"market": "spot", "until_seconds": 100}], "workload": [{kind: "{GPU: 1}"}]}
    (work,) = played(config, scenario)["work"]
    assert work["ran_in"] == [f"{A} {market}" for market in markets]
    assert (work["seconds_waiting"], work["finished_at"]) == (30, 630)


def test_spares_are_not_billed_long_after_the_work():
    config = cluster({"gpu": SMALL}, spares="1x{GPU: 1}", idle_timeout_minutes=1)
    outcome = rehearse(load(config, Scenario(workload=[TASK])), 86400)
    (work,) = outcome.work.values()
    assert outcome.finished and 60 <= outcome.seconds - work.finished_at <= 120


def test_the_budget_is_told_of_on_time_though_rounds_are_skipped():
    outcome = rehearse(load(large(max_usd_per_month=50), Scenario(workload=[GANG])), 86400)
    told = [event.message for event in outcome.events if "max_usd_per_month" in event.message]
    assert [text.split("$")[1][:3] for text in told] == ["40.", "50."]


_WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["moto", "google.cloud.compute_v1", "matplotlib"]))
from ray_fallback_provider.cli.main import main
main()
"""


@pytest.mark.slow
def test_rays_own_example_is_rehearsed_with_no_extra_and_leaves_nothing_at_home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    theirs = Path(ray.__file__).parent / "autoscaler" / "aws" / "defaults.yaml"
    assert CliRunner().invoke(main, ["convert", str(theirs), "--output", "cluster.yaml"]).exit_code == 0
    Path("outage.yaml").write_text('capacity: [{zone: us-west-2a}]\nworkload: [{tasks: "6x{CPU: 1}"}]\n')
    arguments = ["rehearse", "cluster.yaml", "outage.yaml", "--svg", "out.svg"]
    result = subprocess.run(
        [sys.executable, "-c", _WITHOUT_EXTRAS, *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "Launched 2 nodes of ray.worker.default in us-west-2b" in result.stdout
    assert list(home.iterdir()) == []
