"""What refusals have taught us, each at its own scope and until it expires."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ray_fallback_provider.backends.errors import Action, Cause, Refusal, Scope, Verdict
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.planning.snapshot import Stock

NEVER_JOINED_SECONDS = 600.0  # doubles twice if it repeats: each try costs a whole boot
MISHAPS_BEFORE_REST = 2
MIN_RETRY_SECONDS = 10.0

# For each scope: what offerings must share to be covered by it, and its name for the user.
_SCOPES: dict[Scope, tuple[Callable[[Offering], object], str]] = {
    Scope.OFFERING: (
        lambda o: (o.site, o.group.instance_type, o.zone, o.market, o.place.stock_id),
        "{o.group.instance_type} in {o.zone} ({o.market})",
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
        lambda o: (o.site.cloud, o.site.project, bool(o.gpus)),
        "the GPUs of project {o.site.project}",
    ),
}
# Waiting does not mend these, so they hold no demand back in a pool with `wait_seconds`.
_LASTING = (Cause.CONFIG, Cause.NOT_SOLD, Cause.NEVER_JOINED)

Key = tuple[Scope | Cause, object]


@dataclass(frozen=True)
class Shortage:
    offering: Offering  # the one that was refused
    scope: Scope
    cause: Cause
    detail: str
    at_most: int
    since: float
    until: float

    @property
    def what(self) -> str:
        return _SCOPES[self.scope][1].format(o=self.offering)


class Shortages:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._held: dict[Key, Shortage] = {}
        self._mishaps: Counter[tuple[str, Cause]] = Counter()
        self._refused_at: dict[str, float] = {}

    def record(self, offering: Offering, refusal: Refusal, asked_whole: int = 1) -> None:
        """`asked_whole` is the least that the refused call would have taken."""
        verdict, now = refusal.verdict, self._clock.now()
        scope = Scope.OFFERING if verdict.scope is Scope.NOTHING else verdict.scope
        seconds = verdict.seconds
        if verdict.cause is Cause.STOCKOUT and offering.pool.wait_seconds:
            # The user asked to keep trying this pool, so look again a few times while they wait.
            seconds = min(seconds, max(MIN_RETRY_SECONDS, offering.pool.wait_seconds / 4))
        at_most = asked_whole - 1 if verdict.fewer_may_fit else 0
        # Joining depends on the pool's network and image, which another pool in the zone may not share.
        own = verdict.cause is Cause.NEVER_JOINED
        key: Key = (Cause.NEVER_JOINED, offering.key) if own else (scope, _SCOPES[scope][0](offering))
        known = self._held.get(key)
        self._refused_at[offering.key] = now
        if known is None or known.until <= now or at_most <= known.at_most:
            self._held[key] = Shortage(
                offering, scope, verdict.cause, str(refusal), at_most, now, now + seconds
            )

    def record_short_delivery(self, offering: Offering, got: int, asked: int) -> None:
        verdict = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT)
        self.record(offering, Refusal(verdict, "ShortDelivery", f"it had {got} of {asked}"))

    def record_mishap(self, offering: Offering, refusal: Refusal) -> None:
        """A failure that rules nothing out is worth one more try, but not a loop."""
        self._mishaps[offering.key, Cause.OUTAGE] += 1
        if self._mishaps[offering.key, Cause.OUTAGE] >= MISHAPS_BEFORE_REST:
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

    def adjust(self, offering: Offering, nodes: int) -> None:
        """We took nodes (negative) or gave some back, so that many fewer or more are worth asking for."""
        for key, shortage in list(self._covering(offering)):
            if shortage.cause in (Cause.STOCKOUT, Cause.QUOTA):
                self._held[key] = replace(shortage, at_most=max(0, shortage.at_most + nodes))

    def refused_at(self, offering: Offering) -> float:
        """When it was last refused, however long ago; 0 if never."""
        return self._refused_at.get(offering.key, 0)

    def allow(self, offering: Offering, count: int) -> bool:
        return all(shortage.at_most >= count for _, shortage in self._covering(offering))

    def current(self) -> list[Shortage]:
        now = self._clock.now()
        self._held = {key: shortage for key, shortage in self._held.items() if shortage.until > now}
        return list(self._held.values())

    def stock(
        self, offerings: Iterable[Offering], in_flight: Iterable[tuple[Offering, int]]
    ) -> dict[str, Stock]:
        if not self.current():
            return {}
        asked: Counter[Key] = Counter()
        for offering, count in in_flight:
            asked.update({key: count for key, _ in self._covering(offering)})
        stock = {}
        for offering in offerings:
            if covering := list(self._covering(offering)):
                key, worst = min(covering, key=lambda c: (max(0, c[1].at_most - asked[c[0]]), -c[1].until))
                stock[offering.key] = Stock(
                    at_most=max(0, worst.at_most - asked[key]),
                    cause=worst.cause.value,
                    detail=worst.detail,
                    worth_waiting=all(shortage.cause not in _LASTING for _, shortage in covering),
                    shared=repr(key),
                )
        return stock

    def _covering(self, offering: Offering) -> Iterator[tuple[Key, Shortage]]:
        now = self._clock.now()
        for kind in dict.fromkeys(key[0] for key in self._held):
            key = (kind, _SCOPES[kind][0](offering) if isinstance(kind, Scope) else offering.key)
            if (shortage := self._held.get(key)) and shortage.until > now:
                yield key, shortage
