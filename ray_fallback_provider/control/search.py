"""The search for capacity: a waiting demand asks every offering once before it asks any again.

The planner always picks the best offering that has no shortage. When calls are slow, the first shortage
expires before the last offering has been asked, and the planner would start again from the top. So each
waiting demand has a search, and if a plan would repeat an offering that has refused since that
search began, we plan again with those refusals still in force. Only when that leaves nowhere to go does the
search start over.

The same second plan steers work away from offerings that are better avoided, such as a spot zone that keeps
taking its nodes back. They are still used when nothing else is left.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ray_fallback_provider.backends.errors import STOCKOUT_SECONDS
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.control.observation import fits
from ray_fallback_provider.control.shortages import Shortages
from ray_fallback_provider.planning.demand import DemandId
from ray_fallback_provider.planning.limits import Limits
from ray_fallback_provider.planning.plan import Launch, Plan
from ray_fallback_provider.planning.snapshot import Snapshot, Stock

# Calls at once to a fallback offering that has never answered. One is enough where the last answer was no.
FIRST_CALLS = 4
# A demand that keeps needing nodes stays with what it found for this many times what the search cost.
STAY_FACTOR = 3
# A call with no answer counts against the limits until its place is listed. That is waited for this long.
DOUBT_SECONDS = 30.0
_SEARCHING = ("shortage", "wait_seconds", "upscaling_speed")


@dataclass
class _Search:
    began: int  # the serial of the first refusal that counts
    lap: int  # the same, from when it last started over within a pool that `wait_seconds` keeps it in
    seconds: float = 0  # spent on calls that were refused
    refused: bool = False
    active_at: float = 0  # once a limit has held it back for long, what it learnt is stale
    timed_out: bool = False  # some call of it had no answer
    exhausted: bool = False  # every offering has refused it at least once
    ends_at: float = float("inf")


class Searches:
    """The search of each demand that lacks nodes, by its key."""

    def __init__(self, clock: Clock, shortages: Shortages) -> None:
        self._clock = clock
        self._shortages = shortages
        self._searches: dict[DemandId, _Search] = {}
        self._timed_out_at = float("-inf")
        self._probing: set[DemandId] = set()  # has a call out to an offering that may not deliver

    def plan(
        self,
        cluster: Cluster,
        snapshot: Snapshot,
        make: Callable[[Snapshot], Plan],
        calls: Sequence[Launch],
        avoided: Sequence[Collection[str]],
    ) -> Plan:
        """The plan that `make` gives, with each demand moved on to where its search has not been.

        `calls` are in flight. `avoided` holds sets of offering keys; the
        first set is the first to be used after all.
        """
        first = plan = make(snapshot)
        tiers = [frozenset[str]().union(*avoided[index:]) for index in range(len(avoided) + 1)]
        now, stuck = self._shortages.serial, set[DemandId]()
        for launch in first.launches:
            for key in launch.demand:
                search = self._searches.setdefault(key, _Search(now, now))
                if launch.offering.key in tiers[0] or self._repeats(launch, search.began):
                    stuck.add(key)
        optional = {r.key for r in snapshot.replacements if r.before_pool is not None}
        in_flight = [(call.offering, call.count) for call in calls]
        asking = {key for call in calls for key in (*call.demand, *call.gangs)}
        probes = (call for call in calls if not self._shortages.last_delivered(call.offering))
        self._probing = {key for call in probes for key in call.demand}
        patient: set[DemandId] = set()
        made: dict[tuple[frozenset[str], float], Plan] = {}
        # Keep away from less and less. Last comes a new lap, for work that `wait_seconds` keeps in a pool.
        for avoid, new_lap in (*((tier, False) for tier in tiers), (tiers[-1], True)):
            own = {key: self._searches[key] for key in (stuck & patient if new_lap else stuck)}
            since = {key: search.lap if new_lap else search.began for key, search in own.items()}
            stuck -= {key for key in since if not self._objects(first, key, avoid, since[key])}
            if not (keys := stuck & since.keys()):
                continue
            stage = avoid, min(since[key] for key in keys)
            if stage not in made:
                tried = self._shortages.stock(cluster.offerings, in_flight, stage[1])
                shunned = dict.fromkeys(avoid, Stock(0, "cool-down", "", worth_waiting=False, asked=False))
                made[stage] = make(replace(snapshot, stock=tightest(snapshot.stock, tried, shunned)))
            other = made[stage]
            patient |= {waiting.demand for waiting in other.waiting if waiting.cause == "wait_seconds"}
            moved = keys & (_launching(other) | optional | (set() if avoid else asking))
            if not avoid and self._clock.now() - self._timed_out_at < DOUBT_SECONDS:
                moved |= keys & {w.demand for w in other.waiting if w.limited}
            if avoid:  # no reason to rent GPUs for work that needs none
                moved -= _launching(other, gpus=True) - _launching(first, gpus=True)
            plan = splice(plan, other, moved, lambda: Limits.of(cluster, snapshot))
            stuck -= moved
        for key in stuck:
            search = self._searches[key]
            search.lap = now
            if key not in patient:
                search.began, search.seconds, search.exhausted = now, 0, True
        return plan

    def to_send(self, launches: Iterable[Launch], calls: Sequence[Launch]) -> list[Launch]:
        """Leaves out the launches that a call in flight, or an earlier one of these, is about to answer."""
        least: dict[Offering, list[int]] = defaultdict(list)
        for call in calls:
            least[call.offering].append(call.count if call.whole else 1)
        sent = []
        for launch in launches:
            searches = [self._searches[key] for key in launch.demand if key in self._searches]
            delivered = self._shortages.last_delivered(launch.offering)
            count = launch.count if launch.whole else 1
            # A refusal of fewer nodes would settle this launch too; one of more would not.
            probes = sum(other <= count for other in least[launch.offering])
            fell_back = delivered is None and any(search.refused for search in searches)
            if (delivered is False and probes) or (fell_back and probes >= FIRST_CALLS):
                for search in searches:
                    search.refused = True
            else:
                least[launch.offering].append(count)
                sent.append(launch)
        return sent

    def note_refusal(self, demand: Iterable[DemandId], seconds: float, answered: bool) -> None:
        self._timed_out_at = self._timed_out_at if answered else self._clock.now()
        for search in filter(None, map(self._searches.get, demand)):
            search.refused, search.seconds = True, search.seconds + seconds
            if not answered:
                search.timed_out = True
                search.ends_at = max(search.ends_at, self._clock.now() + STAY_FACTOR * search.seconds)

    def note_join(self, demand: Iterable[DemandId]) -> None:
        for search in filter(None, map(self._searches.get, demand)):
            search.ends_at = min(search.ends_at, self._clock.now() + STAY_FACTOR * search.seconds)

    def keep_only(self, plan: Plan, others: Collection[DemandId]) -> None:
        """End the searches of all demand but `others` and what `plan` leaves without nodes."""
        now, causes = self._clock.now(), {waiting.demand: waiting.cause for waiting in plan.waiting}
        active = {key for key, cause in causes.items() if cause in _SEARCHING}.union(others, _launching(plan))
        for key, search in list(self._searches.items()):
            search.active_at = now if key in active else search.active_at
            held_briefly = key in causes and now - search.active_at < STOCKOUT_SECONDS
            if (search.ends_at <= now and key not in self._probing) or not (key in active or held_briefly):
                del self._searches[key]

    def ends(self) -> list[float]:
        """When each search will be over, even if its demand still needs nodes."""
        return [search.ends_at for search in self._searches.values()]

    def exhausted(self, key: DemandId) -> bool:
        """Whether this demand is only asking again, after every offering has refused it."""
        return key in self._searches and self._searches[key].exhausted

    def timed_out(self, key: DemandId) -> bool:
        return key in self._searches and self._searches[key].timed_out

    def is_fallback(self, launch: Launch) -> bool:
        """Whether an offering that comes before this one, and could have held its work, has refused."""
        began = min(
            (self._searches[k].began for k in launch.demand if k in self._searches), default=float("inf")
        )
        bundles = {share.bundle for load in launch.loads for share in load}

        def rank(o: Offering) -> tuple[float, ...]:
            return o.pool_index, -o.priority, o.gpus, o.price or 0, o.zone_index

        def could_hold(o: Offering) -> bool:
            # A node that is wanted for its own sake, as by `min_workers`, has an empty bundle.
            same = o.node_type == launch.node_type
            return any(
                fits(bundle, o.resources, o.labels) and (same or bundle.resources) for bundle in bundles
            )

        refused = (shortage.offering for shortage in self._shortages.current(began))
        return any(
            o != launch.offering and rank(o) <= rank(launch.offering) and could_hold(o) for o in refused
        )

    def _repeats(self, launch: Launch, since: float) -> bool:
        return not self._shortages.allow(launch.offering, launch.count, since)

    def _objects(self, plan: Plan, key: DemandId, avoid: Collection[str], since: float) -> bool:
        own = (launch for launch in plan.launches if key in launch.demand)
        return any(launch.offering.key in avoid or self._repeats(launch, since) for launch in own)


def tightest(*stocks: Mapping[str, Stock]) -> dict[str, Stock]:
    """For each offering, the lowest of its bounds; of equal ones, the first."""
    merged = dict(stocks[0])
    for stock in stocks[1:]:
        merged.update((k, s) for k, s in stock.items() if k not in merged or s.at_most < merged[k].at_most)
    return merged


def splice(plan: Plan, other: Plan, keys: Collection[str], limits: Callable[[], Limits]) -> Plan:
    """`plan`, with what `other` does for this demand, and for all that shares a node or call with it."""
    if not keys:
        return plan
    keys = set(keys)
    links = [
        link
        for launch in (*plan.launches, *other.launches)
        for link in (
            [set(launch.demand)] if launch.gangs else [{share.demand for share in x} for x in launch.loads]
        )
    ]
    while more := set[str]().union(*(link for link in links if not link.isdisjoint(keys))) - keys:
        keys |= more
    taken = launches_for(other, keys)
    kept = launches_for(plan, _launching(plan) - keys)
    counts: dict[Offering, int] = defaultdict(int)
    for launch in (*taken, *kept):
        counts[launch.offering] += launch.count
    # Each plan keeps to the limits, but the two together might not.
    too_much = taken and kept and limits().exceeded_by(counts)
    return other if too_much else overlay(plan, other, keys, taken + kept)


def overlay(plan: Plan, other: Plan, keys: Collection[str], launches: Iterable[Launch]) -> Plan:
    """`plan` with these launches, and with the waits and hosts that `other` gives this demand."""
    waiting = (
        *(w for w in plan.waiting if w.demand not in keys),
        *(w for w in other.waiting if w.demand in keys),
    )
    hosts = {key: ids for key, ids in plan.hosts.items() if key not in keys}
    hosts.update((key, ids) for key, ids in other.hosts.items() if key in keys)
    return replace(plan, launches=tuple(launches), waiting=waiting, hosts=hosts)


def launches_for(plan: Plan, keys: Collection[str]) -> list[Launch]:
    """The plan's launches, cut down to the nodes that serve any of this demand."""
    cut = []
    for launch in plan.launches:
        if loads := tuple(load for load in launch.loads if any(share.demand in keys for share in load)):
            served = {share.demand for load in loads for share in load}
            cut.append(replace(launch, loads=loads, demand=tuple(k for k in launch.demand if k in served)))
    return cut


def _launching(plan: Plan, gpus: bool = False) -> set[DemandId]:
    return {key for launch in plan.launches if launch.offering.gpus or not gpus for key in launch.demand}
