"""A whole cluster on a fake clock: the head, the autoscaler's process, and the nodes that it brings up."""

import itertools
import json
import logging
import os
import random
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ray_fallback_provider.backends import cloud_named
from ray_fallback_provider.backends.base import Backend
from ray_fallback_provider.backends.errors import CloudError
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config import labels, tags
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.parsing import RAY_UP_KEY
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control import runtime
from ray_fallback_provider.control.alarms import Alarms
from ray_fallback_provider.control.history.webhook import is_local
from ray_fallback_provider.control.report import REPORT_FILE, Report
from ray_fallback_provider.ray_bridge import driver
from ray_fallback_provider.ray_up.bootstrap import bootstrap
from ray_fallback_provider.simulation import logs, stock_provider
from ray_fallback_provider.simulation.cluster import RayCluster
from ray_fallback_provider.simulation.gcs import BareGcs, FakeGcs
from ray_fallback_provider.simulation.ledger import Call, Ledger, Machine
from ray_fallback_provider.simulation.memory import MemoryClouds
from ray_fallback_provider.simulation.scenario import Scenario
from ray_fallback_provider.simulation.turns import Killed, Process, TurnClock

StandIns = Callable[[Scenario | None, Clock], AbstractContextManager[Ledger]]

ROUND_SECONDS = 5.0
RESTART_RAY_SECONDS = 20.0  # on a machine that has booted
SSH_PATIENCE_SECONDS = 900.0  # of Ray's updater
HEAD_PATIENCE_SECONDS = 24 * 3600.0

_RAM_DISK = "/dev/shm"  # on a disk, writing each round's report takes a fifth of the round
_LABELS = re.compile(r'\{"[^{}]*ray-fallback/pool[^{}]*\}')  # as JSON
_WATCHED = ("launch", "list_instances", "look_up", "terminate", "release", "set_tags", "notices")


@dataclass(frozen=True)
class Step:
    """A moment in a call to a back end, at which a hook may sleep, or crash the autoscaler."""

    method: str
    phase: Literal["before", "sent", "after"]  # once "sent", the call takes effect even if its caller dies
    site: Site
    args: tuple[Any, ...]


