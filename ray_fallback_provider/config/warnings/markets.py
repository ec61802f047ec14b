"""Pools that move a node type out of the market that it was written for, or into one that lacks it."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ray_fallback_provider.config import labels
from ray_fallback_provider.config.checks.subject import NODE_TYPES, Subject
from ray_fallback_provider.config.clouds import cloud_named
from ray_fallback_provider.config.errors import MALFORMED, Problem
from ray_fallback_provider.config.pools import Pool
from ray_fallback_provider.config.spelling import listed, shown
from ray_fallback_provider.config.values import Market


def warnings(subject: Subject) -> Iterator[Problem]:
    stated: dict[str, Market | None] = {}
    reservations: dict[str, set[str]] = {}
    for name, spec in subject.node_types.items():
        if (cloud := subject.clouds[name]) and subject.max_workers(name) != 0:
            with suppress(*MALFORMED):
                reservations[name] = set(cloud_named(cloud).stated_reservations(spec.node_config))
                stated[name] = cloud_named(cloud).stated_market(spec.node_config)
    some_ask_for_spot = "spot" in stated.values()
    for name, own in stated.items():
        yield from _not_sold(subject, name, own)
        for pool in _pools(subject, name):
            if pool.market is None or (
                reservations[name] and reservations[name] <= set(pool.reservation_ids)
            ):
                break  # it gets what it asks for first, and later pools are its fallback
            if own and (pool.market != own or reservations[name]):
                yield _overridden(subject, pool, name, own, reservations[name])
            elif (
                not own and pool.market == "spot" and _meant_on_demand(subject, pool, name, some_ask_for_spot)
            ):
                yield Problem(
                    subject.where(pool, "market"),
                    f"moves {shown(name)} to spot, though the file seems to keep it on-demand",
                    "List the node types that may be interrupted in this pool's `node_types`.",
                )


def _not_sold(subject: Subject, name: str, own: Market | None) -> Iterator[Problem]:
    for pool in _pools(subject, name):
        market, machine = pool.market or own or "on-demand", subject.instance_type(name) or ""
        sold = cloud_named(pool.site.cloud).markets(machine)
        if market not in sold and labels.MARKET not in subject.node_types[name].labels:
            message = f"the pool {shown(pool.name)} cannot launch it: `{machine}` is not sold `{market}`"
            yield Problem((*NODE_TYPES, name), message, f"Keep it to pools of these markets: {listed(sold)}.")


def _pools(subject: Subject, name: str) -> list[Pool]:
    """A node type's labels keep it out of the pools that they contradict."""
    static = subject.node_types[name].labels
    return [
        pool
        for pool in subject.takers(name)
        if static.get(labels.POOL, pool.name) == pool.name
        if pool.market is None or static.get(labels.MARKET, pool.market) == pool.market
    ]


def _meant_on_demand(subject: Subject, pool: Pool, name: str, others_ask_for_spot: bool) -> bool:
    """On-demand is a cloud's default, so a file says it only by contrast, or in a name."""
    spec = subject.node_types[name]
    if pool.node_types is not None or labels.MARKET in spec.labels:
        return False
    words = " ".join((name, *spec.resources, *spec.labels.values()))
    return others_ask_for_spot or re.search(r"on[-_.]?demand", words, re.IGNORECASE) is not None


def _overridden(subject: Subject, pool: Pool, name: str, own: Market, reservations: set[str]) -> Problem:
    path, runs = subject.where(pool, "market"), f"the pool {shown(pool.name)} runs it as `{pool.market}`"
    if own != "reserved":
        remedy = "Leave it out of this pool's `node_types`, or remove the market from its `node_config`."
        return Problem(path, f"{shown(name)} asks for `{own}`, but {runs}", remedy)
    first = f"`market: reserved` and `reservation_ids: [{listed(sorted(reservations))}]`"
    remedy = f"Put a pool before it with {first if reservations else 'no `market`'}."
    return Problem(path, f"{shown(name)} names a reservation, but {runs} and leaves that unused", remedy)
