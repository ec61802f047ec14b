"""Whether a scenario is about this cluster. An outage of a zone that it lacks would pass for a good day."""

import math
from collections.abc import Iterator, Sequence

from ray_fallback_provider.backends import cloud_named
from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.errors import KeyPath, Problem
from ray_fallback_provider.config.offerings import Offering, make_offerings
from ray_fallback_provider.config.spelling import closest, listed
from ray_fallback_provider.simulation.gcs import HAS_TOPOLOGY
from ray_fallback_provider.simulation.memory import in_each_zone, size_of, where_of
from ray_fallback_provider.simulation.scenario import (
    PLACE_KEYS,
    Capacity,
    Fault,
    Match,
    Quota,
    Scenario,
)

MAX_PIECES = 10_000  # tasks and bundles: each is looked at in every round


def workload_problems(scenario: Scenario) -> Iterator[Problem]:
    if not scenario.workload:
        remedy = 'Add some, as in `workload: [{gang: "4x{GPU: 8}"}, {tasks: "8x{GPU: 1}"}]`.'
        yield Problem(("workload",), "there is no work to rehearse", remedy)
    pieces = sum(count * (work.repeat or 1) for work in scenario.workload for _, count in work.bundles)
    if pieces > MAX_PIECES:
        message = f"has {pieces:,} tasks and bundles, and a rehearsal takes {MAX_PIECES:,}"
        yield Problem(("workload",), message, "Write fewer tasks that run for longer.")


def caveats(scenario: Scenario, cluster: Cluster) -> Iterator[str]:
    clouds = map(cloud_named, dict.fromkeys(offering.site.cloud for offering in cluster.offerings))
    times = [f"{cloud.call_seconds:g} s on {cloud.traits.title}" for cloud in clouds if cloud.call_seconds]
    if times and scenario.call_seconds is None:
        yield f"A launch call is assumed to take {' and '.join(times)}. State yours in `call_seconds`."
    if any(o.market == "spot" and o.price and o.price == o.top_price for o in cluster.offerings):
        yield "Spot nodes are counted at their stated price. A spot pool can have `prices` of its own."
    if not HAS_TOPOLOGY and any(work.same_zone for work in scenario.workload):
        yield "This Ray does not tell its autoscaler of `same_zone`. Upgrade it, or set `gang_scope: zone`."


def unmatched(scenario: Scenario, cluster: Cluster) -> Iterator[Problem]:
    """The entries that can have no effect on this cluster."""
    heads = make_offerings(cluster.provider, cluster.bootstrapped, cluster.bootstrapped.head)
    offerings = [each for offering in (*cluster.offerings, *heads) for each in in_each_zone(offering)]
    for index, rule in enumerate(scenario.capacity):
        path = ("capacity", index)
        yield from _misses(path, rule, offerings) or _hidden(path, rule, scenario.capacity[:index], offerings)
    for index, quota in enumerate(scenario.quotas):
        path = ("quotas", index)
        yield from _misses(path, quota, offerings) or _unused(path, quota, offerings)
    for index, fault in enumerate(scenario.faults):
        path = ("faults", index)
        yield from _misses(path, fault, offerings) or _harmless(path, fault, offerings)
    yield from _reservations(scenario, cluster, offerings)
    subnets = {s for o in offerings for s in cloud_named(o.site.cloud).stated_subnets(o.group.node_config)}
    for index, subnet in enumerate(scenario.subnets):
        if subnet.id not in subnets:
            yield _lacks(("subnets", index, "id"), "subnet", subnet.id, sorted(subnets))
    named = [pool.partition or "" for pool in cluster.pools if not pool.site.traits.regional]
    queues = [name for names in named for name in names.split(",")]
    for cloud, section in scenario.sections.items() if "" not in queues else ():
        for name in section.named_partitions():
            if name not in queues and all(o.zone != name for o in offerings):
                yield _lacks((cloud, "partitions", name), "partition", name, list(filter(None, queues)))


