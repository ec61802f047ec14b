"""What we know of each offering: whether it is worth asking, and whether it is better avoided."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

from ray_fallback_provider.backends.errors import Cause
from ray_fallback_provider.clock import SteadyClock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control import events
from ray_fallback_provider.control.failed_joins import FailedJoins
from ray_fallback_provider.control.listing import Listing
from ray_fallback_provider.control.memory import Memory
from ray_fallback_provider.control.nodes import Phase, PhaseChange
from ray_fallback_provider.control.report import ShortageRow
from ray_fallback_provider.control.search import Searches, tightest
from ray_fallback_provider.control.shortages import Shortages
from ray_fallback_provider.control.spot import SpotRecord, place_of
from ray_fallback_provider.control.spreading import spread
from ray_fallback_provider.planning.demand import DemandKind
from ray_fallback_provider.planning.plan import Launch, Plan
from ray_fallback_provider.planning.snapshot import Snapshot, Stock
from ray_fallback_provider.planning.spares import spares_of

FAILURES_BEFORE_OUT = 2
_OVER = (Phase.STOPPED, Phase.GONE)


class Availability:
    """Learns from events which offerings refuse, never join or lose their nodes, and steers plans by that."""

    def __init__(self, clock: SteadyClock, cluster: Cluster) -> None:
        self._clock = clock
        self.shortages = Shortages(clock)
        self.searches = Searches(clock, self.shortages)
        self.freeing: set[str] = set()  # nodes that are being removed for the quota that they hold
        self.memory = Memory()
        self.spot = SpotRecord(clock, self.memory)
        self.configure(cluster)

    def configure(self, cluster: Cluster) -> None:
        """At the start, and after each `ray up`."""
        self.cluster = cluster
        self.joins = FailedJoins(self._clock, cluster, self.memory)
        self.shortages.start_over(
            o for o in cluster.offerings if o.group.zero_quota and not self.joins.has_joined(o)
        )

    def remember(self, memory: Memory) -> None:
        self.memory, self.spot = memory, SpotRecord(self._clock, memory)
        self.configure(self.cluster)

    def learn(self, event: events.Event) -> None:
        match event:
            case events.Refused(offering, refusal, least):
                self.shortages.record(offering, refusal, least)
            case events.Retried():
                self.shortages, self.memory.failed_joins = Shortages(self._clock), []
                self.searches = Searches(self._clock, self.shortages)
                self.joins = FailedJoins(self._clock, self.cluster, self.memory)
            case events.Mishap(offering, refusal):
                self.shortages.record_mishap(offering, refusal)
            case events.GivenBack(offering):
                self.shortages.adjust(offering, 1)
            case events.Joined(node) if node.offering:
                self.shortages.record_join(node.offering)
                self.joins.note_join(node.offering)
                self.searches.note_join(share.demand for share in node.load)
            case events.JoinFailed(node, why) if node.offering and node.instance:
                self.shortages.record_never_joined(node.offering, why)
                self.joins.note_failure(node.offering, node.instance.tags.get(tags.CLAIM, node.id), why)
            case events.Reclaimed(nodes):
                self.spot.note_losses((n.id, n.offering, siblings) for n, siblings in nodes if n.offering)
            case PhaseChange(node) if node.id in self.freeing and node.offering and node.phase in _OVER:
                self.freeing.remove(node.id)
                self.shortages.adjust(node.offering, 1)
            case PhaseChange(node) if node.phase is Phase.RUNNING and node.offering and not node.is_head:
                self.joins.note_running(node.offering)

    def note_delivery(self, launch: Launch, ids: Sequence[str], asked: int) -> None:
        offering = launch.offering
        self.shortages.record_delivery(offering, len(ids))
        if len(ids) < asked:
            self.shortages.record_short_delivery(offering, len(ids), asked)
        for id, load in zip(ids, launch.loads, strict=False):
            self.spot.note_delivery(id, offering, any(s.demand.kind is DemandKind.RETURN for s in load))

    def keep_only(self, ids: Collection[str]) -> None:
        self.spot.keep_only(ids)

    def stock(
        self,
        in_flight: Sequence[Launch],
        booting: Collection[Offering],
        listings: Mapping[Site, Listing | None],
    ) -> dict[str, Stock]:
        """The bounds for a plan. `booting` holds the offerings of the nodes that are on their way."""
        refused = self.shortages.stock(self.cluster.offerings, [(x.offering, x.count) for x in in_flight])
        return tightest(self.joins.stock(booting), refused) | self._unlisted(listings)

    def plan(self, snapshot: Snapshot, make: Callable[[Snapshot], Plan], in_flight: Sequence[Launch]) -> Plan:
        cluster = self.cluster
        by_spot = self.spot.avoided(cluster.offerings, cluster.provider.return_after_minutes is not None)
        tiers = zip_longest(by_spot, self.joins.avoided, fillvalue=set[str]())
        avoided = [keys for spot, joins in tiers if (keys := spot | joins)]

        def steered(each: Snapshot) -> Plan:
            return spread(make(each), cluster, each, spares_of(cluster), self.spot.strikes)

        return self.searches.plan(cluster, snapshot, steered, in_flight, avoided)

    def rows(self) -> Iterator[tuple[Offering, ShortageRow, float]]:
        """Each shortage for the report, with an offering that it covers and the wall time when it began."""
        now, offset = self._clock.now(), self._clock.offset

        def row(what: str, scope: str, cause: str, detail: str, until: float | None) -> ShortageRow:
            return ShortageRow(
                what=what, scope=scope, cause=cause, detail=detail, next_try=until and until + offset
            )

        for s in self.shortages.current():
            yield s.offering, row(s.what, s.scope.value, s.cause.value, s.detail, s.until), s.since + offset
        for stop in self.joins.stops:
            yield (
                stop.offerings[0],
                row(stop.what, "node type", stop.cause, stop.why, stop.probe_at),
                now + offset,
            )
        cooling = {place: end for place, end in self.spot.cool_downs().items() if end[0] > 1}
        for o in self.cluster.offerings if cooling else ():
            if o.market == "spot" and (end := cooling.pop(place_of(o), None)):
                detail = f"it took nodes back {end[0]} times in a row, so it is the last choice"
                yield o, row(place_of(o), "offering", "interruption", detail, end[1]), now + offset

    def _unlisted(self, listings: Mapping[Site, Listing | None]) -> dict[str, Stock]:
        """We do not launch where we have never seen what runs, nor into an outage if there is a choice."""
        offerings = self.cluster.offerings
        failing = {site for site, x in listings.items() if x is None or x.failures >= FAILURES_BEFORE_OUT}
        if not failing and all(x and x.good_at is not None and not x.zones_out for x in listings.values()):
            return {}
        choice, out = any(offering.site not in failing for offering in offerings), {}
        for o in offerings:
            x = listings[o.site] or Listing(error="not yet")
            if x.good_at is None or (choice and o.site in failing) or o.zone in x.zones_out:
                out[o.key] = Stock(0, Cause.OUTAGE.value, f"it cannot be listed: {x.error}", asked=False)
        return out
