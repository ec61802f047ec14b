"""The truth behind every stand-in: its machines, its finite capacity and its faults."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ray_fallback_provider.clock import Clock
from ray_fallback_provider.simulation.scenario import Capacity, Fault, FaultKind, Quota, Scenario

MachineState = Literal["pending", "running", "stopped", "gone"]

_DEFAULT_SECONDS = {"list_lag": 20.0, "die_pending": 5.0, "interrupt": 120.0, "maintenance": 3600.0}
_ENDLESS_SECONDS = 365 * 86400.0

# The codes that `Ledger.room` gives past a quota. A stand-in turns them into its cloud's own.
QUOTA_EXCEEDED = "QUOTA_EXCEEDED"
GLOBAL_QUOTA_EXCEEDED = "GPUS_ALL_REGIONS"


@dataclass(frozen=True)
class Where:
    """What a call is about. A listing, for one, names only its cloud and region."""

    cloud: str
    region: str
    zone: str | None = None
    instance_type: str | None = None
    market: str | None = None


@dataclass(frozen=True)
class Size:
    """What one instance takes of a quota."""

    vcpus: int = 0
    gpus: int = 0
    quota_group: str = ""  # as in an OfferingGroup

    def units(self, quota: Quota) -> int:
        name = self.quota_group.lower()
        if quota.family not in (None, name, *re.split("[ _]", name)):
            return 0
        return self.gpus if quota.vcpus is None else self.vcpus


@dataclass
class Machine:
    """An instance as its cloud knows it."""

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
    size: Size = Size()
    stops_on_shutdown: bool = True  # otherwise a shutdown from within terminates it
    maintenance_at: float | None = None  # when it will be stopped
    maintained: bool = False  # maintenance strikes a machine once
    unhealthy_since: float | None = None  # while it fails its status checks
    healthy_at: float | None = None  # when it passes them again; infinite if its host is dead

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


@dataclass(frozen=True)
class _Stretch:
    """A time in which no entry of a scenario begins or ends, and the entries that hold in it."""

    scenario: Scenario
    start: float
    end: float
    capacity: list[Capacity]
    quotas: list[Quota]
    faults: list[tuple[Fault, int]]  # each with which of its repeats this is

    @classmethod
    def at(cls, scenario: Scenario, elapsed: float) -> "_Stretch":
        end = min((entry.next_change(elapsed) for entry in scenario.entries), default=math.inf)
        within = min(elapsed + 1, (elapsed + end) / 2)  # at an edge, rounding could go either way
        return cls(
            scenario,
            elapsed,
            end,
            [rule for rule in scenario.capacity if rule.turn_at(within) is not None],
            [quota for quota in scenario.quotas if quota.turn_at(within) is not None],
            [(fault, turn) for fault in scenario.faults if (turn := fault.turn_at(within)) is not None],
        )


class Ledger:
    """The machines of every local cloud, and the scenario's limits and faults as they stand now.

    A stand-in holds `lock` from `room` to `add`. A test may replace `scenario` at any time.
    """

    def __init__(self, scenario: Scenario | None = None, clock: Clock | None = None) -> None:
        self.scenario = scenario or Scenario()
        self.clock = clock or Clock()
        self.started_at = self.clock.now()
        self.lock = threading.RLock()
        self.machines: dict[str, Machine] = {}
        self.launch_calls: list[Call] = []
        self.calls: Counter[str] = Counter()  # by the API's name of the operation
        self.watchers: list[Callable[[Machine], None]] = []  # told of each new machine and change of state
        self.assumed_call_seconds: Mapping[str, float] = {}  # by cloud, where the scenario states none
        self.sleep = self.clock.sleep  # how a launch call waits
        self._fired: Counter[tuple[Fault, int]] = Counter()  # by which of its repeats
        self._stretch: _Stretch | None = None

    def restart(self, scenario: Scenario) -> None:
        """Play `scenario` from its beginning, to the machines that there are."""
        with self.lock:
            self.scenario, self.started_at = scenario, self.clock.now()
            self._fired.clear()

    @property
    def next_change(self) -> float:
        """When, in seconds since the scenario began, one of its entries next begins or ends."""
        return self._present().end

    def live(self) -> list[Machine]:
        with self.lock:
            return [machine for machine in self.machines.values() if machine.live]

    def room(
        self, where: Where, reservation: str | None = None, size: Size | None = None
    ) -> tuple[int | None, str | None]:
        """How many more fit (None for plenty), and the error code to give past that (None for a stockout)."""
        if reservation:
            reserved = sum(
                r.count
                for r in self.scenario.reservations
                if (r.id, r.zone, r.instance_type)
                == (reservation, where.zone, str(where.instance_type).lower())
            )
            return max(0, reserved - sum(m.reservation == reservation for m in self.live())), None
        limits: list[tuple[int, str | None]] = []  # a cloud looks at its quotas first, so they win a tie
        size = size or Size()
        for quota in self.quotas(where, size):
            code = GLOBAL_QUOTA_EXCEEDED if quota.all_regions else QUOTA_EXCEEDED
            limits.append((max(0, quota.limit - self.quota_used(quota, where)) // size.units(quota), code))
        if rule := self._rule(where):
            used = sum(not m.reservation and self._rule(m.where) is rule for m in self.live())
            limits.append((max(0, rule.count - used), rule.error))
        return min(limits, key=lambda limit: limit[0]) if limits else (None, None)

    def quotas(self, where: Where, size: Size) -> list[Quota]:
        """Those that such an instance draws on now."""
        return [quota for quota in self._present().quotas if size.units(quota) and quota.covers(where)]

    def quota_used(self, quota: Quota, where: Where) -> int:
        """The vCPUs or GPUs that count against this quota for a launch there."""
        return sum(
            m.size.units(quota)
            for m in self.live()
            if not m.reservation and m.where.cloud == where.cloud and quota.covers(m.where)
            if quota.all_regions or (m.where.region, m.where.market) == (where.region, where.market)
        )

    def call_seconds(self, cloud: str) -> float:
        stated = self.scenario.call_seconds
        return self.assumed_call_seconds.get(cloud, 0) if stated is None else stated

    def wait_for_launch(self, where: Where) -> None:
        """Take as long as this launch call does. Call it before the call takes effect, without `lock`."""
        seconds = self.call_seconds(where.cloud)
        if hang := self.fault("hang", where):
            seconds += _ENDLESS_SECONDS if hang.seconds is None else hang.seconds
        if seconds:
            self.sleep(seconds)

    def zones_out(self, cloud: str, region: str) -> set[str]:
        """The zones of this region whose API is down now."""
        here = {
            fault.zone for fault, _ in self._present().faults if fault.zone and fault.zone.startswith(region)
        }
        return {zone for zone in here if self.fault("zone_outage", Where(cloud, region, zone))}

    def fault(self, kind: FaultKind, where: Where) -> Fault | None:
        """The fault of this kind that strikes now, if any. It uses up one of its `times`."""
        with self.lock:
            for fault, turn in self._present().faults:
                if fault.kind == kind and fault.covers(where):
                    if not fault.times:
                        return fault
                    if self._fired[fault, turn] < fault.times:
                        self._fired[fault, turn] += 1
                        return fault
            return None

    @property
    def times_used(self) -> int:
        """How often the faults that have a `times` have struck, in all."""
        return self._fired.total()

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
            faults = self._present().faults
            for machine in self.live():
                exposed = machine.where.market == "spot" and machine.ends_at is None
                if exposed and (fault := self.fault("interrupt", machine.where)):
                    self.interrupt(machine, _seconds(fault))
                if machine.ends_at is not None and machine.ends_at <= self.clock.now():
                    self.set_state(machine, "gone")
                elif machine.state == "running" and (faults or machine.healthy_at or machine.maintenance_at):
                    self._wear(machine)

    def _wear(self, machine: Machine) -> None:
        """Scheduled maintenance and failed status checks."""
        now = self.clock.now()
        if machine.healthy_at is None and (fault := self.fault("failed_checks", machine.where)):
            machine.unhealthy_since = now
            machine.healthy_at = math.inf if fault.seconds is None else now + fault.seconds
            machine.reachable &= fault.seconds is not None
        if machine.healthy_at is not None and machine.healthy_at <= now:
            machine.unhealthy_since = None
        if not machine.maintained and (fault := self.fault("maintenance", machine.where)):
            machine.maintained, machine.maintenance_at = True, now + _seconds(fault)
        if machine.maintenance_at is not None and machine.maintenance_at <= now:
            machine.maintenance_at = None
            self.set_state(machine, "gone" if machine.where.market == "spot" else "stopped")

    def _rule(self, where: Where) -> Capacity | None:
        return next((rule for rule in self._present().capacity if rule.covers(where)), None)

    def _present(self) -> _Stretch:
        """The entries that hold now. They are kept, since a scenario made from a trace has hundreds."""
        stretch, elapsed = self._stretch, self.clock.now() - self.started_at
        if not (stretch and stretch.scenario is self.scenario and stretch.start <= elapsed < stretch.end):
            stretch = self._stretch = _Stretch.at(self.scenario, elapsed)
        return stretch


def _seconds(fault: Fault) -> float:
    return _DEFAULT_SECONDS[fault.kind] if fault.seconds is None else fault.seconds
