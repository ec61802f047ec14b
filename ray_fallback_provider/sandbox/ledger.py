"""The truth behind every stand-in: its machines, its finite capacity and its faults."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ray_fallback_provider.clock import Clock
from ray_fallback_provider.sandbox.scenario import Capacity, Fault, FaultKind, Match, Scenario

MachineState = Literal["pending", "running", "stopped", "gone"]

_DEFAULT_SECONDS = {"list_lag": 20.0, "die_pending": 5.0, "interrupt": 120.0}


@dataclass(frozen=True)
class Where:
    """What a call is about. A listing, for one, names only its cloud and region."""

    cloud: str
    region: str
    zone: str | None = None
    instance_type: str | None = None
    market: str | None = None


@dataclass
class Machine:
    id: str  # the id that the back end reports
    where: Where
    tags: dict[str, str]  # under Ray's names
    reservation: str | None = None
    state: MachineState = "running"
    ip: str = ""  # on loopback; a stand-in reports no other address
    reachable: bool = True
    started_at: float = 0
    visible_at: float = 0
    ends_at: float | None = None
    end_reason: Literal["stockout", "interrupted"] | None = None

    @property
    def live(self) -> bool:
        return self.state in ("pending", "running")


@dataclass(frozen=True)
class Call:
    """One launch call that reached a stand-in."""

    where: Where
    min_count: int
    max_count: int
    request: Mapping[str, object] = field(repr=False)  # as the cloud's API got it


class Ledger:
    """Stand-ins hold `lock` from `room` to `add`. Tests may replace `scenario` at any time."""

    def __init__(self, scenario: Scenario | None = None, clock: Clock | None = None) -> None:
        self.scenario = scenario or Scenario()
        self.clock = clock or Clock()
        self.started_at = self.clock.now()
        self.lock = threading.RLock()
        self.machines: dict[str, Machine] = {}
        self.launch_calls: list[Call] = []
        self.calls: Counter[str] = Counter()  # by the API's name of the operation
        self.watchers: list[Callable[[Machine], None]] = []  # told of each new machine and change of state
        self._fired: Counter[Fault] = Counter()

    def restart(self, scenario: Scenario) -> None:
        """Play `scenario` from its beginning, to the machines that there are."""
        with self.lock:
            self.scenario, self.started_at = scenario, self.clock.now()
            self._fired.clear()

    def live(self) -> list[Machine]:
        with self.lock:
            return [machine for machine in self.machines.values() if machine.live]

    def room(self, where: Where, reservation: str | None = None) -> tuple[int | None, str | None]:
        """How many more fit (None for plenty), and the error code to give past that (None for a stockout)."""
        live = self.live()
        if reservation:
            size = sum(
                r.count
                for r in self.scenario.reservations
                if (r.id, r.zone, r.instance_type) == (reservation, where.zone, where.instance_type)
            )
            return max(0, size - sum(m.reservation == reservation for m in live)), None
        rule = self._rule(where)
        if rule is None:
            return None, None
        used = sum(not m.reservation and self._rule(m.where) is rule for m in live)
        return max(0, rule.count - used), rule.error

    def fault(self, kind: FaultKind, where: Where) -> Fault | None:
        """The fault of this kind that strikes now, if any. It uses up one of its `times`."""
        with self.lock:
            for fault in self.scenario.faults:
                spent = fault.times is not None and self._fired[fault] >= fault.times
                if fault.kind == kind and not spent and self._matches(fault, where):
                    self._fired[fault] += 1
                    return fault
            return None

    def add(self, machine: Machine) -> Machine:
        """Take in a new machine, give it an address, and let the faults of new instances strike it."""
        with self.lock:
            now = machine.started_at = self.clock.now()
            high, low = divmod(len(self.machines), 250)
            machine.ip = machine.ip or f"127.0.{high + 1}.{low + 2}"
            if fault := self.fault("list_lag", machine.where):
                machine.visible_at = now + _seconds(fault)
            if fault := self.fault("die_pending", machine.where):
                machine.ends_at, machine.end_reason = now + _seconds(fault), "stockout"
                machine.state = "pending"
            elif self.fault("never_join", machine.where):
                machine.reachable = False
            self.machines[machine.id] = machine
            self.set_state(machine, machine.state)
            return machine

    def set_state(self, machine: Machine, state: MachineState) -> None:
        with self.lock:
            machine.state = state
            for watcher in self.watchers:
                watcher(machine)

    def interrupt(self, machine: Machine, seconds: float) -> None:
        machine.ends_at, machine.end_reason = self.clock.now() + seconds, "interrupted"

    def tick(self) -> None:
        """Let time take effect. Stand-ins call it before they answer."""
        with self.lock:
            for machine in self.live():
                exposed = machine.where.market == "spot" and machine.ends_at is None
                if exposed and (fault := self.fault("interrupt", machine.where)):
                    self.interrupt(machine, _seconds(fault))
                if machine.ends_at is not None and machine.ends_at <= self.clock.now():
                    self.set_state(machine, "gone")

    def _rule(self, where: Where) -> Capacity | None:
        return next((rule for rule in self.scenario.capacity if self._matches(rule, where)), None)

    def _matches(self, match: Match, where: Where) -> bool:
        elapsed = self.clock.now() - self.started_at
        if elapsed < match.after_seconds or (
            match.until_seconds is not None and elapsed >= match.until_seconds
        ):
            return False
        keys = ("cloud", "region", "zone", "instance_type", "market")
        # A scenario's names are in lower case, which a Slurm partition's need not be.
        return all(getattr(match, key) in (None, (getattr(where, key) or "").lower()) for key in keys)


def _seconds(fault: Fault) -> float:
    return _DEFAULT_SECONDS[fault.kind] if fault.seconds is None else fault.seconds
