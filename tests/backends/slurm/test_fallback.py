"""Ray's real autoscaler and our provider, on a real Slurm. The raylets are simulated."""

import os
import time
import uuid
from contextlib import ExitStack

import pytest

from ray_fallback_provider.backends.slurm import backend, commands
from ray_fallback_provider.backends.slurm.jobs import job_id_of
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config import labels
from ray_fallback_provider.launching import runtime
from ray_fallback_provider.ray_bridge import driver
from ray_fallback_provider.sandbox.clouds import local_clouds
from ray_fallback_provider.sandbox.simulation.cluster import RayCluster
from ray_fallback_provider.sandbox.simulation.gcs import Gcs
from tests.backends.slurm.helpers import cancel_all, live_jobs, private_slurm, until

pytestmark = pytest.mark.slow

PARTITIONS = {
    "login": {},
    "p1": {"gpus": 2, "busy": True},
    "p2": {"gpus": 2},
    "down": {"gpus": 2, "state": "down"},
}


class FastClock(Clock):
    """Slurm takes real time to start a job, so this clock runs by itself, but 20 times too fast."""

    def __init__(self):
        self._began = time.time()

    def now(self):
        return self._began + (time.time() - self._began) * 20

    def sleep(self, seconds):
        time.sleep(seconds / 20)


class Lab:
    def __init__(self, slurm, clock):
        self.slurm, self.clock, self.ray = slurm, clock, RayCluster(clock)

    def up(self, *partitions, wait_seconds=10, head_in=("login",), then_ec2=False, **worker_flags):
        pools = [
            {"name": f"{kind}-{name}", "cloud": "slurm", "partition": name, "node_types": [kind]}
            | {"wait_seconds": wait_seconds}
            for kind, names in (("head", head_in), ("gpu", partitions))
            for name in names
        ]
        written = {
            "cluster_name": f"lab-{uuid.uuid4().hex[:8]}",
            "max_workers": 4,
            "provider": {
                "type": "external",
                "module": "ray_fallback_provider.FallbackNodeProvider",
                "pools": pools,
            },
            "head_node_type": "head",
            "available_node_types": {
                "head": {"node_config": {"sbatch": {"mem": "1G", "time": "1:00:00"}}, "resources": {}},
                "gpu": {"node_config": {"sbatch": {"gres": "gpu:1", **worker_flags}}, "resources": {}},
            },
            **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
        }
        if then_ec2:
            pools.append({"name": "aws", "cloud": "aws", "region": "eu-west-1"})
            ec2 = {"InstanceType": "g5.xlarge", "ImageId": "ami-0abc"}
            written["available_node_types"]["ec2"] = {"node_config": ec2, "resources": {}}
        self.config = driver.bootstrap(written)
        self.provider = driver.new_provider(self.config)
        driver.launch_head(self.provider, self.config)
        self.head = driver.head_of(self.provider)
        self._join(self.head, "head")
        self.driver = driver.Driver(driver.ConfigFile(self.config), Gcs(self.ray), self._join, None, None)
        self.provider = self.driver.provider

    def _join(self, node, node_type):
        until(lambda: self.provider.is_running(node))
        resources = self.config["available_node_types"][node_type]["resources"]
        self.ray.join(
            node, node_type, "127.0.0.1", resources, self.provider.labels_of(node), node == self.head
        )

    def round(self):
        self.ray.step()
        assert self.driver.round() is not None
        assert self.provider.wait_idle()

    def until(self, condition):
        return until(lambda: self.round() or condition())

    def run(self, seconds):
        end = self.clock.now() + seconds
        self.until(lambda: self.clock.now() >= end)

    def workers(self):
        return {job: name for job, name in live_jobs(self.slurm).items() if job != job_id_of(self.head)}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with private_slurm(PARTITIONS, tmp_path_factory.mktemp("slurm"), message_timeout=3) as slurm:
        yield slurm


@pytest.fixture
def lab(slurm):
    clock = FastClock()
    with ExitStack() as stack:
        stack.callback(cancel_all, slurm)
        stack.enter_context(runtime.use(runtime.Runtime(clock=clock)))
        stack.enter_context(driver.rays_timers_on(clock))
        stack.enter_context(driver.rays_console_logged())
        yield Lab(slurm, clock)


@pytest.fixture
def ec2(lab):
    with local_clouds(clock=lab.clock, clouds=["aws"]) as ledger:
        os.environ.update(lab.slurm.environment())
        yield ledger


