"""A scenario file: what the local clouds have, and what goes wrong in them."""

from typing import Literal

from pydantic import Field

from ray_fallback_provider.config.models import Amount, Cloud, Market, Model

FaultKind = Literal[
    "throttle",  # a launch call is throttled
    "server_error",  # a launch call fails with a 5xx, and launches nothing
    "lost_reply",  # a launch call works, but the caller gets a 5xx
    "list_error",  # a listing fails
    "list_lag",  # a new instance stays out of listings and look-ups for `seconds`
    "die_pending",  # a new instance is pending for `seconds`, and then dies for lack of capacity
    "never_join",  # a new instance runs, but cannot be reached
    "start_refused",  # a stopped instance cannot start, for lack of capacity
    "outage",  # every call fails with a 5xx
    "expired_credentials",  # every call is refused
    "interrupt",  # a running spot instance gets a notice of `seconds`, and then ends
]


class Match(Model):
    """Which instances an entry is about, and when. A key that is left out matches everything."""

    cloud: Cloud | None = None
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    market: Market | None = None
    after_seconds: Amount = 0
    until_seconds: Amount | None = None


class Capacity(Match):
    """Room for `count` live instances, shared by all that it matches. Past that, `error` or a stockout."""

    count: int = Field(0, ge=0)
    error: str | None = None


class Fault(Match):
    kind: FaultKind
    times: int | None = Field(None, ge=1)  # left out: every time
    seconds: Amount | None = None


class Subnet(Model):
    id: str
    zone: str


class Reservation(Model):
    id: str
    zone: str
    instance_type: str
    count: int = Field(ge=0)
    ends_after_seconds: Amount | None = None  # makes it a Capacity Block


class Partition(Model):
    nodes: int = Field(1, ge=1)
    gpus: int = Field(0, ge=0)
    cpus: int | None = Field(None, ge=1)
    busy: bool = False
    state: Literal["up", "down", "drain", "inactive"] = "up"
    max_minutes: int | None = Field(None, ge=1)


class Slurm(Model):
    partitions: dict[str, Partition]


class Work(Model):
    """Work for `ray-fallback rehearse` to play: a gang or tasks, written as in `ray-fallback plan`."""

    gang: str | None = None
    tasks: str | None = None
    same_zone: bool = False
    strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"
    selector: dict[str, str] = {}
    after_seconds: Amount = 0
    run_seconds: Amount = 600


class Scenario(Model):
    capacity: tuple[Capacity, ...] = ()  # the first match wins; no match means plenty
    faults: tuple[Fault, ...] = ()
    subnets: tuple[Subnet, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    slurm: Slurm | None = None
    workload: tuple[Work, ...] = ()
    boot_seconds: Amount = 120  # in a rehearsal, from a launch until the node joins
