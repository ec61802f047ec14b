"""What refusals have taught us, each at its own scope, with a cool-down before it is asked again."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ray_fallback_provider.backends.errors import Action, Cause, Refusal, Scope, Verdict
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.planning.snapshot import Stock

NEVER_JOINED_SECONDS = 600.0  # doubles twice if it repeats: each try costs a whole boot
MISHAPS_BEFORE_COOL_DOWN = 2
MIN_RETRY_SECONDS = 10.0
ZERO_QUOTA_SECONDS = 3600.0

# For each scope: what offerings must share to be covered by it, and its name for the user.
_SCOPES: dict[Scope, tuple[Callable[[Offering], object], str]] = {
    Scope.OFFERING: (
        lambda o: (o.site, o.group.instance_type, o.zone, o.market, o.place.stock_id),
        "{o.group.instance_type} in {o.zone} ({o.market})",
    ),
    Scope.MACHINE: (
        lambda o: (o.site, o.group.instance_type, o.market),
        "{o.group.instance_type} in {o.site.region} ({o.market})",
    ),
    Scope.SUBNET: (lambda o: (o.site, o.place.subnet or o.zone), "subnet {o.place.subnet} in {o.zone}"),
    Scope.ZONE: (lambda o: (o.site, o.zone), "all of {o.zone}"),
    Scope.QUOTA_GROUP: (
        lambda o: (o.site, o.market, o.group.quota_group or o.group.instance_type),
        "the {o.market} quota for {o.group.instance_type} in {o.site.region}",
    ),
    Scope.MARKET: (lambda o: (o.site, o.market), "{o.market} in {o.site.region}"),
    Scope.NODE_CONFIG: (
        lambda o: (o.site, json.dumps(o.group.node_config, sort_keys=True, default=str)),
        "the node_config of {o.node_type} in {o.site.region}",
    ),
    Scope.POOL: (lambda o: o.pool.name, "pool {o.pool.name}"),
    Scope.REGION: (lambda o: o.site, "all of {o.site.region}"),
    Scope.PROJECT_GPUS: (
        lambda o: (o.site.cloud, o.site.project, bool(o.gpus), o.market == "reserved"),
        "the GPUs of project {o.site.project}",
    ),
}
# Waiting does not mend these, so they hold no demand back in a pool with `wait_seconds`.
_LASTING = (Cause.CONFIG, Cause.NOT_SOLD, Cause.NEVER_JOINED)

# These may come of a pool's own subnet, image or reservation, which another offering in the zone lacks.
_PRIVATE = (Cause.CONFIG, Cause.OUTAGE, Cause.NEVER_JOINED)
_ZERO_QUOTA = Refusal(
    Verdict(Action.MOVE_ON, Scope.QUOTA_GROUP, Cause.QUOTA),
    "ZeroQuota",
    "`ray up` read this quota as 0",
)

Key = tuple[Scope | Cause, object]


@dataclass(frozen=True)
class Shortage:
    """One refusal, and what it rules out until its cool-down ends."""

    offering: Offering  # the one that was refused
    scope: Scope
    cause: Cause
    detail: str
    at_most: int  # what is still worth asking for: nodes, or under a quota its vCPUs or GPUs
    since: float
    until: float
    serial: int  # refusals are numbered, since two can come at the same time
    zero_quota: bool = False  # `ray up` read the quota as zero, and it has given no node since
    first: float = 0  # when the refusals began that no delivery has followed

    @property
    def what(self) -> str:
        return _SCOPES[self.scope][1].format(o=self.offering)

    def units(self, offering: Offering) -> int:
        """What one node of `offering` takes of `at_most`."""
        if self.cause is Cause.QUOTA and self.scope in (Scope.QUOTA_GROUP, Scope.MARKET):
            return offering.group.quota_units or offering.group.resources.get("CPU") or 1
        return max(1, math.ceil(offering.gpus)) if self.scope is Scope.PROJECT_GPUS else 1

    def nodes(self, offering: Offering) -> int:
        """How many nodes of `offering` are still worth asking for."""
        return self.at_most // self.units(offering)


class Shortages:
    """The latest refusal at each scope.

    A shortage is kept after its cool-down, until a launch there succeeds. It then rules nothing out, but a
    search can still see what it has asked already: methods that take `since` also count the expired
    shortages from that `serial` on.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.serial = 0  # of the next refusal
        self._held: dict[Key, Shortage] = {}
        self._kinds: dict[Scope | Cause, dict[str, Key]] = {}  # a cache of each offering's key
        self._mishaps: Counter[tuple[str, Cause]] = Counter()
        self._refused_at: dict[str, float] = {}
        self._last_delivered: dict[str, bool] = {}  # by offering: whether its latest answer was nodes

    def record(self, offering: Offering, refusal: Refusal, least: int = 1) -> None:
        """`least` is the fewest nodes that the refused call would have taken."""
        verdict, now = refusal.verdict, self._clock.now()
        # A throttled call was never judged, so it says nothing of the offerings that were not asked.
        only_this = verdict.scope is Scope.NOTHING or verdict.action is Action.WAIT
        scope = Scope.OFFERING if only_this else verdict.scope
        private = scope is Scope.OFFERING and verdict.cause in _PRIVATE
        key = self._key(verdict.cause if private else scope, offering)
        known, seconds = self._held.get(key), verdict.seconds
        if verdict.cause is Cause.STOCKOUT and offering.pool.wait_seconds:
            # The user asked to keep trying this pool, so look again a few times while they wait.
            seconds = min(seconds, max(MIN_RETRY_SECONDS, offering.pool.wait_seconds / 4))
        zero = refusal is _ZERO_QUOTA or bool(verdict.cause is Cause.QUOTA and known and known.zero_quota)
        until = now + (ZERO_QUOTA_SECONDS if zero else seconds)
        shortage = Shortage(offering, scope, verdict.cause, str(refusal), 0, now, until, self.serial, zero)
        broken = self._last_delivered.get(offering.key)
        shortage = replace(shortage, first=known.first if known and not broken else now)
        self.serial += 1
        if verdict.fewer_may_fit:
            shortage = replace(shortage, at_most=least * shortage.units(offering) - 1)
        self._refused_at[offering.key], self._last_delivered[offering.key] = now, False
        if known is None or known.until <= now or shortage.at_most <= known.at_most:
            self._held[key] = shortage

    def record_short_delivery(self, offering: Offering, got: int, asked: int) -> None:
        verdict = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT)
        self.record(
            offering, Refusal(verdict, "ShortDelivery", f"it had only {got} of the {asked} asked for")
        )

    def record_mishap(self, offering: Offering, refusal: Refusal) -> None:
        """A failure that rules nothing out is worth one more try, but not a loop."""
        self._mishaps[offering.key, Cause.OUTAGE] += 1
        if self._mishaps[offering.key, Cause.OUTAGE] >= MISHAPS_BEFORE_COOL_DOWN:
            self.record(offering, refusal)

    def record_never_joined(self, offering: Offering, why: str) -> None:
        known = self._held.get((Cause.NEVER_JOINED, offering.key))
        if known and known.until > self._clock.now():
            return
        seconds = NEVER_JOINED_SECONDS * 2 ** min(2, self._mishaps[offering.key, Cause.NEVER_JOINED])
        self._mishaps[offering.key, Cause.NEVER_JOINED] += 1
        verdict = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.NEVER_JOINED, seconds)
        self.record(offering, Refusal(verdict, "NeverJoined", why))

    def record_join(self, offering: Offering) -> None:
        for cause in (Cause.OUTAGE, Cause.NEVER_JOINED):
            self._mishaps.pop((offering.key, cause), None)

    def record_delivery(self, offering: Offering, nodes: int) -> None:
        self._last_delivered[offering.key] = True
        for key, shortage in list(self._covering(offering, since=0)):
            if shortage.until <= self._clock.now() or shortage.zero_quota:
                del self._held[key]
        self.adjust(offering, -nodes)

    def start_over(self, zero_quota: Iterable[Offering]) -> None:
        """After a `ray up`: forget what the user may have mended, and skip the quotas read as zero."""
        self._held = {k: s for k, s in self._held.items() if s.cause not in _LASTING and not s.zero_quota}
        self._kinds = {kind: {} for kind in self._kinds}
        self._mishaps.clear()
        for offering in zero_quota:
            if offering.market != "reserved":
                self.record(offering, _ZERO_QUOTA)
                del self._refused_at[offering.key], self._last_delivered[offering.key]

    def adjust(self, offering: Offering, nodes: int) -> None:
        """We took nodes (negative) or gave some back, so that many fewer or more are worth asking for."""
        for key, shortage in list(self._covering(offering, since=0)):
            if shortage.cause in (Cause.STOCKOUT, Cause.QUOTA):
                at_most = max(0, shortage.at_most + nodes * shortage.units(offering))
                self._held[key] = replace(shortage, at_most=at_most)

    def refused_at(self, offering: Offering) -> float:
        """When it was last refused, however long ago; 0 if never."""
        return self._refused_at.get(offering.key, 0)

    def last_delivered(self, offering: Offering) -> bool | None:
        """Whether its latest answer was nodes; None if it was never asked."""
        return self._last_delivered.get(offering.key)

    def allow(self, offering: Offering, count: int, since: float = math.inf) -> bool:
        return all(shortage.nodes(offering) >= count for _, shortage in self._covering(offering, since))

    def current(self, since: float = math.inf) -> list[Shortage]:
        now = self._clock.now()
        return [s for s in self._held.values() if s.until > now or s.serial >= since]

    def stock(
        self,
        offerings: Iterable[Offering],
        in_flight: Iterable[tuple[Offering, int]],
        since: float = math.inf,
    ) -> dict[str, Stock]:
        """The bounds for a plan, less what the calls in flight may take."""
        now = self._clock.now()
        held = {key: s for key, s in self._held.items() if s.until > now or s.serial >= since}
        left = {key: shortage.at_most for key, shortage in held.items()}
        for offering, count in in_flight:
            for key, shortage in self._covering(offering, since):
                left[key] = max(0, left.get(key, 0) - count * shortage.units(offering))
        kinds, stock = dict.fromkeys(kind for kind, _ in held), {}
        for o in offerings if held else ():
            if keys := [key for kind in kinds if (key := self._key(kind, o)) in held]:
                key = min(keys, key=lambda key: (left[key] // held[key].units(o), -held[key].until))
                worst, units = held[key], held[key].units(o)
                stock[o.key] = Stock(
                    at_most=left[key] // units,
                    cause=worst.cause.value,
                    detail=worst.detail,
                    worth_waiting=all(held[k].cause not in _LASTING and not held[k].zero_quota for k in keys),
                    shared=repr(key),
                    units=units,
                    shared_units=left[key],
                    asked=worst.scope is Scope.OFFERING or self.refused_at(o) >= worst.since,
                    refusing_for=now - worst.first,
                )
        return stock

    def _key(self, kind: Scope | Cause, offering: Offering) -> Key:
        keys = self._kinds.setdefault(kind, {})
        if offering.key not in keys:
            keys[offering.key] = kind, _SCOPES[kind][0](offering) if isinstance(kind, Scope) else offering.key
        return keys[offering.key]

    def _covering(self, offering: Offering, since: float = math.inf) -> Iterator[tuple[Key, Shortage]]:
        now = self._clock.now()
        for kind in self._kinds:
            shortage = self._held.get(key := self._key(kind, offering))
            if shortage and (shortage.until > now or shortage.serial >= since):
                yield key, shortage
