"""Starts and stops a private Slurm: munged, slurmctld, and one slurmd for each host."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from ray_fallback_provider.backends.slurm import agent
from ray_fallback_provider.backends.slurm.client import outside_any_job
from ray_fallback_provider.backends.slurm.settings import Slurm
from ray_fallback_provider.colocation import processes
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.sandbox.slurm import conf, loopback

_PACKAGES = {
    "munged": "munge",
    **dict.fromkeys(("slurmctld", "slurmd", "sbatch", "srun", "squeue", "sinfo", "scontrol"), "slurm-wlm"),
    "rsync": "rsync",
}
_FOLDER_CHARS = 60  # sockets live in it, and their paths end at 107 bytes
_START_SECONDS = 60
_OBJECT_STORE_BYTES = 200 << 20  # its hosts do not have the memory that they claim
_FILLER = "sandbox-busy"


def find_program(name: str) -> str | None:
    """Daemons are in sbin, which an ordinary user's PATH lacks."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin:/sbin")


def missing_packages() -> list[str]:
    return sorted({package for name, package in _PACKAGES.items() if not find_program(name)})


class SlurmStandIn:
    """A private real Slurm. It runs as the calling user, and shares nothing with the machine's own."""

    def __init__(
        self, slurm: Slurm, folder: Path, message_timeout: int = 10, site: conf.SiteProfile | None = None
    ) -> None:
        self._site = site or conf.SiteProfile()
        self.slurm = slurm
        self._parent = folder
        self._message_timeout = message_timeout
        self._daemons: dict[str, subprocess.Popen] = {}
        self._folder: Path | None = None
        self._hosts = conf.hosts_of(slurm)

    def __enter__(self) -> "SlurmStandIn":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def folder(self) -> Path:
        assert self._folder, "it has not been started"
        return self._folder

    def environment(self) -> dict[str, str]:
        variables = {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            agent.STORE_VARIABLE: str(_OBJECT_STORE_BYTES),
        }
        if (self.folder / "bin").exists():
            variables["PATH"] = f"{self.folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        return variables

    def start(self) -> None:
        if missing := missing_packages():
            raise ConfigError.at(
                ("slurm",),
                "a private Slurm needs programs that this machine lacks",
                f"On Debian or Ubuntu: sudo apt-get install {' '.join(missing)}",
            )
        plain = str(self._parent).isascii() and all(c.isalnum() or c in "/_.-" for c in str(self._parent))
        plain &= not self._site.ordinary_user  # who may not enter a private folder
        parent = self._parent if plain and len(str(self._parent)) < _FOLDER_CHARS else Path("/tmp")
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=parent)).resolve()
        try:
            self._start()
        except BaseException:
            self.stop()
            raise

    def _start(self) -> None:
        folder = self.folder
        try:
            self._address, self._prefix = loopback.prepare(folder)
        except loopback.NoLoopback as error:
            raise ConfigError.at(("slurm",), *error.args) from None
        ports = _free_ports(self._address, ["slurmctld", *(host.name for host in self._hosts)])
        conf.write_conf(folder, self.slurm, self._address, ports, self._message_timeout, self._site)
        self._controller_port = ports["slurmctld"]
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        # --force, since munged wants a folder that everyone can enter.
        self._spawn(
            "munged", "munged", "-F", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items())
        )
        self._wait("munged", (folder / "munge.sock").exists)
        self.start_controller()
        for host in self._hosts:
            self._spawn(host.name, "slurmd", "-D", "-N", host.name)
        self._wait("the hosts", lambda: set(self.run("sinfo", "-hN", "-o%t").split()) == {"idle"})
        if self._site.ordinary_user:
            self._ask_as_nobody()
        for name, partition in self.slurm.partitions.items():
            if partition.busy:
                self.set_busy(name, True)
            if partition.state != "up":
                self.set_state(name, partition.state)

    def _ask_as_nobody(self) -> None:
        """Slurm hides nothing from the user who runs it, so `PrivateData` needs another."""
        self.folder.chmod(0o755)
        (self.folder / "bin").mkdir(exist_ok=True)
        for name, pattern in (("sinfo", "*"), ("scontrol", "*show*")):
            real = f'{find_program(name)} "$@"'
            as_nobody = f"exec setpriv --reuid=65534 --regid=65534 --clear-groups {real}"
            (self.folder / "bin" / name).write_text(
                f'#!/bin/sh\ncase "$*" in {pattern}) {as_nobody};; esac\nexec {real}\n'
            )
            (self.folder / "bin" / name).chmod(0o755)

    def start_controller(self) -> None:
        self._spawn("slurmctld", "slurmctld", "-D", "-i", "-R")
        self._wait("slurmctld", self._controller_listens)

    def stop_controller(self) -> None:
        """Jobs go on running, and are there again after `start_controller`."""
        controller = self._daemons.pop("slurmctld")
        controller.terminate()
        controller.wait()

    @property
    def controller(self) -> psutil.Process:
        return psutil.Process(self._daemons["slurmctld"].pid)

    def set_state(self, partition: str, state: str) -> None:
        self.run("scontrol", "update", f"PartitionName={partition}", f"State={state.upper()}")

    def set_busy(self, partition: str, busy: bool) -> None:
        """Fill every host of an idle partition with a job that has no time limit, or free them again."""

        def states() -> list[str]:
            return self.run("squeue", "-h", "-p", partition, "-n", _FILLER, "-o%T").split()

        if not busy:
            self.run("scancel", "-p", partition, "-n", _FILLER)
            self._wait(f"partition {partition}", lambda: not states())
            return
        spec = self.slurm.partitions[partition]
        job = self.run(
            *("sbatch", "--parsable", "-p", partition, "-J", _FILLER, f"--nodes={spec.nodes}", "--exclusive"),
            *("--mem=0", "--chdir=/", "--output=/dev/null", "--wrap=exec sleep 2147483647"),
        ).strip()
        self._wait(f"partition {partition}", lambda: set(states()) == {"RUNNING"})
        if spec.max_minutes:
            self.run("scontrol", "update", f"JobId={job}", "TimeLimit=UNLIMITED")

    def run(self, *argv: str) -> str:
        """One of Slurm's commands, against this Slurm."""
        environment = {**outside_any_job(os.environ), **self.environment()}
        done = subprocess.run(argv, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed in the private Slurm: {done.stderr.strip()}")
        return done.stdout

    def stop(self) -> None:
        if not self._folder:
            return
        # With the controller gone, no waiting job starts in the room that the others leave.
        if controller := self._daemons.get("slurmctld"):
            controller.kill()
        # Nodes go first and gently, so that they clear up after themselves.
        processes.send(signal.SIGTERM, [p for p in self._descendants() if is_node(p)])
        processes.send(signal.SIGKILL, self._descendants())
        stragglers = self._descendants()
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()
        processes.send(signal.SIGKILL, stragglers)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._daemons, self._folder = {}, None

    def _descendants(self) -> list[psutil.Process]:
        running = [daemon for daemon in self._daemons.values() if daemon.poll() is None]
        return [child for daemon in running for child in psutil.Process(daemon.pid).children(recursive=True)]

    def _spawn(self, name: str, program: str, *arguments: str) -> None:
        with open(self.folder / f"{name}.log", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._prefix, str(find_program(program)), *arguments],
                env={**outside_any_job(os.environ), **self.environment()},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the user's command, which may still need Slurm
                preexec_fn=agent.adopt_orphans,  # job steps detach themselves, and `stop` must find them
            )

    def _controller_listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self._address, self._controller_port)) == 0

    def _wait(self, what: str, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            dead = [name for name, daemon in self._daemons.items() if daemon.poll() is not None]
            if dead or time.monotonic() > deadline:
                name = dead[0] if dead else list(self._daemons)[-1]
                said = "\n".join((self.folder / f"{name}.log").read_text().splitlines()[-5:])
                raise RuntimeError(f"The private Slurm gave up waiting for {what}. {name} said:\n{said}")
            time.sleep(0.05)


def _free_ports(address: str, names: list[str]) -> dict[str, int]:
    with ExitStack() as stack:
        return {n: stack.enter_context(socket.create_server((address, 0))).getsockname()[1] for n in names}


def is_node(process: psutil.Process) -> bool:
    try:
        return process.cmdline()[1:3] == ["-m", agent.__name__]
    except psutil.Error:
        return False
