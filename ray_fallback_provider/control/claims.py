"""The life of a claim: journalled, sent, answered, and remembered until its nodes have joined."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ray_fallback_provider.backends.base import Instance, LaunchRequest, State
from ray_fallback_provider.backends.errors import Action, Refusal, Verdict
from ray_fallback_provider.clock import SteadyClock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control.availability import Availability
from ray_fallback_provider.control.calls import Answer, claim_seconds
from ray_fallback_provider.control.events import Attempted, Event, Mishap, Note, Refused, Resolved, n_nodes
from ray_fallback_provider.control.journal import DamagedJournal, Entry, Journal
from ray_fallback_provider.control.listing import ABSENCE_SECONDS, InstanceCache
from ray_fallback_provider.control.nodes import NodeRecord, Nodes, Order, Part, Phase, unborn
from ray_fallback_provider.control.offerings import launch_tags, restartable
from ray_fallback_provider.planning.demand import DemandId, DemandKind
from ray_fallback_provider.planning.plan import Launch
from ray_fallback_provider.planning.snapshot import Load

SWEEP_SECONDS = 3600.0  # how long the late arrivals of a spent token are watched for
MAX_CLAIM_SECONDS = 3600.0
RESTART_SECONDS = 600.0  # the cool-down of a stopped instance that would not start
_NO_ANSWER = Refusal(Verdict(Action.SETTLE), "NoAnswer", "the call did not return")


@dataclass(frozen=True)
class Claim:
    """One launch call that has no answer yet, and the demand that it is for."""

    entry: Entry
    launch: Launch  # its loads are empty after a restart
    sent_at: float
    resent: bool = False  # an earlier process may have sent it already
    errors: list[Refusal] = field(default_factory=list)  # of the tries that are being repeated

    @property
    def offering(self) -> Offering:
        return self.launch.offering

    @property
    def request(self) -> LaunchRequest:
        e = self.entry
        return LaunchRequest(self.offering, e.count, e.whole, e.token, e.tags, e.restart)


class Claims:
    """Turns launches into claims and answers into nodes, so that no crash or lost reply buys twice.

    A claim is written to the journal before its call is sent. Its token is the cloud's idempotency token, and
    a tag on what it makes. So a new process can send it again, and what a failed claim leaves can be found.
    """

    def __init__(
        self,
        clock: SteadyClock,
        journal: Journal,
        cache: InstanceCache,
        nodes: Nodes,
        availability: Availability,
        emit: Callable[[Event], None],
    ) -> None:
        self._clock, self._journal, self._cache, self._nodes = clock, journal, cache, nodes
        self._availability, self._emit = availability, emit
        self._entries: dict[str, Entry] = {}
        self._refused: dict[str, float] = {}  # tokens that were refused outright, and when
        self._unstartable: dict[str, float] = {}
        self._slowest: dict[Site, float] = {}  # the longest call that delivered after its deadline
        self.open: dict[str, Claim] = {}
        self.journal_error = ""

    def recover(self, head: str, cluster: Cluster) -> list[Claim]:
        """Pick up where the last process on this head left off. Returns the claims to send again."""
        try:
            self._entries = {entry.token: entry for entry in self._journal.read(head)}
        except DamagedJournal as error:
            self._emit(Note("warning", f"{error} Instances are still found by their tags."))
        offerings, now = {offering.key: offering for offering in cluster.offerings}, self._clock.now()
        for entry in self._entries.values():
            offering = offerings.get(entry.offering)
            if entry.status == "open" and offering and now - entry.at < claim_seconds(offering):
                demand = tuple(DemandId.of(DemandKind.REPLACEMENT, id) for id in entry.replaces)
                loads, gangs = ((),) * entry.count, tuple(map(DemandId, entry.gangs))
                self._begin(entry, Launch(offering, loads, demand, gangs, entry.whole), True)
                continue
            if entry.status == "open":
                entry.instances = tuple(instance.id for instance in self._listed(entry))
                entry.status, entry.at = "delivered" if entry.instances else "spent", now
                entry.doubtful = not entry.instances
            else:
                unseen = (
                    _as_launched(entry, id, offering) for id in entry.instances if not self._cache.get(id)
                )
                self._cache.add(
                    i for i in unseen if now - entry.at < ABSENCE_SECONDS or self._cache.cannot_list(i)
                )
            for instance in filter(None, map(self._cache.get, entry.instances)):
                self._hand_over(entry, instance, ())
        return list(self.open.values())

    def make(self, launches: Sequence[Launch], cluster: Cluster, new_token: Callable[[], str]) -> list[Claim]:
        """Journal these. Returns the claims to send: none if the journal could not be written."""
        reuse = launches and cluster.provider.cache_stopped_nodes is not False
        taken = {*self._unstartable, *(id for claim in self.open.values() for id in claim.entry.restart)}
        stopped = [
            n.instance
            for n in self._nodes
            if reuse and n.instance and n.phase is Phase.STOPPED and not n.order
        ]
        made: list[tuple[Entry, Launch]] = []
        for launch in launches:
            wanted = launch_tags(cluster.name, launch.offering, "", tags.WORKER)
            ids = [id for id in restartable(stopped, launch.offering, wanted) if id not in taken]
            # Stopped instances go first, in a call of their own. An all-or-nothing launch stays one call.
            ids = [] if launch.whole and len(ids) < launch.count else ids[: launch.count]
            taken.update(ids)
            for loads, restart in ((launch.loads[: len(ids)], ids), (launch.loads[len(ids) :], [])):
                if loads:
                    own = replace(launch, loads=loads)
                    made.append((_entry(own, new_token(), self._clock.now(), wanted, restart), own))
        if not made or not self.write(*(entry for entry, _ in made)):
            return []
        self.journal_error = ""  # only now: a shorter journal may fit on a full disk
        self._emit(Resolved("journal"))
        return [self._begin(entry, launch) for entry, launch in made]

    def write(self, *new: Entry) -> bool:
        try:
            written = self._journal.write([*self._entries.values(), *new, *self._ending()])
        except OSError as error:
            self.journal_error = str(error)
            text = f"Nothing is launched until the claim journal can be written: {error}."
            self._emit(Note("warning", text, "journal"))
            return False
        self._entries.update({entry.token: entry for entry in new if written})
        return written

    def take(self, claim: Claim, answer: Answer) -> None:
        """Apply the cloud's answer. One with neither instances nor a refusal says that nothing was sent."""
        entry, now = claim.entry, self._clock.now()
        if not self.open.pop(entry.token, None):
            self._take_late(claim, answer.instances)
            return
        for index in range(entry.count):
            self._nodes.withdraw(f"{entry.token}/{index}")
        if instances := answer.instances if answer.settled else self._listed(entry):
            self._cache.add(answer.instances)
            self._deliver(claim, instances)
        elif answer.refusal is None:
            del self._entries[entry.token]
        else:
            self._learn(claim, answer.refusal, answer.settled)
            if answer.doubted or answer.refusal.verdict.action is Action.NEW_TOKEN:
                entry.status, entry.at, entry.doubtful = "spent", now, not answer.settled
            else:
                self._refused[self._entries.pop(entry.token).token] = now

    def patience(self, claim: Claim) -> float:
        """Seconds to wait for its answer. A site that delivers late gets more, or it would give no node."""
        slowest = self._slowest.get(claim.offering.site, 0)
        return min(MAX_CLAIM_SECONDS, max(claim_seconds(claim.offering), 1.5 * slowest))

    def expire(self) -> None:
        """Give up the claims whose calls hang."""
        now = self._clock.now()
        for claim in [each for each in self.open.values() if now - each.sent_at >= self.patience(each)]:
            self.take(claim, Answer(refusal=(claim.errors or [_NO_ANSWER])[-1], settled=False, doubted=True))

    def sweep(self) -> None:
        """Terminate what has come of claims that we took to have failed."""
        self._terminate([n.id for n in self._nodes if n.instance and n.alive and self._is_late(n.instance)])

    def doubtful(self, cluster: Cluster) -> Iterator[NodeRecord]:
        """Nodes that may exist: their call had no answer, and their zone has not been listed since."""
        for entry in (entry for entry in self._entries.values() if entry.doubtful):
            listing = self._cache.listings.get(Site.parse(entry.site))
            listed = listing and (listing.good_at or 0) > entry.at and entry.zone not in listing.zones_out
            entry.doubtful = not listed
            for offering in (o for o in cluster.offerings if entry.doubtful and o.key == entry.offering):
                yield from (unborn(f"{entry.token}/{index}", offering) for index in range(entry.count))

    def tidy(self) -> None:
        """Forget the claims that a restart would no longer need."""
        now, nodes = self._clock.now(), self._nodes.records
        for token, entry in list(self._entries.items()):
            swept = entry.status == "spent" and not entry.doubtful and now - entry.at > SWEEP_SECONDS
            own = (n for id in entry.instances if (n := nodes.get(id)) and n.instance and n.instance.live)
            settled = (n.raylet and not n.part and not self._cache.is_missing(n.id) for n in own)
            done = entry.status == "delivered" and all(settled)
            if swept or (done and not any(id in nodes and nodes[id].alive for id in entry.replaces)):
                del self._entries[token]
        self._refused = {token: at for token, at in self._refused.items() if now - at < SWEEP_SECONDS}
        self._unstartable = {id: at for id, at in self._unstartable.items() if now - at < RESTART_SECONDS}
        self.write()

    def _ending(self) -> Iterator[Entry]:
        """Nodes that bill on after their raylet. A new process must count them until it can list them."""
        for node in self._nodes:
            if node.phase in (Phase.DRAINING, Phase.ENDING) and node.offering:
                entry = _entry(Launch(node.offering, ((),), ()), f"ending-{node.id}", node.since, {}, ())
                yield entry.model_copy(update={"status": "spent", "doubtful": True})

    def _begin(self, entry: Entry, launch: Launch, resent: bool = False) -> Claim:
        self.open[entry.token] = Claim(entry, launch, self._clock.now(), resent)
        for index, load in enumerate(launch.loads):
            id = f"{entry.token}/{index}"
            self._nodes.request(id, entry.token, launch.offering, load, self._part(entry, load))
        return self.open[entry.token]

    def _part(self, entry: Entry, load: Load, held: bool = False) -> Part | None:
        every = list(map(DemandId, entry.gangs))
        gangs = [share.demand for share in load if share.demand in every] if load else every
        standing = any(share.demand.kind is DemandKind.MIN_WORKERS for share in load)
        return None if standing or not gangs else Part(frozenset(gangs), self._clock.now(), held)

    def _hand_over(self, entry: Entry, instance: Instance, load: Load) -> None:
        replaces = [old for old, n in entry.replaces.items() if n == entry.instances.index(instance.id)]
        untouched = instance.tags.get(tags.STATUS) == "uninitialized"
        self._nodes.deliver(instance, load, self._part(entry, load, held=untouched), replaces)

    def _listed(self, entry: Entry) -> tuple[Instance, ...]:
        return tuple(i for i in self._cache.live() if i.tags.get(tags.CLAIM) == entry.token)

    def _is_late(self, instance: Instance) -> bool:
        token = instance.tags.get(tags.CLAIM, "")
        entry = self._entries.get(token)
        return instance.id not in entry.instances if entry else token in self._refused

    def _take_late(self, claim: Claim, instances: Sequence[Instance]) -> None:
        if instances:
            site, seconds = claim.offering.site, self._clock.now() - claim.sent_at
            self._slowest[site] = max(self._slowest.get(site, 0), seconds)
        late = [i for i in instances if i.id not in claim.entry.instances]
        unseen = [i for i in late if not (known := self._cache.get(i.id)) or known.state is State.STOPPED]
        self._cache.add(unseen)
        self._terminate([instance.id for instance in unseen])

    def _terminate(self, late: Sequence[str]) -> None:
        if late:
            self._emit(Note("rollback", f"Terminating {', '.join(late)}, left by a launch that failed."))
        for id in late:
            self._nodes.order(id, Order.TERMINATE)

    def _deliver(self, claim: Claim, instances: Sequence[Instance]) -> None:
        entry, offering, now = claim.entry, claim.offering, self._clock.now()
        entry.status, entry.at, entry.instances = "delivered", now, tuple(i.id for i in instances)
        for instance, load in zip(instances, claim.launch.loads, strict=False):
            self._hand_over(entry, instance, load)
        got, short = len(instances), len(instances) < entry.count
        fell_back = self._availability.searches.is_fallback(claim.launch)
        self._availability.note_delivery(claim.launch, entry.instances, got if entry.restart else entry.count)
        self._unstartable.update(dict.fromkeys(set(entry.restart) - set(entry.instances), now))
        self._emit(Attempted(offering, entry.count, "short" if short else "launched"))
        self._emit(Resolved(("refused", offering.key)))
        verb = "Queued for" if offering.queues else "Restarted" if entry.restart else "Launched"
        text = f"{verb} {n_nodes(got)} of {offering}{f', not the {entry.count} asked for' if short else ''}"
        self._emit(Note("fallback", f"{text}, as a fallback.") if fell_back else Note("launch", f"{text}."))

    def _learn(self, claim: Claim, refusal: Refusal, settled: bool) -> None:
        entry, offering = claim.entry, claim.offering
        what = f"{n_nodes(entry.count)} of {offering}"
        if not settled:
            self._emit(Refused(offering, replace(refusal, verdict=Verdict(Action.MOVE_ON))))
            text = f"No answer for {what} ({refusal}). Whatever it made will be terminated."
        elif entry.restart:
            # A stopped instance can fail for reasons of its own, so a new one is still worth asking for.
            self._unstartable.update(dict.fromkeys(entry.restart, self._clock.now()))
            text = f"Could not restart {what}: {refusal}"
        elif refusal.verdict.action is Action.NEW_TOKEN:
            self._emit(Mishap(offering, refusal))
            text = f"Lost {what}: {refusal}"
        else:
            self._emit(Refused(offering, refusal, entry.count if entry.whole else 1))
            text = f"Refused {what}: {refusal.verdict.cause.value}, {refusal}"
        self._emit(Note("refusal", text, ("refused", offering.key), refusal.code))
        if settled:
            self._emit(Attempted(offering, entry.count, refusal.verdict.cause.value))
        self._availability.searches.note_refusal(
            claim.launch.demand, self._clock.now() - claim.sent_at, settled
        )


def _entry(launch: Launch, token: str, now: float, its_tags: dict[str, str], restart: Sequence[str]) -> Entry:
    offering = launch.offering
    return Entry(
        token=token,
        at=now,
        offering=offering.key,
        site=str(offering.site),
        zone=offering.zone,
        market=offering.market,
        instance_type=offering.group.instance_type,
        count=launch.count,
        whole=launch.whole,
        tags={**its_tags, tags.CLAIM: token},
        restart=tuple(restart),
        gangs=launch.gangs,
        replaces={
            share.demand.name: index
            for index, load in enumerate(launch.loads)
            for share in load
            if share.demand.kind is DemandKind.REPLACEMENT
        },
    )


def _as_launched(entry: Entry, id: str, offering: Offering | None) -> Instance:
    site = Site.parse(entry.site)
    queues = offering.queues if offering else site.traits.queues
    state = State.QUEUED if queues else State.PENDING
    return Instance(id, site, entry.zone, entry.market, entry.instance_type, state, entry.tags)
