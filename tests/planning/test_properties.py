"""What must hold of every plan, on seeded random clusters and demand."""

import os
import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import pytest

from ray_fallback_provider.config.labels import ACCELERATOR, MARKET, NODE_GROUP, REGION, ZONE
from ray_fallback_provider.planning.demand import Gang, Layout, Replacement
from ray_fallback_provider.planning.notation import merged
from ray_fallback_provider.planning.snapshot import Stock
from tests.planning.support import (
    TYPES,
    after,
    bundles,
    check_limits,
    head,
    make_planner,
    node,
    quota,
    request,
    snapshot_of,
    tasks,
)

SEEDS = range(int(os.environ.get("PLANNER_SEEDS", 200)))
SHAPES = [
    *(f"{{GPU: {n}}}" for n in (1, 1, 2, 3, 4, 5, 8, 0.25, 0.6)),
    "{GPU: 1, CPU: 6}",
    "{GPU: 2, memory: 100GiB}",
    "{CPU: 1}",
    "{CPU: 3}",
    "{CPU: 12, memory: 8GiB}",
]
CARDS = {"gpu1": "T4", "gpu2": "A10G", "gpu4": "T4", "gpu8": "A10G"}
SELECTORS = [
    *[()] * 8,
    (f"{ZONE}=b",),
    (f"{MARKET}=!spot",),
    (f"{ZONE}=in(a,c)", ""),
    (f"{NODE_GROUP}=gpu4", f"{NODE_GROUP}=gpu8"),
]


def random_planner(rng):
    names = rng.sample(sorted(TYPES), rng.randint(1, len(TYPES)))
    pools = [
        {"name": "paid", "market": "reserved", "zones": ["b"], "node_types": names[:1]},
        {"name": "spot", "market": "spot", "wait_seconds": rng.choice([0, 0, 100])},
        {"name": "far", "region": "far", "zones": ["x", "y"]},
    ]
    pools = [pool for pool in pools if rng.random() < 0.4]
    pools.insert(min(2, len(pools)), {"name": "plain", "max_nodes": rng.choice([None, None, None, 3])})

    def sometimes(value):
        return value if rng.random() < 0.15 else None

    types = {
        name: {
            "priority": sometimes(1) or 0,
            "max_workers": sometimes(2) or 1000,
            "min_workers": int(rng.random() < 0.05),
            "one_zone": rng.random() < 0.1,
            "labels": {ACCELERATOR: CARDS[name]} if name in CARDS else {},
        }
        for name in names
    }
    return make_planner(
        *names,
        types=types,
        pools=pools,
        max_workers=sometimes(rng.randint(1, 8)) or 1000,
        upscaling_speed=sometimes(1) or 1000,
        max_gpus=sometimes(rng.randint(4, 40)),
        max_usd_per_hour=sometimes(rng.randint(5, 60)),
        gang_scope=sometimes("zone") or "region",
    )


