"""What must hold whatever the clouds do. Judged by the Ledger and the work, not by the provider's books."""

import math
from collections import Counter
from dataclasses import dataclass

from ray_fallback_provider.config import labels, tags
from ray_fallback_provider.control.calls import CLAIM_SECONDS
from tests.simulation.storm import gpus_of, price_of

STALE_SECONDS = 20  # how old the demand behind a launch may be: a few rounds
ROLLBACK_SECONDS = 60  # in which nothing hinders a rollback
NOTICING_SECONDS = 35  # the longest round, in which a machine's start or end goes unseen
ADOPTION_SECONDS = 90  # in which nothing hinders a listing

TIME_LIMIT_SECONDS = 330  # a node may be replaced this long before its run time ends
_BLINDING = ("outage", "expired_credentials", "list_error", "zone_outage")


def _cost(machine, seconds):
    return 0 if machine.where.market == "reserved" else price_of(machine.where.instance_type) * seconds / 3600


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


@dataclass(eq=False)
class Need:
    """A spell in which one more node could be of use."""

    start: float
    end: float
    gang: object = None


class Referee:
    def __init__(self, sim):
        self.sim = sim
        self.provider = sim.config["provider"]
        self.violations = []
        others = (m for m in sim.ledger.machines.values() if m not in sim.machines())
        self.others = {machine.id: (machine.state, dict(machine.tags)) for machine in others}
        self.needs, self.open_needs = [], {}
        self.planned_at = {}  # by token
        self.answered_at = 0  # when a launch call was last under way
        self.ended_at = {}  # by token: when its last call returned
        self.calling = Counter()  # calls under way, by token: a dead autoscaler's may hang beside its heir's
        self.ending_at = {}  # by id: when a call to end it was last sent, until that returns
        self.whole = set()  # the tokens of launches for gangs
        self.overtaken = set()  # tokens whose second call was answered before their first
        self.late = set()  # ids of machines whose claim had passed its deadline; they only have to go
        self.controls = {}  # by name: when it was given, and the control
        self.bill = 0.0  # of the machines that have ended
        self.unseen = 0.0  # what machines cost while the provider could not know whether they ran
        self.maintenance_at = {}  # by id
        self.booting = {}  # by id: launched, and has neither joined nor been given up
        self.parts = {}  # by id: the gangs that alone can have caused its launch
        self.live = {machine.id for machine in sim.ledger.live()}
        self.overdue = Counter()  # unhindered seconds, by invariant and id
        self.struck = set()  # ids of machines that the storm itself ended, or that had not joined
        self.began = self.checked_at = sim.clock.now()
        sim.ledger.watchers.append(self._changed)
        sim.on_step.insert(0, self._called)
        sim.on_round.append(self.check)

    def flag(self, invariant, detail):
        """Noted and not raised, since the provider would take an exception for a fault of the cloud."""
        self.violations.append(
            Violation(invariant, f"{detail} (at {self.sim.clock.now() - self.began:.0f} s)")
        )

    def check(self):
        now = self.sim.clock.now()
        seconds, self.checked_at = now - self.checked_at, now
        self.note_needs()
        for node in self.sim.ray.nodes:
            machine = self.sim.ledger.machines[node.instance_id]
            if node.joined_at >= machine.started_at:
                self.booting.pop(machine.id, None)
            said = [node.labels.get(key) for key in (labels.CLOUD, labels.REGION, labels.ZONE, labels.MARKET)]
            if said != [machine.where.cloud, machine.where.region, machine.where.zone, machine.where.market]:
                self.flag("labels", f"{machine.id} is in {machine.where}, but says {said}")
        for id_, before in self.others.items():
            if (self.sim.ledger.machines[id_].state, self.sim.ledger.machines[id_].tags) != before:
                self.flag("another cluster", f"{id_} was touched")
        self._check_tracking(seconds)
        self._check_parts(seconds)
        self._check_excused(seconds)
        recent = (m for m in self.sim.ledger.machines.values() if m.id not in self.others)
        self.unseen += sum(_cost(machine, seconds) for machine in recent if self._hindered(machine))
        if self.violations:
            raise self.violations[0]

    def note_needs(self):
        """Each task or bundle that is pending or requested is a need, as is each node to be replaced."""
        sim, now = self.sim, self.sim.clock.now()
        present = {p: j if j.is_gang else None for j in sim.ray.open_jobs for p in j.pieces if p.pending}
        present |= {("request", index): None for index in range(len(sim.ray.requested))}
        for name, spec in sim.config["available_node_types"].items():
            present |= {(name, index): None for index in range(spec.get("min_workers", 0))}
        active = [c for _, c in self.controls.values() if now <= (c.ends or c.deadline or 0)]
        present |= {control.name: None for control in active if control.kind == "warm"}
        told_to_go = {control.subject for control in active if control.deadline}
        returns = self.provider.get("return_after_minutes") is not None
        for machine in sim.workers():
            node = sim.ray.node_on(machine.id)
            later_pool = machine.tags[tags.POOL] != self.provider["pools"][0]["name"]
            if machine.maintenance_at:
                self.maintenance_at[machine.id] = machine.maintenance_at
            warned = machine.end_reason == "interrupted" or machine.maintenance_at
            warned = warned or (machine.ends_at or math.inf) - now <= TIME_LIMIT_SECONDS
            warned = warned or told_to_go & {machine.id, machine.where.zone, machine.tags[tags.POOL]}
            if node and node.pieces and (warned or (returns and later_pool)):
                present["replacement", machine.id] = None
                # Train keeps a request for its running gang, which a node that is leaving no longer meets.
                present |= {("request", p): None for p in node.pieces if p.job.train and node.draining}
        for key in self.open_needs.keys() - present.keys():
            del self.open_needs[key]
        for key, gang in present.items():
            if key not in self.open_needs:
                self.needs.append(self.open_needs.setdefault(key, Need(now, now, gang)))
            self.open_needs[key].end = now

    def _called(self, step):
        with self.sim.ledger.lock:  # as `_changed` is called, for storms on threads
            self._note_call(step)

    def _note_call(self, step):
        if step.method == "launch":
            self.note_needs()
            self._check_pauses(step.args[0])
            self.planned_at.setdefault(step.args[0].token, self.sim.clock.now())
            self.answered_at = self.sim.clock.now()
            token = step.args[0].token
            self.whole.update([token] * step.args[0].whole)
            if step.phase == "sent":
                self.calling[token] += 1
            elif step.phase == "after":
                self.calling -= Counter([token])
                self.overtaken.update({token} & self.calling.keys())
                self.ended_at[token] = self.answered_at
        elif step.method in ("terminate", "release"):
            for instance in step.args[0]:
                id_ = getattr(instance, "id", instance)
                self.ending_at[id_] = -math.inf if step.phase == "after" else self.sim.clock.now()
                if self.booting.pop(id_, None) and not self.sim.ray.node_on(id_):
                    self.struck.add(id_)  # there is no raylet to drain, though one may yet start

    def _changed(self, machine):
        was_live = machine.id in self.live
        (self.live.add if machine.live else self.live.discard)(machine.id)
        if machine.live and not was_live and self._is_late(machine):
            self.late.add(machine.id)
        elif machine.live and not was_live:
            self.late.discard(machine.id)
            self.booting[machine.id] = machine
            self._check_limits()
            self._check_surplus(machine)
            gangs = {need.gang for need in self._needs_behind(machine)}
            if None not in gangs:
                self.parts[machine.id] = gangs
        elif was_live and not machine.live:
            self.booting.pop(machine.id, None)
            self.parts.pop(machine.id, None)
            self._check_no_work_is_lost(machine)
            self.bill += _cost(machine, self.sim.clock.now() - machine.started_at)
            self.unseen += _cost(machine, NOTICING_SECONDS)

    def _check_pauses(self, request):
        """A call that was decided on before the pause may still be repeated."""
        now, places = self.sim.clock.now(), (request.offering.zone, request.offering.pool.name)
        for given, control in self.controls.values():
            paused = control.kind == "pause" and control.subject in places and now < control.ends
            if paused and request.token not in self.planned_at and now > given + STALE_SECONDS:
                self.flag("pause", f"{request.offering} was asked for while {control.subject} was paused")

    def check_bill(self):
        """The history's cost is the clouds' bill within 1%, apart from what no listing could have shown."""
        now, live = self.sim.clock.now() - self.sim.round_seconds, self.sim.machines()  # as of the report
        bill = self.bill + sum(_cost(machine, now - machine.started_at) for machine in live)
        slack = 0.01 * bill + self.unseen + sum(_cost(machine, NOTICING_SECONDS) for machine in live)
        if abs((booked := self.sim.report().usd_this_month or 0) - bill) > slack:
            raise Violation("bill", f"the clouds bill ${bill:.2f}, and the history has ${booked:.2f}")

    def _is_late(self, machine):
        token = machine.tags.get(tags.CLAIM)
        accepted = machine.started_at if token in self.calling else self.ended_at.get(token, 0)
        return token in self.overtaken or accepted - self.planned_at.get(token, accepted) >= CLAIM_SECONDS

    def _is_overdue(self, machine):
        """Whether it has waited out its queue's `wait_seconds`, so that its work could ask elsewhere."""
        pool = next(pool for pool in self.provider["pools"] if pool["name"] == machine.tags[tags.POOL])
        accepted = self.ended_at.get(machine.tags.get(tags.CLAIM), machine.started_at)
        queues = "partition" in pool or pool.get("market") == "flex-start"
        return queues and machine.started_at - accepted >= pool.get("wait_seconds", math.inf)

    def _check_limits(self):
        """An overdue job stays queued while its work asks elsewhere, and can start meanwhile."""
        excused = {id_ for id_, machine in self.booting.items() if self._is_overdue(machine)}
        asked = (self.planned_at.get(m.tags.get(tags.CLAIM), math.inf) for m in self.booting.values())
        since = min(asked, default=math.inf) - ADOPTION_SECONDS  # a start may show that late
        excused |= {m.id for m in self.sim.workers() if m.started_at >= since and self._is_overdue(m)}
        for breach in self._breaches(excused):
            self.flag("limit", breach)

    def _check_excused(self, seconds):
        for machine in filter(self._is_overdue, self.sim.workers()):
            breaches = list(self._breaches(set()))
            if self._overdue("limit", machine, breaches, seconds) > ROLLBACK_SECONDS:
                self.flag("limit", f"{breaches[0]}, since {machine.id} started late and was kept")

    def _breaches(self, excused):
        config, machines = (
            self.sim.config,
            [m for m in self.sim.machines() if m.id not in self.late | excused],
        )
        workers = [machine for machine in machines if machine.id != self.sim.head_id]
        types = Counter(machine.tags[tags.NODE_TYPE] for machine in workers)
        pools = Counter(machine.tags.get(tags.POOL) for machine in machines)
        billed = [machine.where.instance_type for machine in machines if machine.where.market != "reserved"]
        limits = [
            ("max_workers", len(workers), config["max_workers"]),
            (
                "max_gpus",
                sum(gpus_of(m.where.instance_type) for m in machines),
                self.provider.get("max_gpus"),
            ),
            ("max_usd_per_hour", round(sum(map(price_of, billed)), 6), self.provider.get("max_usd_per_hour")),
            *(
                (f"max_workers of {t}", n, config["available_node_types"][t].get("max_workers"))
                for t, n in types.items()
            ),
            *(
                (f"max_nodes of {p['name']}", pools[p["name"]], p.get("max_nodes"))
                for p in self.provider["pools"]
            ),
        ]
        for name, used, limit in limits:
            if limit is not None and used > limit:
                yield f"{name} is {limit}, but the clouds hold {used}"

    def _needs_behind(self, machine):
        planned = self.planned_at.get(machine.tags.get(tags.CLAIM), machine.started_at)
        return [need for need in self.needs if need.start <= planned <= need.end + STALE_SECONDS]

    def _check_surplus(self, new):
        """Each machine that is booting must have a need of its own, from the time when it was planned."""
        payers = {}

        def pay(machine, tried):
            for need in self._needs_behind(machine):
                if need not in tried:
                    tried.add(need)
                    if need not in payers or pay(payers[need], tried):
                        payers[need] = machine
                        return True
            return False

        now, patience = self.sim.clock.now(), self.provider["join_timeout_seconds"]
        # One that is past its join deadline is given up in the round that replaces it.
        self.booting = {
            id_: m for id_, m in self.booting.items() if m.reachable or now < m.started_at + patience
        }
        sound = [
            machine
            for machine in self.booting.values()
            if not (machine.ends_at or machine.maintenance_at or self._is_overdue(machine))
            # A gang keeps its reserved parts, which cost nothing, while it asks for all its nodes elsewhere.
            if not (machine.id in self.parts and machine.where.market == "reserved" != new.where.market)
        ]
        if not all(pay(machine, set()) for machine in sound):
            self.flag(
                "double launch", f"with {new.id}, more are booting than were needed: {[m.id for m in sound]}"
            )

    def _check_no_work_is_lost(self, machine):
        node = self.sim.ray.node_on(machine.id)
        if (
            node
            and not node.draining
            and machine.ends_at is None
            and machine.id not in self.struck
            and self.maintenance_at.get(machine.id, math.inf) > self.sim.clock.now()
            and node.pieces
        ):
            self.flag(
                "work lost", f"{machine.id} was ended, undrained, under {[p.job.name for p in node.pieces]}"
            )

    def _hindered(self, machine):
        """Whether the provider may be unable to see or end this machine now."""
        blinded = any(
            fault.kind in _BLINDING and fault.after_seconds <= self.sim.elapsed < fault.until_seconds
            for fault in self.sim.ledger.scenario.faults
        )
        unsettled = self.sim.clock.now() - self.answered_at < 30  # more than the longest pause between tries
        return blinded or unsettled or self.sim.state is None or machine.visible_at > self.sim.clock.now()

    def _under_way(self, *tokens):
        """Whether a launch call with one of these tokens may still be answered in time."""
        since = self.sim.clock.now() - CLAIM_SECONDS
        return any(token in self.calling and self.planned_at[token] > since for token in tokens)

    def _overdue(self, invariant, machine, offends, seconds):
        key = invariant, machine.id
        self.overdue[key] = self.overdue[key] + seconds * (not self._hindered(machine)) if offends else 0
        return self.overdue[key]

    def _check_tracking(self, seconds):
        tracked = self.sim.tracked()
        for machine in self.sim.machines():
            # A node that is emptied for a gang is kept from Ray's autoscaler until its raylet has gone.
            draining = (node := self.sim.ray.node_on(machine.id)) and node.draining
            # So is a gang's part while the calls for its rest are out, and a node that is slow to end.
            held = machine.tags.get(tags.CLAIM) in self.whole and self._under_way(*self.calling)
            ending = self.sim.clock.now() - self.ending_at.get(machine.id, -math.inf) < ADOPTION_SECONDS
            launching = self._under_way(machine.tags.get(tags.CLAIM))
            unknown = not (machine.id in tracked or draining or held or ending or launching)
            if self._overdue("untracked", machine, unknown, seconds) > ADOPTION_SECONDS:
                self.flag("untracked", f"Ray does not know of {machine.id}")

    def _check_parts(self, seconds):
        """A machine that was bought for gangs alone must go if the cluster has too little for any of them."""
        waits = [pool.get("wait_seconds", 0) for pool in self.provider["pools"]]
        deadline = self.provider.get("gang_hold_seconds", 0) + sum(waits) + ROLLBACK_SECONDS
        for id_, gangs in list(self.parts.items()):
            machine, node = self.sim.ledger.machines[id_], self.sim.ray.node_on(id_)
            if (node and node.pieces) or not all(gang.pending and not gang.finished_at for gang in gangs):
                del self.parts[id_]  # it has served, or is now just an idle node
                continue
            wanted = self._under_way(*self.calling) or any(
                need.gang is None or self._has_room(need.gang) for need in self.open_needs.values()
            )
            if self._overdue("part", machine, not wanted, seconds) > deadline:
                self.flag("part of a gang", f"{id_} is held for a gang that is not whole")

    def _has_room(self, gang):
        piece, slots = gang.pieces[0], Counter()
        size = piece.resources["GPU"]
        for machine in self.sim.workers():
            zone, node = {labels.ZONE: machine.where.zone}, self.sim.ray.node_on(machine.id)
            if all(requirement.met_by(zone) for selector in piece.selectors for requirement in selector):
                fits = (node.free["GPU"] if node else gpus_of(machine.where.instance_type)) // size
                slots[zone.get(gang.topology)] += min(fits, 1) if gang.strategy == "STRICT_SPREAD" else fits
        return max(slots.values(), default=0) >= gang.pending