class Simulation:
    """A cluster on a fake clock. Submit work to `ray`, call `round` or `run`, and look at `workers`."""

    def __init__(self, ledger: Ledger, clock: TurnClock, folder: Path, memory: bool, seed: int) -> None:
        self.ledger, self.clock, self.folder = ledger, clock, folder
        self.memory = MemoryClouds(ledger) if memory else None
        self.ray = RayCluster(clock.world)
        self.gcs: Any = FakeGcs(self.ray)
        self.threads = False
        self.boot_seconds = ledger.scenario.boot_seconds
        self.early_boot_seconds = 0.0  # the part of `boot_seconds` that can pass before Ray adopts a node
        self.round_seconds = ROUND_SECONDS
        self.rounds = 0
        self.starts = 0  # of the autoscaler
        self.config: driver.Config = {}
        self.head_id = ""
        self.state: Any = None  # the AutoscalingState of the latest round
        self.strict = True  # raise when a round or a job fails
        self.log: list[logging.LogRecord] = []
        self.events: list[logging.LogRecord] = []  # what reaches a job's own output
        self.on_step: list[Callable[[Step], None]] = []
        self.on_round: list[Callable[[], None]] = []
        self.sinks: list[Callable[[Any], None]] = []  # each is given the control loop's typed events
        self._random = random.Random(seed)
        self._ups = itertools.count(1)
        self._process = Process(alive=False)
        self._driver: driver.Driver
        self._config_file: driver.ConfigFile
        self._booted: dict[str, float] = {}  # instance id: the `started_at` of the boot that it finished
        self._node_configs: dict[str, str] = {}  # by token: what its launch was sent
        self._calls_before = 0
        self._log_read = 0

    # What the clouds hold

    def machines(self) -> list[Machine]:
        """This cluster's live ones, with its head."""
        return [m for m in self.ledger.live() if m.tags.get(tags.CLUSTER) == self.config["cluster_name"]]

    def workers(self) -> list[Machine]:
        return [machine for machine in self.machines() if machine.tags.get(tags.KIND) != tags.HEAD]

    @property
    def launch_calls(self) -> list[Call]:
        """Since the head came up."""
        return self.ledger.launch_calls[self._calls_before :]

    @property
    def elapsed(self) -> float:
        """Seconds since the scenario began."""
        return self.ledger.clock.now() - self.ledger.started_at

    def set_scenario(self, scenario: Scenario | None = None, **keys: Any) -> None:
        """Play a new scenario from now on. Given `keys`, it is the present one with those replaced."""
        self.ledger.restart(scenario or Scenario.model_validate({**dict(self.ledger.scenario), **keys}))

    # What the autoscaler knows

    @property
    def provider(self) -> Any:
        return self._driver.provider

    def tracked(self) -> dict[str, str]:
        """By instance id, Ray's status of it, such as RAY_INSTALLING."""
        return self._driver.tracked()

    def alarms(self) -> Alarms:
        return self._driver.alarms if self.is_ours else Alarms()

    def report(self) -> Report:
        return self._driver.report or Report.model_validate_json((self.folder / REPORT_FILE).read_text())

    def messages(self) -> list[str]:
        return [record.getMessage() for record in self.log if record.name.startswith(logs.OURS)]

    # The life of the cluster

    def up(self, config: Mapping[str, Any], restart: bool = True, bootstrapped: bool = False) -> None:
        """`ray up`. A second one restarts Ray and ends all work, unless `restart` is off (`--no-restart`)."""
        with runtime.use(self.launchers_runtime()):
            # Our own `bootstrap_config` would also build this package, which no head will install.
            last_step = bootstrap if config["provider"]["type"] == "external" else None
            self.config = dict(config) if bootstrapped else driver.bootstrap(config, last_step)
            if self.is_ours:
                self.config["provider"] = {**self.config["provider"], RAY_UP_KEY: f"up-{next(self._ups)}"}
            if self.head_id and not restart:
                self._config_file.write(self.config)
                return
            self._process.alive = False
            self._config_file = driver.ConfigFile(self.config)
            launcher = driver.new_provider(self.config)
            if driver.head_of(launcher) is None:
                driver.launch_head(launcher, self.config)
                self._calls_before = len(self.ledger.launch_calls)
            self.head_id = self._wait_for_head(launcher)
        self.ray.restart()
        self.ray.pack = self.is_ours and self.config["provider"].get("pack", True)
        head_type = self.config["head_node_type"]
        self._join(self.head_id, head_type, self._labels_from_updater(launcher, self.head_id, head_type))
        self.restart()

    def down(self) -> None:
        """What `ray down` asks of the provider."""
        self._process.alive = False
        with runtime.use(self.launchers_runtime()):
            launcher = driver.new_provider(self.config)
            launcher.terminate_nodes(launcher.non_terminated_nodes({}))

    def launchers_runtime(self) -> runtime.Runtime:
        """For a provider in another process than the autoscaler's, on the same clouds."""
        return self._runtime(None)

    def crash(self) -> None:
        """The autoscaler dies here and now, also from a hook. The next round starts a new one."""
        self._process.alive = False

    def crash_at(self, method: str, phase: str, nth: int = 1) -> None:
        def hook(step: Step) -> None:
            nonlocal nth
            if (step.method, step.phase) == (method, phase) and (nth := nth - 1) == 0:
                self.crash()

        self.on_step.append(hook)

    def restart(self) -> None:
        """A new autoscaler, which knows only what the clouds, the GCS and its journal say."""
        self._process.alive = False
        process = self._process = Process()
        self.starts += 1
        settings = self._runtime(process)
        events = None if self.threads else logs.private_logger(self.events)
        with runtime.use(settings):
            self._driver = driver.Driver(self._config_file, self.gcs, self._install, settings.spawn, events)

    def round(self, count: int = 1) -> None:
        """The autoscaler's round, and the seconds until the next one."""
        for _ in range(count):
            self._step()
            try:
                if not self._process.alive:
                    self.restart()
                self.clock.start_due()
                with runtime.use(self._runtime(self._process)):
                    self.state = self._driver.round()
            except Killed:
                self.state = None
            self.wait(self.round_seconds)
            self.rounds += 1
            if self.strict:
                self._raise_failures()
            for hook in self.on_round:
                hook()

    def wait(self, seconds: float) -> None:
        """Let time pass with no round. Calls that are under way go on, and nodes boot."""
        self.clock.run_for(seconds)
        self._step()

    def run(self, seconds: float) -> None:
        self.until(lambda: False, seconds)

    def until(self, done: Callable[[], Any], seconds: float = 3600) -> bool:
        """Whether `done()` came true within this time."""
        deadline = self.clock.monotonic() + seconds
        while not done() and self.clock.monotonic() < deadline:
            self.round()
        return bool(done())

    @property
    def is_ours(self) -> bool:
        """Whether the cluster uses this provider, and not one of stock Ray's."""
        return (
            self.config["provider"]["type"] == "external"
            and self.config["provider"]["module"] != stock_provider.MODULE
        )

    def _raise_failures(self) -> None:
        new, self._log_read = self.log[self._log_read :], len(self.log)
        logged = [r.exc_info[1] for r in new if r.exc_info and r.exc_info[1] and r.levelno >= logging.ERROR]
        failures, self.clock.failures = [*logged, *self.clock.failures], []
        for failure in failures:
            if not isinstance(failure, CloudError):
                raise failure

    def _step(self) -> None:
        (self.memory or self.ledger).tick()
        live = {machine.id: machine for machine in self.ledger.live()}
        for node in self.ray.nodes:
            machine = live.get(node.instance_id)
            if not machine or not machine.reachable or machine.started_at > node.joined_at:
                self.ray.kill(node)
        if self.config["provider"].get("disable_node_updaters") and self._process.alive:
            self._join_by_themselves(live)
        self.ray.step()

    def _join_by_themselves(self, live: Mapping[str, Machine]) -> None:
        """With no updaters, a machine starts Ray as it boots, once, with the labels in its boot script."""
        now = self.ledger.clock.now()
        for machine in (live[id_] for id_ in self.tracked() if id_ in live):
            ready = machine.state == "running" and now >= machine.started_at + self.boot_seconds
            if ready and machine.reachable and self._booted.get(machine.id) != machine.started_at:
                written = _LABELS.search(self._node_configs.get(machine.tags.get(tags.CLAIM, ""), ""))
                own = json.loads(written[0] if written else "{}")
                if cloud_named(machine.where.cloud).traits.starts_own_raylet:
                    own = self.provider.labels_of(machine.id)
                self._join(machine.id, machine.tags[tags.NODE_TYPE], own)

    def _install(self, instance_id: str, node_type: str) -> None:
        """In place of Ray's updater, which waits for SSH, runs the commands and tags the node as it goes."""
        provider, machine = self.provider, self.ledger.machines[instance_id]

        def tag(status: str) -> None:
            if self.is_ours:  # the stock provider would sleep for a real second
                provider.set_node_tags(instance_id, {tags.STATUS: status})

        boot = machine.started_at
        seconds = max(0.0, self.boot_seconds - min(self.early_boot_seconds, self.ledger.clock.now() - boot))
        if self._booted.get(instance_id) == boot:
            seconds = min(seconds, RESTART_RAY_SECONDS)
        try:
            tag("waiting-for-ssh")
            self.clock.sleep(seconds if machine.reachable else SSH_PATIENCE_SECONDS)
            answers = machine.reachable and machine.state == "running" and machine.started_at == boot
            if not answers or provider.is_terminated(instance_id):
                raise ConnectionError(f"{instance_id} does not answer")
            self._join(instance_id, node_type, self._labels_from_updater(provider, instance_id, node_type))
        except Exception:
            tag("update-failed")
            raise
        tag("up-to-date")

    def _labels_from_updater(self, provider: Any, instance_id: str, node_type: str) -> dict[str, str]:
        where: Any = self.ledger.machines[instance_id].where
        # Stock Ray gives a node no such labels. It gets them here, so that they cannot be what it lacks.
        place = {labels.ZONE: where.zone, labels.MARKET: where.market}
        static = self.config["available_node_types"][node_type].get("labels", {})
        return {**static, **(provider.labels_of(instance_id) if self.is_ours else place)}

    def _join(self, instance_id: str, node_type: str, its_labels: Mapping[str, str]) -> None:
        machine, spec = self.ledger.machines[instance_id], self.config["available_node_types"][node_type]
        self._booted[instance_id] = machine.started_at
        self.ray.join(
            instance_id, node_type, machine.ip, spec["resources"], its_labels, instance_id == self.head_id
        )

    def _wait_for_head(self, launcher: Any) -> str:
        deadline = self.clock.now() + HEAD_PATIENCE_SECONDS
        while (head := driver.head_of(launcher)) is None or not launcher.is_running(head):
            if self.clock.now() > deadline:
                raise TimeoutError("the head did not start within a day")
            self.clock.advance(ROUND_SECONDS)
        return head

    def _runtime(self, process: Process | None) -> runtime.Runtime:
        return runtime.Runtime(
            clock=self.clock,
            spawn=partial(self.clock.spawn, process or Process()),
            ask=runtime.in_thread if self.threads else runtime.at_once,
            backend=partial(self._backend, process),
            group_service=lambda _: self.gcs,
            sinks=(self._tell,),
            new_token=lambda: str(uuid.UUID(int=self._random.getrandbits(128), version=4)),
            may_post=is_local,
            state_dir=lambda _: self.folder if process else self.folder / "launcher",
        )

    def _tell(self, event: Any) -> None:
        for sink in self.sinks:
            sink(event)

    def _backend(
        self, process: Process | None, site: Site, provider: ProviderConfig, cluster_name: str, clock: Clock
    ) -> Backend:
        build = self.memory.backend if self.memory else runtime.Runtime().backend
        backend = build(site, provider, cluster_name, clock)
        if process:
            for name in _WATCHED:
                setattr(backend, name, partial(self._watched, process, site, name, getattr(backend, name)))
        return backend

    def _watched(self, process: Process, site: Site, name: str, call: Any, *args: Any, **kwargs: Any) -> Any:
        def reach(phase: Any) -> None:
            for hook in self.on_step if process.alive else ():
                hook(Step(name, phase, site, (*args, *kwargs.values())))
            if not process.alive and phase != "sent":
                if self.clock.in_job:
                    self.clock.sleep(0)  # for good
                elif not self.threads:  # a listing's own thread may as well finish
                    raise Killed

        if name == "launch":
            self._node_configs[args[0].token] = str(args[0].offering.group.node_config)
        reach("before")
        try:
            with self.clock.on_the_wire():
                reach("sent")
                return call(*args, **kwargs)
        finally:
            reach("after")


