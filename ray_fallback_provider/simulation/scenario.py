"""A scenario file: what the local clouds have, and what goes wrong in them."""

import math
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ray_fallback_provider.config.clouds import CLOUDS, key_models
from ray_fallback_provider.config.loading import load_model
from ray_fallback_provider.config.models import Model
from ray_fallback_provider.config.scenario_values import (
    LowerName,
    Name,
    Partition,
    Positive,
    RegionName,
    ScenarioSection,
    ZoneName,
)
from ray_fallback_provider.config.spelling import listed
from ray_fallback_provider.config.times import Seconds
from ray_fallback_provider.config.values import Cloud, Count, Market, Text, any_spelling
from ray_fallback_provider.planning.demand import Bundles
from ray_fallback_provider.planning.notation import NotationError, parse_bundles, parse_selector
from ray_fallback_provider.simulation.expect import ALL_WORK, Expect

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
    "hang",  # a launch call takes `seconds` more; left out, it never returns and launches nothing
    "zone_outage",  # one zone's API is down: calls about it fail with a 5xx, and listings lack it
    "maintenance",  # a running instance gets a notice of `seconds`, and is then stopped
    "failed_checks",  # a running instance fails its status checks for `seconds`; left out, its host is dead
]
_Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

PLACE_KEYS = ("cloud", "region", "zone", "instance_type", "market")


