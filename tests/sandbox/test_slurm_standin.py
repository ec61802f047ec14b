"""The private Slurm itself."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from ray_fallback_provider.backends.slurm.settings import Slurm
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.sandbox.slurm import standin
from ray_fallback_provider.sandbox.slurm.fitting import fit_to_private_slurm
from tests.backends.slurm.helpers import Cluster, config_of, private_slurm, require_slurm

ROOT = Path(__file__).parents[2]


def test_missing_packages_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(standin, "find_program", lambda name: name == "rsync")
    with pytest.raises(ConfigError, match=r"apt-get install munge slurm-wlm$"):
        standin.SlurmStandIn(Slurm(partitions={"a": {}}), tmp_path).start()
    assert os.listdir(tmp_path) == []


def test_a_name_that_slurm_keeps_for_itself_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"^slurm\.partitions\.default"):
        standin.SlurmStandIn(Slurm(partitions={"default": {}}), tmp_path)


def test_a_production_file_is_fitted_to_it():
    config = config_of({"gres": "gpu:a100:8,scratch:1", "reservation": "ours", "mem": "1G"}, constraint="ib")
    config["available_node_types"] |= {"bad": {"node_config": {"sbatch": {"gres": 8}}}, "worse": None}
    fit_to_private_slurm(config)
    assert config["provider"]["pools"] == [{"name": "pool", "cloud": "slurm"}]
    assert config["available_node_types"] == {
        "node": {
            "node_config": {"sbatch": {"gres": "gpu:8", "mem": "1G"}},
            "resources": {"accelerator_type:A100": 1},
        },
        "bad": {"node_config": {"sbatch": {"gres": 8}}},
        "worse": None,
    }


def run_and_look(folder):
    """Run a gang of GPU nodes, and check where Slurm listens and what it leaves."""
    before = set(psutil.Process().children(recursive=True))
    partitions = {"a": {"nodes": 2, "gpus": 2}, "b": {"busy": True, "max_minutes": 1, "state": "drain"}}
    with private_slurm(partitions, folder) as slurm:
        assert slurm.run("squeue", "-h", "-o%P %T %l").split() == ["b", "RUNNING", "UNLIMITED"]
        cluster = Cluster()
        nodes = cluster.start("a", {"gres": "gpu:2"}, count=2, whole=True)
        devices, temp = cluster.output(nodes[1], "echo $CUDA_VISIBLE_DEVICES $RAY_TMPDIR").split()
        assert devices == "0,1"
        own = slurm.folder
        processes = set(psutil.Process().children(recursive=True)) - before
        pids = {process.pid for process in processes}
        listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids]
        assert len(listening) >= 4 and all(address.startswith("127.") for address in listening), listening
    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert not own.exists() and not os.path.exists(temp)


@pytest.mark.slow
def test_it_listens_on_loopback_and_leaves_nothing_behind(tmp_path):
    run_and_look(tmp_path / ("long " * 30))


@pytest.mark.extra
@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user on a renamed host")
@pytest.mark.parametrize("host", ["localhost", "192.0.2.1"])
def test_it_needs_no_root_even_where_the_hosts_name_is_not_loopback(host):
    require_slurm()
    python = f"/usr/bin/python3.{sys.version_info.minor}"  # root's own may be out of other users' reach
    if not os.path.exists(python):
        pytest.skip(f"needs {python}")
    code = f"""
import os, pathlib, socket
from tests.sandbox.test_slurm_standin import run_and_look
socket.sethostname({host!r})
os.setgroups([]); os.setgid(65534); os.setuid(65534)
run_and_look(pathlib.Path.home())
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, 65534, 65534)
        environment = {
            **os.environ,
            "HOME": home,
            "TMPDIR": home,
            "PYTHONPATH": os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")]),
        }
        subprocess.run(["unshare", "--uts", python, "-c", code], env=environment, cwd=ROOT, check=True)