@contextmanager
def start(
    config: Mapping[str, Any],
    scenario: Scenario | None = None,
    *,
    stand_ins: StandIns | None = None,
    boot_seconds: float | None = None,
    threads: bool = False,
    bootstrapped: bool = False,
    seed: int = 0,
) -> Iterator[Simulation]:
    """A cluster whose head is up. `config` is a parsed cluster file, ours or one for Ray's own provider.

    It runs on the in-memory clouds, or on the real back ends and the servers that `stand_ins` starts.
    `threads` gives the barest real set-up: threads that race, no event logger, and a one-method GCS client.
    """
    clock = TurnClock(together=threads)
    with ExitStack() as stack:
        ledger = stack.enter_context(
            stand_ins(scenario, clock.world) if stand_ins else nullcontext(Ledger(scenario, clock.world))
        )
        ledger.sleep = clock.sleep_for_caller
        in_ram = _RAM_DISK if os.access(_RAM_DISK, os.W_OK) else None
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rfb-state-", dir=in_ram))
        simulation = Simulation(ledger, clock, Path(folder), not stand_ins, seed)
        if boot_seconds is not None:
            simulation.boot_seconds = boot_seconds
        if threads:
            simulation.threads, simulation.gcs = True, BareGcs(simulation.ray)
        stack.enter_context(logs.kept_in(simulation.log))
        stack.enter_context(driver.seam_removed_afterwards())
        stack.enter_context(driver.rays_timers_on(clock))
        stack.enter_context(driver.rays_overheads_cut())
        stack.enter_context(driver.rays_console_logged())
        stack.callback(clock.close)
        simulation.up(config, bootstrapped=bootstrapped)
        yield simulation