class Match(Model):
    """Which instances an entry is about, and when. A key that is left out matches everything."""

    cloud: Cloud | None = None
    region: RegionName | None = None
    zone: ZoneName | None = None
    instance_type: LowerName | None = None
    market: Market | None = None
    after_seconds: Seconds = 0
    until_seconds: Seconds | None = None
    every_seconds: Annotated[Seconds, Field(ge=10)] | None = None  # it holds again after so long
    repeat: Positive | None = None  # how often it holds in all; left out, for ever

    @model_validator(mode="after")
    def _can_match(self) -> "Match":
        if self.until_seconds is not None and self.until_seconds <= self.after_seconds:
            raise ValueError("ends before it begins. Make `until_seconds` more than `after_seconds`.")
        if self.repeat and not self.every_seconds:
            raise ValueError("has `repeat`, but does not say how often. Add `every_seconds`, such as `1h`.")
        if self.every_seconds and self.length > self.every_seconds:
            raise ValueError(
                "would not end before it comes again. Give it an `until_seconds` that is less than "
                "`every_seconds` after its start."
            )
        if self.region not in (None, *CLOUDS) and self.zone and not self.zone.startswith(str(self.region)):
            raise ValueError(f"zone `{self.zone}` is not in region `{self.region}`. Leave `region` out.")
        return self

    @property
    def length(self) -> float:
        """For how many seconds it holds each time."""
        return math.inf if self.until_seconds is None else self.until_seconds - self.after_seconds

    def turn_at(self, elapsed: float) -> int | None:
        """Which of its repeats holds at this time, counted from 0, or None."""
        since = elapsed - self.after_seconds
        turn, within = divmod(since, self.every_seconds) if self.every_seconds else (0, since)
        return int(turn) if since >= 0 and within < self.length and turn < (self.repeat or math.inf) else None

    def next_change(self, elapsed: float) -> float:
        """When it next begins or ends; infinite if never."""
        period = self.every_seconds or 0
        turn = int(max(0, elapsed - self.after_seconds) // period) if period else 0
        starts = [self.after_seconds + n * period for n in (turn, turn + 1) if n < (self.repeat or math.inf)]
        return min((at for s in starts for at in (s, s + self.length) if at > elapsed), default=math.inf)

    @property
    def last_news(self) -> float:
        """When it last changes. One that repeats for ever brings nothing new after its third time."""
        start = self.after_seconds + (self.every_seconds or 0) * ((self.repeat or 3) - 1)
        return start + (self.length if self.length < math.inf else 0)

    def covers(self, where: object) -> bool:
        """Whether it is about this place, at any time. Its names are in lower case; a place's need not be."""
        return all(getattr(self, key) in (None, (getattr(where, key) or "").lower()) for key in PLACE_KEYS)


class Capacity(Match):
    """Room for `count` live instances, shared by all that it matches. Past that, `error` or a stockout."""

    count: Count = 0
    error: Name | None = None


class Quota(Match):
    """A limit on the vCPUs or GPUs of the live instances that it matches, in each region and market."""

    family: LowerName | None = None  # a word of the quota's name: g, p or standard on EC2, l4 or n2 on GCE
    vcpus: Count | None = None
    gpus: Count | None = None
    all_regions: bool = False  # one limit for every region and market together, like GPUS_ALL_REGIONS

    @model_validator(mode="after")
    def _one_unit(self) -> "Quota":
        if (self.vcpus is None) == (self.gpus is None):
            raise ValueError("takes one of `vcpus` and `gpus`. Write it like `{family: g, vcpus: 32}`.")
        return self

    @property
    def limit(self) -> int:
        return self.vcpus or self.gpus or 0


class Fault(Match):
    """Something that goes wrong with the calls or instances that it matches."""

    kind: Annotated[FaultKind, any_spelling(FaultKind)]
    times: Positive | None = None  # left out: every time
    seconds: Seconds | None = None

    @property
    def length(self) -> float:
        """If it repeats with no stated end, it lasts for its `times`, or strikes what runs at that moment."""
        if self.every_seconds and self.until_seconds is None:
            if self.times:
                return self.every_seconds
            if self.kind in ("interrupt", "maintenance", "failed_checks"):
                return 5.0
        return super().length

    @model_validator(mode="after")
    def _is_a_zones(self) -> "Fault":
        if self.kind == "zone_outage" and (not self.zone or self.times or self.instance_type or self.market):
            raise ValueError(
                "is a `zone_outage`, which strikes one whole zone for a time. "
                "Give it a `zone`, and no `times`, `instance_type` or `market`."
            )
        return self


class Subnet(Model):
    """A subnet that the cluster file names, and its zone."""

    id: Name
    zone: ZoneName


class Reservation(Model):
    """Reserved room for `count` instances of one type in one zone."""

    id: Name
    zone: ZoneName
    instance_type: LowerName
    count: Count
    ends_after_seconds: Seconds | None = None  # makes it a Capacity Block


def _bundles(value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError('must be text in quotes. Write it like "4x{GPU: 8}".')
    return _checked(parse_bundles, value)


def _checked(parse: Callable[[Any], object], value: Any) -> Any:
    """`value`, if it parses. If not, the error has the two sentences that a problem needs."""
    try:
        parse(value)
    except NotationError as error:
        message, _, remedy = str(error).rpartition("; ")
        remedy = f"{remedy[:1].upper()}{remedy[1:]}" if message else "Correct it"
        raise ValueError(f"{message or error}. {remedy}.") from None
    return value


_Seconds = Annotated[Seconds, Field(le=1e8)]
_Bundles = Annotated[str, BeforeValidator(_bundles)]


class Workload(Model):
    """Work for `ray-fallback rehearse` to play. Its bundles are written as in `ray-fallback plan`."""

    name: Text | None = None
    gang: _Bundles | None = None
    tasks: _Bundles | None = None
    replicas: _Bundles | None = None
    max_replicas_per_node: Annotated[Positive, Field(le=100)] | None = None  # Serve's own range
    same_zone: bool = False
    strategy: Annotated[_Strategy, any_spelling(_Strategy)] = "PACK"
    selector: Annotated[dict[str, Text], AfterValidator(partial(_checked, parse_selector))] = {}
    priority: Annotated[int, Field(ge=-(10**9), le=10**9)] = 0
    team: Text | None = None
    after_seconds: _Seconds = 0
    run_seconds: _Seconds = 600
    every_seconds: _Seconds | None = None
    repeat: Annotated[Positive, Field(le=1000)] | None = None  # how often it arrives in all

    @model_validator(mode="after")
    def _one_kind(self) -> "Workload":
        if [self.gang, self.tasks, self.replicas].count(None) != 2:
            raise ValueError(
                'takes one of `gang`, `tasks` and `replicas`. Write it like `{gang: "4x{GPU: 8}"}`.'
            )
        if not self.gang and (self.same_zone or self.strategy != "PACK"):
            raise ValueError("has `same_zone` or `strategy`, which only a gang has. Leave it out.")
        if (self.every_seconds is None) != (self.repeat is None):
            raise ValueError("needs `every_seconds` and `repeat` together. Write both, or neither.")
        if self.max_replicas_per_node and not self.replicas:
            raise ValueError("has `max_replicas_per_node`, which only `replicas` have. Leave it out.")
        return self

    @property
    def bundles(self) -> Bundles:
        selectors = (parse_selector(self.selector),) if self.selector else ()
        return parse_bundles(self.gang or self.tasks or self.replicas or "", selectors)


class Scenario(*key_models("ScenarioKeys").values(), Model):  # type: ignore[misc]
    """What the local clouds have, what goes wrong in them and when, and the work to play."""

    capacity: tuple[Capacity, ...] = ()  # the first match wins; no match means plenty
    quotas: tuple[Quota, ...] = ()  # every match counts
    faults: tuple[Fault, ...] = ()
    subnets: tuple[Subnet, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    workload: tuple[Workload, ...] = ()
    boot_seconds: Annotated[Seconds, Field(le=7200)] = 120  # from a launch until the node joins
    call_seconds: Annotated[Seconds, Field(le=3600)] | None = None  # how long a launch call takes
    expect: Expect | None = None

    @property
    def sections(self) -> dict[str, ScenarioSection]:
        """The sections that clouds add to it, such as `slurm:`, by the cloud's name."""
        return {cloud: section for cloud in CLOUDS if (section := vars(self).get(cloud))}

    @property
    def partitions(self) -> dict[str, Partition]:
        """The partitions that it describes, by name. With none, every partition has room for everything."""
        return {
            name: each
            for section in self.sections.values()
            for name, each in section.named_partitions().items()
        }

    def calm(self) -> "Scenario":
        """The same clouds, with no shortage, fault, or busy or closed partition."""
        sections = {cloud: section.calm() for cloud, section in self.sections.items()}
        return self.model_copy(update={"capacity": (), "quotas": (), "faults": (), **sections})

    @property
    def entries(self) -> tuple[Capacity | Quota | Fault, ...]:
        """All that is limited to some places and times."""
        return *self.capacity, *self.quotas, *self.faults

    @field_validator("expect")
    @classmethod
    def _of_known_work(cls, expect: Expect | None, info: ValidationInfo) -> Expect | None:
        names = [work.name for work in info.data.get("workload", ()) if work.name]
        for name in (
            (*expect.seconds_to_capacity, *expect.ran_in) if expect and "workload" in info.data else ()
        ):
            if name not in (ALL_WORK, *names):
                raise ValueError(
                    f"speaks of `{name}`, which is no work's `name`. Use one of: {listed(names)}."
                )
        return expect

    @field_validator("subnets")
    @classmethod
    def _each_once(cls, subnets: tuple[Subnet, ...]) -> tuple[Subnet, ...]:
        zones: dict[str, str] = {}
        for subnet in subnets:
            if zones.setdefault(subnet.id, subnet.zone) != subnet.zone:
                raise ValueError(f"`{subnet.id}` is in two zones. Keep one of its entries.")
        return subnets


def load_scenario(path: str | PathLike[str]) -> Scenario:
    """Raises ConfigError, with every problem and its line."""
    return load_model(path, Scenario)
