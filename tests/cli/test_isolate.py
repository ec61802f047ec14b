import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from ray_fallback_provider.cli.isolate import command
from ray_fallback_provider.colocation.processes import is_alive

ISOLATE = [sys.executable, "-m", "ray_fallback_provider", "isolate"]

# Stands in for Ray, to show what `ray.init` is finally called with.
RAY = """
import json, os, types
def is_initialized(): return False
def shutdown(): pass
def init(address=None, **arguments):
    print(json.dumps(dict(arguments, address=address, override=os.environ.get("RAY_OVERRIDE_RESOURCES"))))
    return types.SimpleNamespace(address_info={"gcs_address": "127.0.0.1:40000"})
"""


def isolate(*words, **options):
    return subprocess.run([*ISOLATE, *words], capture_output=True, text=True, **options)


def test_input_output_arguments_and_status_pass_through():
    result = isolate("--", "sh", "-c", 'cat; echo "$@"; exit 7', "sh", "--help", "a  b", input="in\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\n--help a  b\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"), [(["no-such-program"], 127), (["/"], 126), (["sh", "-c", "kill -9 $$"], 137)]
)
def test_failures_give_a_shells_status(words, status):
    assert isolate("--", *words).returncode == status


@pytest.mark.parametrize("size", ["0", "-5", "lots", "1.5G", "4096"])
def test_a_cap_that_cannot_hold_is_refused(size):
    result = CliRunner().invoke(command, ["--max-log-bytes", size, "--", "true"])
    assert result.exit_code == 2 and "--max-log-bytes" in result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TERM", "INT", "USR1", "KILL"])
def test_a_signal_reaches_the_command_and_nothing_is_left(name):
    script = 'trap "exit 42" TERM INT USR1; sleep 600 & echo $! $RAY_TMPDIR; wait'
    with subprocess.Popen(
        [*ISOLATE, "--", "sh", "-c", script],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pid, temp = process.stdout.readline().split()
        left_behind = psutil.Process(int(pid))
        process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.returncode == (-9 if name == "KILL" else 42)
    deadline = time.monotonic() + (30 if name == "KILL" else 0)
    while Path(temp).exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not Path(temp).exists() and not is_alive(left_behind)


def test_ray_init_gets_the_jobs_size_unless_the_script_says_otherwise(tmp_path):
    (tmp_path / "ray.py").write_text(RAY)
    job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "6", "SLURM_MEM_PER_NODE": "300"}
    script = """import ray
ray.init(); ray.init(address="auto"); ray.shutdown()
ray.init("local", num_cpus=1, _temp_dir="/tmp/shared"); ray.shutdown()
ray.init("auto"); ray.init("ray://elsewhere:10001")"""
    environ = os.environ | job | {"RAY_ADDRESS": "somebody-elses:6379"}
    result = isolate("--", sys.executable, "-c", script, cwd=tmp_path, env=environ, check=True)
    plain, joined, local, auto, remote = map(json.loads, result.stdout.splitlines())

    assert (plain["address"], plain["num_cpus"], plain["num_gpus"]) == ("local", 6, 0)
    assert plain["_memory"] + plain["object_store_memory"] == 300 << 20
    assert joined["address"] == "127.0.0.1:40000"
    assert (local["num_cpus"], local["override"], local["_temp_dir"]) == (1, None, plain["_temp_dir"])
    assert auto == plain
    assert remote["address"] == "ray://elsewhere:10001"


@pytest.mark.slow
def test_logs_can_be_kept(tmp_path):
    script = 'cd "$RAY_TMPDIR"; umask 0; mkdir -p ray/session_1/logs; echo why >ray/session_1/logs/raylet.err'
    isolate("--keep-logs", tmp_path / "kept", "--", "sh", "-c", script, check=True)
    assert (tmp_path / "kept" / "session_1" / "raylet.err").read_text() == "why\n"
    assert (tmp_path / "kept" / "session_1").stat().st_mode & 0o777 == 0o755