def random_demand(rng):
    def terms(count):
        texts = [f"{rng.randint(1, 4)}x{rng.choice(SHAPES)}" for _ in range(count)]
        return merged(term for text in texts for term in bundles(text, *rng.choice(SELECTORS)))

    demand = []
    for index in range(rng.randint(0, 3)):
        strategy = rng.choice(["PACK", "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        layout = Layout(terms(rng.choice([1, 1, 2, 3])), strategy, rng.choice([None, None, ZONE]))
        demand.append(Gang(key=f"gang{index}", layouts=(layout,), waited=rng.choice([0, 500])))
    for index, shape in enumerate(rng.sample(SHAPES, rng.randint(0, 3))):
        demand.append(tasks(f"{rng.randint(1, 9)}x{shape}", *rng.choice(SELECTORS), key=f"tasks{index}"))
    if rng.random() < 0.15:
        demand.append(request(f"{rng.randint(1, 5)}x{rng.choice(SHAPES)}"))
    if rng.random() < 0.1:
        demand.append(Replacement(key="replacement", bundle=bundles(rng.choice(SHAPES))[0][0]))
    return demand


@cache
def case(seed):
    rng = random.Random(seed)
    planner = random_planner(rng)
    nodes = [head(CPU=rng.choice([0, 4]), top_price=0.1)]
    for index in range(rng.choice([0, 0, 1, 3, 6])):
        o = rng.choice(planner.cluster.offerings)
        used = {name: rng.randint(0, int(o.resources.get(name, 0))) for name in rng.sample(["CPU", "GPU"], 1)}
        leaving = rng.random() < 0.1
        nodes.append(node(planner, o.node_type, f"old{index}", o.zone, o.pool.name, used, leaving=leaving))
    scarce = rng.choice([0, 0, 0.3, 0.9])
    stock = {
        o.key: Stock(rng.choice([0, 0, 1, 3]), "stockout", "NoCapacity")
        for o in planner.cluster.offerings
        if rng.random() < scarce
    }
    demand = random_demand(rng)
    if rng.random() < 0.2:
        stock |= {key: each for key, each in quota(planner, rng.randint(0, 200)).items() if "/gpu" in key}
    nodes = [replace(each, idle=not each.is_head and each.free == each.total) for each in nodes]
    snapshot = snapshot_of(*demand, nodes=nodes, stock=stock)
    return planner, snapshot, planner.plan_snapshot(snapshot)


def matches(bundle, labels):
    return not bundle.selectors or any(all(r.met_by(labels) for r in each) for each in bundle.selectors)


def holds(free, load):
    """By brute force, card by card."""
    needed = Counter()
    for bundle in load:
        needed.update(dict(bundle.resources))
    if any(amount > free.get(name, 0) + 1e-6 for name, amount in needed.items()):
        return False

    def on_cards(cards, shares):
        return not shares or any(
            on_cards(sorted([*cards[:i], card - shares[0], *cards[i + 1 :]]), shares[1:])
            for i, card in enumerate(cards)
            if card > shares[0] - 1e-6 and card not in cards[:i]
        )

    whole = round(sum(bundle.gpus for bundle in load if bundle.gpus >= 1))
    shares = sorted((bundle.gpus for bundle in load if 0 < bundle.gpus < 1), reverse=True)
    return on_cards([1.0] * (int(free.get("GPU", 0)) - whole), shares)


def place(rest, nodes, loads, plan, snapshot):
    """Tries every way to put what the launches do not hold on the nodes that the plan names."""
    if not rest:
        return all(keeps_its_layout(gang, nodes, loads) for gang in snapshot.gangs)
    key, bundle, first = rest[0]
    for index in range(first, len(nodes)):
        node = nodes[index]
        load = [*(other for _, other in loads[node.id]), bundle]
        if node.id in plan.hosts.get(key, ()) and matches(bundle, node.labels) and holds(node.free, load):
            loads[node.id].append((key, bundle))
            later = [(k, b, index if (k, b) == (key, bundle) else 0) for k, b, _ in rest[1:]]
            if place(later, nodes, loads, plan, snapshot):
                return True
            loads[node.id].pop()
    return False


def keeps_its_layout(gang, nodes, loads):
    (layout,) = gang.layouts
    used = [node for node in nodes for key, _ in loads[node.id] if key == gang.key]
    distinct = len({node.id for node in used})
    return (
        (layout.strategy != "STRICT_SPREAD" or distinct == len(used))
        and (layout.strategy != "STRICT_PACK" or distinct <= 1)
        and (layout.topology is None or len({node.labels[layout.topology] for node in used}) <= 1)
    )


def check_hosting(planner, snapshot, plan):
    waiting = {each.demand: each.count for each in plan.waiting}
    wanted = Counter({(t.key, t.bundle): t.count - waiting.get(t.key, 0) for t in snapshot.tasks})
    for gang in snapshot.gangs:
        if gang.key not in waiting:
            wanted.update({(gang.key, bundle): count for bundle, count in gang.layouts[0].bundles})
    pending = {demand.key for demand in (*snapshot.tasks, *snapshot.gangs)}
    nodes = [node for node in after(snapshot, plan).nodes if not node.leaving]
    loads = defaultdict(list)
    for each in nodes:
        assert each.load or each in snapshot.nodes
        loads[each.id] = [(key, bundle) for key, bundle, n in each.load if key in pending for _ in range(n)]
        assert holds(each.total, [bundle for _, bundle in loads[each.id]])
        assert all(matches(bundle, each.labels) for _, bundle, _ in each.load)
        wanted.subtract(loads[each.id])
    assert min(wanted.values(), default=0) >= 0
    rest = sorted(((key, bundle, 0) for key, bundle in wanted.elements()), key=lambda each: -each[1].gpus)
    assert place(rest, nodes, loads, plan, snapshot)


def check_stable(planner, snapshot, plan):
    again = planner.plan_snapshot(after(snapshot, plan))
    assert not again.launches
    assert {w.demand for w in again.waiting} <= {w.demand for w in plan.waiting}


def check_stable_without_hints(planner, snapshot, plan):
    """A replacement is known only by its hint, and where work waits the room may be split anew."""
    if not plan.waiting:
        assert not planner.plan_snapshot(
            replace(after(snapshot, plan, hints=False), replacements=())
        ).launches


def check_order(planner, snapshot, plan):
    def turned(gang):
        return replace(gang, layouts=tuple(replace(x, bundles=x.bundles[::-1]) for x in gang.layouts))

    other = planner.plan_snapshot(
        replace(
            snapshot,
            gangs=tuple(map(turned, snapshot.gangs)),
            tasks=snapshot.tasks[::-1],
            nodes=snapshot.nodes[::-1],
        )
    )
    assert other == plan


def check_gangs(planner, snapshot, plan):
    cause = {each.demand: each.cause for each in plan.waiting}
    for gang in snapshot.gangs:
        own = [launch for launch in plan.launches if gang.key in launch.gangs]
        assert (gang.key in plan.hosts) == (cause.get(gang.key, "wait_seconds") == "wait_seconds")
        assert not (own and gang.key in cause)
        if not any(bundle.selectors for bundle, _ in gang.layouts[0].bundles):
            assert (
                len(
                    {
                        launch.offering.labels[REGION]
                        for launch in own
                        if launch.whole and len(launch.gangs) == 1
                    }
                )
                <= 1
            )


def check_cards(planner, snapshot, plan):
    cards = defaultdict(set)
    for launch in plan.launches:
        for key, bundle, _ in (share for load in launch.loads for share in load):
            if key in launch.gangs and bundle.gpus:
                cards[key, bundle].add(launch.offering.card)
    assert all(len(each) == 1 for each in cards.values())


def check_waits_are_true(planner, snapshot, plan):
    """Nothing waits for capacity or a limit in a cluster where nothing is short and nothing is capped."""
    for waiting in plan.waiting:
        assert waiting.cause not in ("shortage", "wait_seconds") or snapshot.stock
        assert set(waiting.offerings) <= set(snapshot.stock)
        assert waiting.cause not in ("max_gpus", "max_usd_per_hour") or getattr(
            planner.cluster.provider, waiting.cause
        )
        loose = next((t for t in snapshot.tasks if t.key == waiting.demand), None)
        if loose and waiting.infeasible:
            anything = [(o.labels, o.resources) for o in planner.cluster.offerings]
            anything += [(each.labels, each.total) for each in snapshot.nodes]
            assert not any(matches(loose.bundle, at) and holds(has, [loose.bundle]) for at, has in anything)


CHECKS = [
    check_hosting,
    check_limits,
    check_stable,
    check_stable_without_hints,
    check_order,
    check_gangs,
    check_cards,
    check_waits_are_true,
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
@pytest.mark.slow
def test_every_plan(check):
    failed = []
    for seed in SEEDS:
        try:
            check(*case(seed))
        except AssertionError:
            failed.append(seed)
    # Without hints, about one mix in 200 has a tight packing that is not found again. None of the first does.
    assert len(failed) <= (len(SEEDS[200:]) // 100 if check is check_stable_without_hints else 0), failed


@pytest.mark.slow
def test_the_cases_cover_what_matters():
    plans = [case(seed)[2] for seed in SEEDS]
    assert sum(bool(plan.launches) and not plan.waiting for plan in plans) > len(plans) / 6
    assert sum(any(len(launch.demand) > 1 for launch in plan.launches) for plan in plans) > len(plans) / 6
    seen = {waiting.cause for plan in plans for waiting in plan.waiting}
    assert seen >= {"shortage", "max_workers", "max_gpus", "max_usd_per_hour", "selector", "too_large"}