def test_r24_a_job_that_waits_past_its_limit_moves_to_the_next_partition(lab):
    lab.up("p1", "p2")
    job = lab.ray.tasks({"GPU": 1})
    lab.until(lambda: list(lab.workers().values()) == ["p1"])
    lab.until(lambda: job.running and list(lab.workers().values()) == ["p2"])
    assert job.nodes[0].labels[labels.PARTITION] == "p2"


def test_the_head_and_a_gang_leave_at_once_a_partition_that_cannot_start_them(lab):
    lab.up("down", "p2", head_in=("down", "login"), wait_seconds=86400)
    gang = lab.ray.gang([{"GPU": 1}] * 2)
    lab.until(lambda: gang.running)
    assert sorted(live_jobs(lab.slurm).values()) == ["login", "p2"]


def test_the_head_falls_back_from_a_busy_partition(lab):
    lab.up("p2", head_in=("p1", "login"))
    assert lab.ray.nodes[0].labels[labels.PARTITION] == "login"
    assert list(live_jobs(lab.slurm).values()) == ["login"]


def test_with_no_room_anywhere_we_keep_our_place_in_line(lab):
    lab.slurm.set_busy("p2", True)
    try:
        lab.up("p1", "p2")
        job = lab.ray.tasks({"GPU": 1})
        place = lab.until(lambda: list(lab.workers().values()) == ["p2"] and lab.workers())
        lab.run(100)
        assert lab.workers() == place
    finally:
        lab.slurm.set_busy("p2", False)
    lab.until(lambda: job.running)
    assert lab.workers() == place


def test_a_worker_near_its_time_limit_is_drained_and_replaced(lab, monkeypatch):
    monkeypatch.setattr(backend, "NOTICE_SHARE", 1)  # or the test would have to sit out most of a limit
    lab.up("p2", time=20)
    job = lab.ray.tasks({"GPU": 1}, migrates=True)
    lab.until(lambda: job.running)
    (old,) = lab.workers()
    (raylet,) = job.nodes

    lab.slurm.run("scontrol", "update", f"JobId={old}", "TimeLimit=4")
    lab.until(lambda: raylet.draining or not raylet.alive)
    lab.until(lambda: job.running and job.nodes != [raylet] and old not in lab.workers())
    assert len(lab.workers()) == 1


def test_a_head_near_its_time_limit_takes_its_cloud_workers_down_first(lab, ec2, monkeypatch):
    monkeypatch.setattr(backend, "NOTICE_SHARE", 1)
    lab.up("down", then_ec2=True)
    job = lab.ray.tasks({"GPU": 1})
    lab.until(lambda: job.running)
    (machine,) = ec2.live()

    lab.slurm.run("scontrol", "update", f"JobId={job_id_of(lab.head)}", "TimeLimit=4")
    lab.until(lambda: not machine.live)
    lab.ray.tasks({"GPU": 1})
    lab.run(40)
    assert list(ec2.machines.values()) == [machine]
    assert list(live_jobs(lab.slurm).values()) == ["login"]


def test_a_round_is_one_squeue_with_workers_that_run_and_workers_that_wait(lab, monkeypatch):
    lab.up("p2", wait_seconds=86400)
    jobs = [lab.ray.tasks({"GPU": 1}) for _ in range(4)]
    lab.until(lambda: sum(bool(job.running) for job in jobs) == 2 and len(lab.workers()) == 4)
    lab.run(20)
    called, run = [], commands.run
    monkeypatch.setattr(commands, "run", lambda *argv, **more: called.append(argv[0]) or run(*argv, **more))
    for _ in range(5):
        lab.round()
    assert [name for name in called if name != "sinfo"] == ["squeue"] * 5


def test_while_the_controller_is_down_no_worker_is_lost_or_bought_twice(lab):
    lab.up("p2")
    first = lab.ray.tasks({"GPU": 1})
    lab.until(lambda: first.running)
    before, (raylet,) = lab.workers(), first.nodes

    lab.slurm.stop_controller()
    try:
        second = lab.ray.tasks({"GPU": 1})
        lab.run(120)
        assert len(lab.provider.non_terminated_nodes({})) == 2
    finally:
        lab.slurm.start_controller()

    lab.until(lambda: second.running)
    assert raylet.alive and first.nodes == [raylet]
    assert before.items() < lab.workers().items() and len(lab.workers()) == 2
