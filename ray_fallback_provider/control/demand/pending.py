"""The demand to plan for, and for how long each part of it has waited."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ray_fallback_provider.backends.base import State
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.control.demand.gangs import GangMemory
from ray_fallback_provider.control.demand.labels import MissingLabels
from ray_fallback_provider.control.demand.lag import GangLag, RequestLag, TaskLag
from ray_fallback_provider.control.demand.stuck import Stuck
from ray_fallback_provider.control.events import Event, Resolved, WaitEnded
from ray_fallback_provider.control.nodes import NodeRecord
from ray_fallback_provider.control.observation import Actor, Observation, Raylet
from ray_fallback_provider.control.owners import Owners
from ray_fallback_provider.planning.demand import (
    Demand,
    DemandId,
    DemandKind,
    Gang,
    ResourceRequest,
    Tasks,
)
from ray_fallback_provider.planning.limits import BUDGET
from ray_fallback_provider.planning.plan import Plan
from ray_fallback_provider.planning.snapshot import Snapshot
from ray_fallback_provider.planning.spares import spares_of
from ray_fallback_provider.planning.wording import describe

D = TypeVar("D", bound=Demand)
WARM = DemandId(f"{DemandKind.REQUEST.value}#warm")
OPTIONAL = (DemandKind.SPARE, DemandKind.RETURN, DemandKind.PROBE)  # no work waits for these


class Pending:
    """What Ray reports as pending, corrected for Ray's lag, with ids and ages that last across rounds."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._task_lag, self._gang_lag, self._request_lag = TaskLag(), GangLag(), RequestLag()
        self._stuck, self.memory, self.labels = Stuck(), GangMemory(), MissingLabels()
        self.owners = Owners(clock)
        self._team_gpus: dict[str, float] = {}
        self.gangs: dict[DemandId, Gang] = {}
        self.tasks: dict[DemandId, Tasks] = {}
        self.spares: dict[DemandId, Tasks] = {}
        self._capped = False  # a limit held work back in the last plan, so spares give up their room
        self._requests: list[ResourceRequest] = []
        self.unserved: set[DemandId] = set()  # what lacked a node in the last plan
        self._paused: set[DemandId] = set()
        self._since: dict[DemandId, float] = {}  # demand that needs nodes which do not run yet
        self._last_hosts: dict[DemandId, frozenset[str]] = {}

    @property
    def unsure(self) -> bool:
        """Whether a resource request is being held back, so that no node can be called unwanted."""
        return self._request_lag.holding

    def observe(
        self,
        seen: Observation,
        records: Mapping[str, NodeRecord],
        cluster: Cluster,
        actors: Mapping[str, Sequence[Actor]] | None,
    ) -> list[Event]:
        nodes = [raylet.node for raylet in seen.raylets.values()]
        gangs = self.memory.observe(seen.gangs, {g for node in nodes for g in node.groups}, self._clock.now())
        self._paused = self._gang_lag.paused(gangs, seen.raylets)
        gangs = sorted(map(self._owned, gangs), key=lambda gang: -gang.priority)  # and then oldest first
        self.gangs = {gang.key: gang for gang in gangs if gang.key not in self._paused}
        self._team_gpus = defaultdict(float)
        for raylet in seen.raylets.values() if cluster.provider.teams else ():
            for owner, gpus in self.owners.holdings(raylet, (actors or {}).get(raylet.id), "GPU"):
                self._team_gpus[owner.team] += gpus
        booting = any(n.instance and n.instance.live and not n.raylet for n in records.values())
        self.tasks = {t.key: t for t in self._task_lag.discount(seen.tasks, seen.raylets.values(), booting)}
        self._requests = self._request_lag.hold(
            [self.memory.book(r, self.gangs, nodes) for r in seen.requests]
        )
        self.spares = {spare.key: spare for spare in spares_of(cluster)}
        self._last_hosts = {key: ids for key, ids in self._last_hosts.items() if self.wanted(key)}
        return [
            *self.labels.observe(records.values(), cluster.provider.disable_node_updaters),
            *self._stuck.keep_only({*self.tasks, *self._last_hosts, *self.gangs}),
        ]

    def expected(self, key: DemandId) -> bool:
        """Whether this gang is out of the plan only for a moment."""
        return key in self._paused or self.memory.expected_back(key, self._clock.now())

    def expected_back(self) -> set[DemandId]:
        return set(filter(self.expected, self._last_hosts))

    def wanted(self, key: DemandId) -> bool:
        return key in self.gangs or self.expected(key)

    def rays_key(self, key: DemandId) -> str:
        return self.memory.group_id_of(key) if key in self.gangs else key

    def waited(self, key: DemandId) -> float:
        return self._clock.now() - self._since[key] if key in self._since else 0

    def describe(self, key: DemandId) -> str:
        if key == WARM:
            return "room for `warm`"
        demand = self.gangs.get(key) or self.tasks.get(key) or self.spares.get(key)
        return describe(demand) if demand else f"{key.kind.value} of {key.name}" if key.name else key

    def kept(self) -> set[str]:
        """Nodes that a gang counts on, or that Ray may yet place it on."""
        return set[str]().union(*self._last_hosts.values())

    def snapshot(self, cluster: Cluster, whole_only: Collection[DemandId]) -> Snapshot:
        gangs = (replace(self._dated(gang), whole_only=key in whole_only) for key, gang in self.gangs.items())
        spares = () if self._capped else self.spares.values()
        return Snapshot(
            gangs=tuple(map(self.labels.narrow, gangs)),
            tasks=tuple(self.labels.narrow(self._dated(tasks)) for tasks in (*self.tasks.values(), *spares)),
            requests=tuple(map(self._dated, self._requests)),
            team_gpus=self._team_gpus,
            min_workers_waited={
                k.name: self.waited(k) for k in self._since if k.kind is DemandKind.MIN_WORKERS
            },
        )

    def note(
        self,
        plan: Plan,
        asking: Collection[DemandId],
        records: Mapping[str, NodeRecord],
        raylets: Mapping[str, Raylet],
    ) -> Iterator[Event]:
        """Learn from a plan. `asking` holds the demand that has a call in flight."""
        now, waiting = self._clock.now(), {w.demand for w in plan.waiting}
        self.unserved = unserved = waiting.union(asking, *(x.demand for x in plan.launches))
        work = (w for w in plan.waiting if w.demand.kind not in OPTIONAL)
        self._capped = any(w.limited or w.cause == BUDGET.kind for w in work)
        self._since = dict.fromkeys(unserved, now) | self._since
        bought = [
            (share.demand, n.instance.state) for n in records.values() if n.instance for share in n.load
        ]
        starting = {key for key, state in bought if state in (State.QUEUED, State.PENDING)}
        delivered = {key for key, _ in bought}
        for key in [k for k in self._since if not (k in unserved or k in starting or self.expected(k))]:
            since = self._since.pop(key)
            yield Resolved(("waiting", key))
            if key in delivered:
                yield WaitEnded(now - since)

        served = {key: plan.hosts.get(key, frozenset()) for key in self.gangs if key not in unserved}
        self._gang_lag.note(served, raylets)
        for key, gang in self.gangs.items():
            counted = plan.hosts.get(key, frozenset())
            self._last_hosts[key] = counted if key in waiting else counted | self._stuck.still_usable(key)
            hosts = [raylets[id] for id in served.get(key, ()) if id in raylets]
            yield from self._stuck.watch_gang(
                gang, hosts if len(hosts) == len(served.get(key, ())) else [], now
            )
        for key, tasks in self.tasks.items():
            hosts = [raylets[id] for id in plan.hosts.get(key, ()) if id in raylets]
            yield from self._stuck.watch_tasks(tasks, hosts, now)

    def _owned(self, gang: Gang) -> Gang:
        if (owner := self.owners.of_group(gang.group_id)) is None:
            return gang
        name = f"{self.owners.names.get(gang.group_id, '')} (job {owner.name})".strip()
        return replace(gang, priority=owner.priority, team=owner.team, name=name)

    def _dated(self, demand: D) -> D:
        return replace(demand, waited=self.waited(demand.key), avoid=self._stuck.avoid(demand.key))
