"""The control loop: apply results, observe Ray, run the rules, plan, journal, and dispatch the calls."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ray_fallback_provider.clock import SteadyClock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control import reporting
from ray_fallback_provider.control.actions import (
    Action,
    Call,
    ReadActors,
    SetClosed,
    SetOrder,
    SetPart,
    View,
    terminate,
)
from ray_fallback_provider.control.alarms import Alarms
from ray_fallback_provider.control.availability import Availability
from ray_fallback_provider.control.claims import Claim, Claims
from ray_fallback_provider.control.controls import ControlFolder
from ray_fallback_provider.control.demand.pending import Pending
from ray_fallback_provider.control.dispatch import Answered, Dispatcher, Ended, IdleDrained, Priced, RoomFound
from ray_fallback_provider.control.events import EventLog, Note
from ray_fallback_provider.control.history.recorder import Recorder
from ray_fallback_provider.control.history.webhook import Webhook
from ray_fallback_provider.control.journal import Journal
from ray_fallback_provider.control.lease import Lease
from ray_fallback_provider.control.listing import InstanceCache
from ray_fallback_provider.control.memory import MemoryFile
from ray_fallback_provider.control.nodes import PHASES, NodeRecord, Nodes
from ray_fallback_provider.control.observation import Actor, Observation, RayControl
from ray_fallback_provider.control.offerings import OfferingIndex
from ray_fallback_provider.control.report import EventRow, Report, ShortageRow
from ray_fallback_provider.control.rules import gangs, joining, scope
from ray_fallback_provider.control.rules.sequence import Rules
from ray_fallback_provider.control.runtime import Runtime
from ray_fallback_provider.control.snapshots import snapshot_of
from ray_fallback_provider.planning.plan import Launch, Plan
from ray_fallback_provider.planning.planner import Planner
from ray_fallback_provider.planning.snapshot import Snapshot

STALE_SECONDS = 60.0  # demand that is older is not bought for
ACTORS_SECONDS = 15.0  # how long one reading of Ray's table of actors is used


class Controller:
    """Buys and ends one cluster's nodes. It plans in each of Ray's rounds, and whenever clouds answer.

    One lock guards it and all that it owns. No cloud or GCS call runs under that lock: calls go to the
    dispatcher's threads, and whoever takes the lock next applies their results.
    """

    def __init__(self, cluster: Cluster, runtime: Runtime, ray: RayControl) -> None:
        self.cluster, self._runtime, self._ray = cluster, runtime, ray
        self._clock = clock = SteadyClock(runtime.clock)
        folder = runtime.state_dir(cluster.name)
        self.lease, self._memory_file = Lease(folder, clock), MemoryFile(folder)
        self._controls = ControlFolder(folder)
        self.cache = InstanceCache(cluster.provider, cluster.name, runtime, clock)
        self.index = OfferingIndex(cluster.provider, cluster.bootstrapped)
        self.log = EventLog(clock)
        self.plan = Plan()
        self.alarms = Alarms()  # since the latest round began
        self._lock = threading.RLock()
        self._planner = Planner(cluster)
        self._availability = Availability(clock, cluster)
        self._history, self._webhook = Recorder(folder, clock), Webhook(runtime.may_post)
        self.log.sinks += [self._availability.learn, self._history.note, *runtime.sinks]
        self._nodes = Nodes(clock, self.index, self.log.emit)
        journal = Journal(folder, clock, self.lease)
        self._claims = Claims(clock, journal, self.cache, self._nodes, self._availability, self.log.emit)
        self._dispatcher = Dispatcher(runtime.spawn, clock, self.cache, ray, self._replan)
        self._pending = Pending(clock)
        self._rules = Rules()
        self._seen, self._seen_at = Observation(), float("-inf")
        self._shown: set[str] = set()
        self._unsent: list[Launch] | None = None  # the gangs' later launches, while the last plan holds
        self._snapshot = Snapshot()
        self._actors: Mapping[str, Sequence[Actor]] | None = None
        self._actors_at, self._actors_wanted = float("-inf"), list[ReadActors]()
        self._recovered = self._answered = self._closed = False

    def configure(self, cluster: Cluster) -> None:
        with self._locked():
            self._use(cluster)
            self.cache.configure(cluster.provider)
            self._availability.configure(cluster)
            self._pending.labels.forget()

    def close(self) -> None:
        """Stop for good. Another controller takes over, from the journal."""
        with self._lock:
            self._closed = True

    def wait_idle(self, timeout: float) -> bool:
        return self._dispatcher.wait_idle(timeout)

    def tell(self, note: Note) -> None:
        with self._lock:
            self.log.emit(note)

    def list_for_ray(self) -> list[str]:
        """List the clouds, and return the ids of the instances that Ray is to install, run and remove."""
        with self._locked():
            for seconds in self._clock.take_jumps():
                self.log.emit(reporting.clock_jump(seconds))
                self.cache.forget_backends()
        self.cache.refresh(self._sites(), notices=True)
        # The head's tags may have just named more sites.
        if unlisted := self._sites() - self.cache.listings.keys():
            self.cache.refresh(unlisted, notices=True)
        self._replan(now=True)
        with self._locked():
            self._recover(head.id if (head := self.cache.head()) else None)
            self._take_listing()
            self._apply(joining.surplus_heads(self._view()))
            self._apply(reporting.listing_notes(self.cache))
            shown = [node.id for node in self._nodes if PHASES[node.phase].shown]
            self._shown = set(shown)
            return shown

    def round(self, seen: Observation) -> None:
        """Act on what Ray reports. Call it only once the head's raylet runs."""
        self._read_actors()
        drains = self._ray.drain_deadlines() if any(r.node.leaving for r in seen.raylets.values()) else {}
        notes = self._pending.owners.read(self._ray, seen, self._actors, self.cluster)
        with self._locked(retry=True):
            self._apply(notes)
            self._seen, self._seen_at, self.alarms = seen, self._clock.now(), Alarms()
            self._recover(seen.head)
            self.cache.take_raylets({id: r.node for id, r in seen.raylets.items()}, self.index.instance_of)
            self._claims.expire()
            self._rules.controls.read(self._controls, seen, self._nodes.records, self.log.wall_time())
            self._rules.controls.note_drains(drains, self._nodes.records)
            self._take_listing()
            joined = self._nodes.take_observation(seen, self._shown)
            self._apply(joining.learn_from_losses(self._view(), self._nodes.take_lost()))
            self._apply(joining.note_joins(joined))
            self._apply(self._pending.observe(seen, self._nodes.records, self.cluster, self._actors))
            self._apply(self._history.record(self._view(), self.cache, self.index))
            for rule in self._rules.before_plan:
                self._apply(rule(self._view()))
            self._plan()
            self._nodes.forget_loads()
            for rule in self._rules.after_plan:
                self._apply(rule(self._view()))
            self._apply(reporting.lasting_notes(self._view(), self._availability, self._rules.queues))
            self._claims.tidy()
            self._availability.keep_only(self._nodes.records)
            self._apply(self._history.write())
            self._memory_file.write(self._availability.memory)
            self._clock.skip_pauses = any(not node.joined for node in self._snapshot.nodes)

    def kept(self) -> set[str]:
        """Nodes that are not to be removed as idle."""
        with self._lock:
            return self._rules.kept(self._view())

    def early_removals(self) -> dict[str, str]:
        """Idle nodes that are to go before their time, each with the reason."""
        with self._lock:
            kept = self.kept()
            useless = "it is idle, and holds a limit that waiting work needs"
            removals = {id: useless for id in self.plan.removals if id not in kept}
            self._availability.freeing.update(removals)
            return removals | scope.in_the_way(self._view(), kept)

    def infeasible(self) -> set[str]:
        with self._lock:
            return reporting.infeasible(self._view())

    def give_up(self, ids: Iterable[str]) -> None:
        """Ray is done with these: they are idle, dead, over a limit, or would not install."""
        ids = list(ids)
        drained = self._ray.ended_by_drain(ids)
        with self._locked():
            self._take_listing()
            # A user has taken these out of service, so they are not to be started again from the cache.
            self._apply(terminate(n.id for n in self._nodes if n.id in drained and n.alive and not n.order))
            self._apply(joining.dropped_by_ray(self._view(), ids))

    def note_setup_failure(self, instance_id: str, reason: str) -> None:
        """Say why a node's set-up failed, before Ray gives the node up. `reason` holds no secret."""
        with self._lock:
            if node := self._nodes.records.get(instance_id):
                self._nodes.update(node, setup_failure=reason)

    def note_removals(self, ids: Iterable[str]) -> None:
        """Ray is about to drain these. The journal says so first, since they bill on after their raylets."""
        with self._lock:
            for node in filter(None, map(self.node, ids)):
                self._nodes.update(node, dropped=True)
            self._claims.write()

    def node(self, id: str) -> NodeRecord | None:
        return self._nodes.records.get(id)

    def take_report(self) -> tuple[Report, list[EventRow]]:
        """The report, and the events since the last one."""
        with self._locked():
            parts = self.cache, self.log, self._claims, self._availability, self._rules
            report = self._history.completed(reporting.report(self._view(), *parts), self.cluster)
            self._apply(self._webhook.tell(report, self.cluster.provider.webhook_url, self._clock.now()))
            unread = list(self.log.unread)
            self.log.unread.clear()
            self.log.waits.clear()
            return report, unread

    def in_flight(self) -> list[tuple[str, str, int, float]]:
        with self._lock:
            return reporting.in_flight(self._view(), self._clock.offset)

    def shortages(self) -> list[tuple[Offering, ShortageRow, float]]:
        with self._lock:
            return list(self._availability.rows())

    @contextmanager
    def _locked(self, retry: bool = False) -> Iterator[None]:
        """One step of the loop: apply the inbox, run the body, and then start the calls that they led to."""
        try:
            with self._lock:
                self._take_results()
                yield
                self._dispatcher.end(() if self._closed else self._nodes, retry)
        finally:
            self._dispatcher.start()

    def _take_results(self) -> None:
        for result in () if self._closed else self._dispatcher.results():
            match result:
                case Answered(claim, answer):
                    live = sum(instance.live for instance in answer.instances)
                    if live < claim.entry.count or claim.entry.token not in self._claims.open:
                        self._unsent = None
                    self._claims.take(claim, answer)
                    self._answered = True
                case IdleDrained(id, why, accepted):
                    self._apply(gangs.drained(self._view(), id, why, accepted))
                    self._answered, self._unsent = True, None
                case Ended(ids, order):
                    # Stopping may have ceased to be enough for some, while the cloud was being asked.
                    nodes = self._nodes.records
                    self.cache.mark_ended(i for i in ids if i not in nodes or nodes[i].order in (order, None))
                    self._dispatcher.note_ended(ids)
                    self._take_listing()
                case Priced(prices):
                    offerings = tuple(
                        replace(o, price=prices.get(o.key, o.price)) for o in self.cluster.offerings
                    )
                    self._use(replace(self.cluster, offerings=offerings))
                case RoomFound(offerings):
                    self._rules.queues.room = set(offerings)
                case _:
                    self.log.emit(result)

    def _replan(self, now: bool = False) -> None:
        """Plan once for all the answers that have come.

        Full deliveries are what the last plan expected. So it goes on, and no other is made until every
        call has its answer, or until Ray is about to list the nodes (`now`).
        """
        with self._locked():
            if self._closed or not self._answered or not self.lease.held():
                return
            self._claims.write()
            fresh = self._clock.now() - self._seen_at <= STALE_SECONDS
            if fresh and not now and self._unsent is not None:
                self._launch(self._unsent)
                if self._claims.open:
                    return
            self._take_listing()
            if fresh:
                self._apply(joining.learn_from_losses(self._view(), self._nodes.take_lost()))
                self._apply(self._rules.queues.check(self._view()))
                self._plan()

    def _plan(self) -> None:
        self._answered, availability = False, self._availability
        in_flight = [claim.launch for claim in self._claims.open.values()]
        asking = {key for launch in in_flight for key in (*launch.demand, *launch.gangs)}
        while True:
            listings = {site: self.cache.listings.get(site) for site in self.index.sites}
            snapshot = snapshot_of(self._view(), self._rules, availability, self._claims, listings)
            snapshot = replace(snapshot, over_budget=self._history.over_budget(self.cluster))
            search = partial(availability.plan, make=self._planner.plan_snapshot, in_flight=in_flight)
            self._snapshot = snapshot
            plan, actions = self._rules.queues.plan(self._view(), snapshot, search)
            self._apply(actions)
            self.plan = self._rules.explain(self._view(), plan)
            self._apply(self._pending.note(self.plan, asking, self._nodes.records, self._seen.raylets))
            self._rules.returns.note(self._view())
            self._apply(reporting.wait_notes(self.plan, asking))
            actions = self._apply(self._rules.gangs.check(self._view()))
            # If a rollback ends nodes, the plan counted on them, and not on the stock that they give back.
            if not any(isinstance(action, SetOrder) for action in actions):
                break
        on_their_way = (share.demand for node in self._nodes for share in node.load)
        riding = (key for key, ids in self.plan.hosts.items() if not ids <= self._seen.raylets.keys())
        searching = {*asking, *self._pending.expected_back(), *on_their_way, *riding}
        availability.searches.keep_only(self.plan, searching)
        self.alarms.deadlines.update(availability.searches.ends())
        self._launch(self.plan.launches)

    def _launch(self, planned: Sequence[Launch]) -> None:
        self._unsent, availability = None, self._availability
        if self._recovered and not self._closed and not self._rules.interruptions.head_ending:
            in_flight = [claim.launch for claim in self._claims.open.values()]
            due = self._rules.gangs.next_launches(planned, in_flight, availability.shortages.refused_at)
            launches = availability.searches.to_send(due, in_flight)
            self._send(self._claims.make(launches, self.cluster, self._runtime.new_token))
            self._rules.queues.note_launches(self._view(), launches)
            if len(launches) == len(due) and not self._claims.journal_error:
                sent = set(map(id, due))
                self._unsent = [launch for launch in planned if id(launch) not in sent]

    def _apply(self, actions: Iterable[Action]) -> list[Action]:
        actions = list(actions)  # a rule sees one state throughout
        for action in actions:
            match action:
                case SetOrder(id, order):
                    self._nodes.order(id, order)
                case SetPart(id, part):
                    self._nodes.update(self._nodes.records[id], part=part)
                case SetClosed(id, closed):
                    self._nodes.update(self._nodes.records[id], closed=closed)
                case ReadActors():
                    self._actors_wanted.append(action)
                case _ if isinstance(action, Call):
                    self._dispatcher.call(action)
                case _:
                    self.log.emit(action)
        return actions

    def _use(self, cluster: Cluster) -> None:
        self.cluster, self._availability.cluster, self._planner = cluster, cluster, Planner(cluster)
        self.index = OfferingIndex(cluster.provider, cluster.bootstrapped, cluster.offerings)
        self._nodes.configure(self.index)
        self._unsent = None

    def _view(self) -> View:
        nodes, raylets = self._nodes.records, self._seen.raylets
        return View(
            self._clock.now(),
            self.cluster,
            nodes,
            raylets,
            self._pending,
            self._availability.spot,
            self.plan,
            self._snapshot,
            self._planner,
            self._actors,
            self.alarms,
        )

    def _sites(self) -> set[Site]:
        return {
            *self.index.sites,
            *self.cache.tagged_sites,
            *(instance.site for instance in self.cache.live()),
        }

    def _take_listing(self) -> None:
        answered = (i for i in self.cache.all() if i.tags.get(tags.CLAIM) not in self._claims.open)
        self._nodes.take_listing(answered, self._rules.controls.notices(self._nodes, self.cache.notices))
        self._claims.sweep()

    def _read_actors(self) -> None:
        """On Ray's thread and without the lock, so that a slow GCS holds up no launch."""
        wanted, self._actors_wanted, now = self._actors_wanted, [], self._clock.now()
        if now - self._actors_at >= ACTORS_SECONDS or any(each.fresh for each in wanted):
            self._actors, self._actors_at = (self._ray.actors(), now) if wanted else (None, float("-inf"))

    def _recover(self, head: str | None) -> None:
        if head and not self._recovered:
            self._recovered = True
            self._availability.remember(self._memory_file.read(head))
            self._send(self._claims.recover(head, self.cluster))

    def _send(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._dispatcher.launch(claim, self._is_futile, self._is_wanted)

    def _is_futile(self, claim: Claim) -> bool:
        """Whether another claim has been refused there since this one was planned."""
        with self._lock:
            self._take_results()
            least = claim.entry.count if claim.entry.whole else 1
            allowed = claim.resent or self._availability.shortages.allow(claim.offering, least)
            return self._closed or not allowed

    def _is_wanted(self, claim: Claim) -> bool:
        return not self._closed and claim.entry.token in self._claims.open