def _lacks(path: KeyPath, noun: str, name: str, known: Sequence[str]) -> Problem:
    known = list(dict.fromkeys(known))
    remedy = f"Use one of: {listed(known)}." if known else "Leave the entry out."
    if len(known) > 3 and (meant := closest(name, known, 0.85)):
        remedy = f"Did you mean `{meant}`? {remedy}"
    return Problem(path, f"the cluster has no {noun} `{name}`", remedy)


def _misses(path: KeyPath, match: Match, offerings: Sequence[Offering]) -> list[Problem]:
    if any(match.covers(where_of(offering)) for offering in offerings):
        return []
    named = {key: value for key in PLACE_KEYS if (value := getattr(match, key))}
    known = {key: [getattr(where_of(o), key).lower() for o in offerings] for key in named}
    lacking = [
        _lacks((*path, key), key.replace("_", " "), value, known[key])
        for key, value in named.items()
        if value not in known[key]
    ]
    message = f"no pool offers {' with '.join(f'`{value}`' for value in named.values())}"
    return lacking or [Problem(path, message, "Leave out one of these keys, or the entry.")]


def _hidden(
    path: KeyPath, rule: Capacity, earlier: Sequence[Capacity], offerings: Sequence[Offering]
) -> Iterator[Problem]:
    def outlasts(other: Capacity) -> bool:
        until = math.inf if rule.every_seconds else rule.after_seconds + rule.length
        return other.after_seconds <= rule.after_seconds and other.after_seconds + other.length >= until

    covered = [offering for offering in offerings if rule.covers(where_of(offering))]
    limited = [offering for offering in covered if offering.market != "reserved"]
    if not limited:
        yield Problem(path, "does not limit a reservation", "Give its `count` under `reservations`.")
    elif all(any(other.covers(where_of(o)) and outlasts(other) for other in earlier) for o in limited):
        message = "never applies, since the first entry that matches wins"
        yield Problem(path, message, "Move it above the wider entries, or leave it out.")


def _unused(path: KeyPath, quota: Quota, offerings: Sequence[Offering]) -> Iterator[Problem]:
    sizes = [size_of(o) for o in offerings if quota.covers(where_of(o)) and o.billed_hourly]
    if any(size.units(quota) for size in sizes):
        return
    if quota.family and (families := [size.quota_group.lower() for size in sizes if size.quota_group]):
        yield _lacks((*path, "family"), "quota family", quota.family, families)
    else:
        remedy = "Leave the entry out. Reservations and Slurm have no quota, and `gpus` counts only GPUs."
        yield Problem(path, "limits none of the cluster's machines", remedy)


def _harmless(path: KeyPath, fault: Fault, offerings: Sequence[Offering]) -> Iterator[Problem]:
    if fault.kind == "interrupt" and not any(
        o.market == "spot" and fault.covers(where_of(o)) for o in offerings
    ):
        message = "interrupts only spot instances, and the cluster has none there"
        yield Problem(path, message, "Add a pool with `market: spot`, or leave the entry out.")
    if fault.kind == "list_error" and (fault.zone or fault.instance_type or fault.market):
        yield Problem(path, "a listing is of a whole region", "Name at most its `cloud` and `region`.")


def _reservations(scenario: Scenario, cluster: Cluster, offerings: Sequence[Offering]) -> Iterator[Problem]:
    named = [id_ for pool in cluster.pools for id_ in pool.reservation_ids]
    used = {offering.place.stock_id for offering in offerings}
    for index, held in enumerate(scenario.reservations):
        if held.id in used:
            continue
        if held.id in named:
            message = f"the pool that names it has no `{held.instance_type}` in `{held.zone}`"
            yield Problem(("reservations", index), message, "Correct its `instance_type` or its `zone`.")
        else:
            yield _lacks(("reservations", index, "id"), "reservation", held.id, named)
