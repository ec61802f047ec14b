import pytest

from tests.backends.slurm.helpers import Cluster, cancel_all, private_slurm

PARTITIONS = {
    "free": {"nodes": 3, "gpus": 4},
    "full": {"nodes": 1, "gpus": 4, "busy": True},
    "brief": {"cpus": 4, "max_minutes": 10},
    "down": {"state": "down"},
    "drained": {"state": "drain"},
}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with private_slurm(PARTITIONS, tmp_path_factory.mktemp("slurm"), message_timeout=3) as slurm:
        yield slurm


@pytest.fixture
def cluster(slurm):
    yield Cluster()
    cancel_all(slurm)
