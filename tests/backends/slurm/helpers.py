"""A private Slurm for tests, and a cluster on it as the launcher would drive it."""

import os
import time
import uuid
from contextlib import contextmanager
from unittest import mock

import pytest

from ray_fallback_provider.backends.base import BootstrapContext, LaunchRequest, State
from ray_fallback_provider.backends.slurm.cloud import SLURM_SITE
from ray_fallback_provider.backends.slurm.compute import SlurmBackend
from ray_fallback_provider.backends.slurm.settings import Slurm
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.parsing import parse_provider
from ray_fallback_provider.config.pools import pools_of
from ray_fallback_provider.sandbox.slurm.standin import SlurmStandIn, missing_packages
from tests.backends.rigs import offerings_of


def require_slurm():
    if missing := missing_packages():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the packages {' '.join(missing)}")


@contextmanager
def private_slurm(partitions, folder, **options):
    require_slurm()
    with (
        SlurmStandIn(Slurm(partitions=partitions), folder, **options) as slurm,
        mock.patch.dict(os.environ, slurm.environment()),
    ):
        yield slurm


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.1)
    return value


def live_jobs(slurm, *filters):
    """Slurm's own word: the partition of each job that waits or runs, by id, but for the fillers."""
    lines = slurm.run("squeue", "-h", "-tPD,R,CF", "-o%i %P %j", *filters).splitlines()
    return {int(row[0]): row[1] for row in map(str.split, lines) if row[2] != "sandbox-busy"}


def cancel_all(slurm):
    def left():
        rows = map(str.split, slurm.run("squeue", "-h", "-o%i %j").splitlines())
        return [job for job, name in rows if name != "sandbox-busy"]

    if jobs := left():
        slurm.run("scancel", *jobs)
    until(lambda: not left())


def config_of(flags, **pool):
    return {
        "provider": {"pools": [{"name": "pool", "cloud": "slurm", **pool}]},
        "available_node_types": {"node": {"node_config": {"sbatch": flags}, "resources": {}}},
    }


class Cluster:
    def __init__(self, name=None, clock=None, **provider):
        self.provider, self.warnings = parse_provider({"cloud": "slurm", **provider}), []
        self.site = pools_of(self.provider)[0].site
        self.name = name or f"test-{uuid.uuid4().hex[:8]}"
        self.clock = clock or Clock()
        self.backend = self.new_backend()

    def new_backend(self):
        return SlurmBackend(self.site, self.provider, self.name, self.clock)

    def groups(self, partition, flags, **pool):
        config = config_of(flags, partition=partition, cluster=self.provider.cluster, **pool)
        provider = parse_provider(config["provider"])
        context = BootstrapContext(config, SLURM_SITE, stock_aws=None, warn=self.warnings.append)
        return provider, self.new_backend().bootstrap_pool(context, pools_of(provider)[0], ["node"])

    def check(self, partition, flags, head_in=None):
        config = config_of(flags, partition=partition) | {"cluster_name": self.name}
        if head_in:
            config["head_node_type"] = "head"
            config["available_node_types"]["head"] = {"node_config": {"sbatch": {}}}
            config["provider"]["pools"][0]["node_types"] = ["node"]
            config["provider"]["pools"].append({"name": "head", "cloud": "slurm", "partition": head_in})
        provider = parse_provider(config["provider"] | {"state_dir": self.provider.state_dir})
        backend = SlurmBackend(self.site, provider, self.name, self.clock)
        return [str(problem) for problem in backend.check(config, pools_of(provider)[0], ["node"])]

    def offering(self, partition, flags=None, **pool):
        provider, groups = self.groups(
            partition, flags or {}, name=(partition or "any").replace(",", "-"), **pool
        )
        return offerings_of(provider, self.site, groups)[0]

    def request(self, offering, count=1, whole=False, kind=tags.WORKER, extra=None):
        token = str(uuid.uuid4())
        own = {tags.CLUSTER: self.name, tags.CLAIM: token, tags.KIND: kind, tags.NODE_TYPE: "node"}
        return LaunchRequest(
            offering, count, whole, token, {**own, tags.POOL: offering.pool.name, **(extra or {})}
        )

    def launch(self, partition, flags=None, **request):
        return self.backend.launch(self.request(self.offering(partition, flags), **request))

    def start(self, partition, flags=None, **request):
        return self.wait(self.launch(partition, flags, **request), State.RUNNING)

    def wait(self, instances, state):
        def arrived():
            found = self.backend.look_up([instance.id for instance in instances])
            assert state is State.GONE or all(instance.live for instance in found), found
            return found if all(instance.state is state for instance in found) else None

        return until(arrived)

    def live(self):
        return [instance for instance in self.backend.list_instances() if instance.live]

    def output(self, instance, command, **options):
        runner = self.backend.command_runner(instance)
        return runner.run(command, with_output=True, **options).decode().strip()
