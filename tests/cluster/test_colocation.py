"""Real Ray on a shared host: many clusters at once, and logs that would fill the disk."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ray_fallback_provider.colocation.processes import is_alive
from tests.cluster.harness import wait_until

pytestmark = pytest.mark.cluster

MIB = 1 << 20
JOB = {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "3", "SLURM_MEM_PER_NODE": "1024"}

# As fast as Python prints. It stops only so that the test can.
FLOOD = """
import pathlib, sys, ray

def flood():
    for _ in range({size} // 500):
        print("x" * 499)

ray.init(log_to_driver=False)
in_a_worker = ray.remote(flood).remote()
flood()
ray.get(in_a_worker)
pathlib.Path({done!r}).touch()
"""

CRASH_LOOP = """
import os, ray

@ray.remote(max_retries={crashes} - 1)
def crash():
    with open("crashes", "a") as count:
        count.write("x")
    print(("x" * 99 + "\\n") * ({size} // 100), flush=True)
    os._exit(1)

ray.init(address="local", log_to_driver=False)
assert ray.cluster_resources()["CPU"] == 3
try:
    ray.get(crash.remote())
except ray.exceptions.WorkerCrashedError:
    assert ray.get(ray.remote(lambda: 7).remote()) == 7  # Ray outlives the loss of its logs
"""


def bytes_on_disk(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def most_on_disk(cap, script, folder):
    """Run a shell script under `isolate`, and give the most that Ray's folder held meanwhile."""
    words = [sys.executable, "-m", "ray_fallback_provider", "isolate", f"--max-log-bytes={cap}"]
    words += ["--keep-logs=kept", "--", "sh", "-c", f'echo "$RAY_TMPDIR"; ({script}) >output 2>&1']
    most = 0
    with subprocess.Popen(words, cwd=folder, env=os.environ | JOB, stdout=subprocess.PIPE, text=True) as run:
        temp = Path(run.stdout.readline().strip())
        while run.poll() is None:
            most = max(most, bytes_on_disk(temp / "ray"))
            time.sleep(0.02)
    assert run.returncode == 0, (folder / "output").read_text()[-4000:]
    assert not temp.exists()
    return most


@pytest.mark.extra
def test_a_job_whose_driver_and_worker_print_without_end_stays_under_the_cap(tmp_path):
    cap, done = 128 * MIB, tmp_path / "done"
    (tmp_path / "flood.py").write_text(FLOOD.format(size=3 * cap, done=str(done)))
    script = "ray start --head && ray job submit --no-wait -- python flood.py"
    script += " && timeout 200 sh -c 'until [ -e done ]; do sleep 0.2; done'"

    assert cap // 4 < most_on_disk(cap, script, tmp_path) <= cap
    (last_lines,) = tmp_path.glob("kept/*/job-driver-*.trimmed")
    assert last_lines.read_text().startswith("x" * 499 + "\n")


@pytest.mark.extra
def test_a_crash_loop_stays_under_the_cap(tmp_path):
    cap, crashes = 2 * MIB, 20
    # Each log is too small to be rotated or cut, and together they are over the cap.
    (tmp_path / "loop.py").write_text(CRASH_LOOP.format(crashes=crashes, size=cap // 17))

    assert cap // 4 < most_on_disk(cap, "python loop.py", tmp_path) <= cap
    assert len((tmp_path / "crashes").read_text()) == crashes


@pytest.mark.extra
@pytest.mark.parametrize("start", ["", "ray start --head && "])
def test_a_start_that_ray_gives_up_on_is_tried_again(start):
    driver = "import ray; ray.init(); print(ray.get(ray.remote(lambda: 7).remote()), len(ray.nodes()))"
    words = [sys.executable, "-m", "ray_fallback_provider", "isolate", "--"]
    words += ["sh", "-c", f"{start}python -c '{driver}'"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=os.environ | JOB, **pipes) as run:

        def named(name):
            with suppress(psutil.Error):
                return [p for p in psutil.Process(run.pid).children(recursive=True) if p.name() == name]

        (raylet,) = wait_until(lambda: named("raylet"), "the raylet")
        raylet.suspend()  # as on a host that is too busy to run it
        (first_gcs,) = wait_until(lambda: named("gcs_server"), "the GCS")
        wait_until(lambda: not is_alive(first_gcs) and not is_alive(raylet), "the first try to be cleared")
        output, errors = run.communicate()
    assert run.returncode == 0, errors
    assert "Trying again" in errors and output.splitlines()[-1] == "7 1"


def test_four_clusters_that_start_at_once_run_their_tasks_and_see_only_their_own_nodes():
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the benchmark needs namespaces")
    benchmark = Path(__file__).parents[2] / "benchmarks" / "colocation.py"
    run = subprocess.run([sys.executable, benchmark, "isolate=4", "--json"], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    (result,) = json.loads(run.stdout)
    assert (result["clusters"], result["succeeded"]) == (4, 4)
