import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from ray_fallback_provider.backends.slurm.jobs import node_id
from ray_fallback_provider.sandbox.slurm.standin import is_node
from tests.backends.rigs import Rig
from tests.backends.slurm.helpers import Cluster, cancel_all, private_slurm

MARKS = [pytest.mark.slow]


class SlurmRig(Rig):
    # A queue waits where a cloud refuses. Slurm's own tests cover that, and submissions that time out.
    lacks = frozenset(
        {"refuse", "restart", "spot", "throttle", "server_error", "lost_reply"}
        | {"list_error", "expired_credentials", "list_lag", "die_pending"}
    )

    def __init__(self, slurm):
        self.slurm = slurm
        self.down = False

    def backend(self, cluster):
        return Cluster(cluster).backend

    def offering(self, cluster, market="on-demand"):
        return Cluster(cluster).offering("gpu", {"gres": "gpu:1"})

    def live(self):
        """Slurm knows jobs, not nodes: a task that has come and gone again is told by its process."""
        rows = [row.split() for row in self.slurm.run("squeue", "-h", "-tPD,R", "-o%i %C %Z").splitlines()]
        running = {self._node_of(process) for process in psutil.Process().children(recursive=True)}
        return {
            node
            for job, tasks, folder in rows
            for node in (node_id(int(job), rank) for rank in range(int(tasks)))
            if node in running or not Path(folder, f"{node}.address").exists()
        }

    @staticmethod
    def _node_of(process):
        with suppress(psutil.Error, KeyError):
            environ = process.environ()
            return (
                node_id(int(environ["SLURM_JOB_ID"]), int(environ["SLURM_PROCID"]))
                if is_node(process)
                else None
            )

    def wait(self):
        time.sleep(0.2)

    def fault(self, kind, **details):
        self.slurm.stop_controller()
        self.down = True

    def reset(self):
        if self.down:
            self.slurm.start_controller()
            self.down = False
        cancel_all(self.slurm)


@contextmanager
def rig(folder):
    with private_slurm({"gpu": {"gpus": 4}}, folder, message_timeout=3) as slurm:
        yield SlurmRig(slurm)
