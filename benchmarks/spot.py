"""Three replicas through days of spot availability: their cost, and the time with all of them up.

A set of traces is a folder with one JSON file for each zone, named ZONE_anything.json, in which `data` has
the instances to be had at each tick and `metadata.gap_seconds` is the tick.
With no folder, seeded sets are used.
"""

import itertools
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

DAY, REPLICAS, MACHINE, BOOT_SECONDS = 86_400, 3, "p3.2xlarge", 120
SPOT_USD, ON_DEMAND_USD = 1, 3
RETURNS = "return_after_minutes: 5"
POLICIES: dict[str, dict[str, Any]] = {
    "default": {},
    RETURNS: {"return_after_minutes": 5},
    "and one spare": {"return_after_minutes": 5, "spares": "1x{GPU: 1}"},
}
MOST_CPU_SECONDS = 5  # for the average day with returns
# Zones, and the median minutes for which one is up and down. Both have a long tail, as in real traces.
SEEDED = {"steady": (3, 75, 35), "flaky": (3, 25, 40), "wide": (9, 50, 45)}


class Traces(NamedTuple):
    tick: int
    zones: dict[str, list[bool]]


class Day(NamedTuple):
    cost: float  # as a share of on-demand
    up: float  # the share of time with every replica up, once started
    cpu_seconds: float  # of the whole command that rehearses it


def read(folder: Path) -> Traces:
    """A zone with too few instances for the replicas and a spare counts as empty."""
    files = {file.name.split("_")[0]: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    enough = min(REPLICAS + 1, max(max(file["data"]) for file in files.values()))
    tick = next(iter(files.values()))["metadata"]["gap_seconds"]
    return Traces(tick, {zone: [count >= enough for count in file["data"]] for zone, file in files.items()})


def seeded(name: str, days: int = 11, tick: int = 300) -> Traces:
    """Zones of one region tend to run out together, so each also follows its region half of the time."""
    rng, (count, up, down), ticks = random.Random(name), SEEDED[name], days * DAY // tick

    def spells(up: float, down: float) -> list[bool]:
        states: list[bool] = []
        for state in itertools.cycle((True, False)):
            minutes = rng.lognormvariate(math.log(up if state else down), 1.5 if state else 1.1)
            states += [state] * max(2, round(minutes * 60 / tick))
            if len(states) >= ticks:
                break
        return states[:ticks]

    zones = {}
    for region in ("us-east-1", "us-east-2", "us-west-2")[: count // 3]:
        shared = spells(up, down)
        for letter in "abc":
            follows, own = spells(240, 370), spells(up, down)
            zones[region + letter] = [s if f else o for f, s, o in zip(follows, shared, own, strict=True)]
    return Traces(tick, zones)


def day(traces: Traces, start: int, keys: dict[str, Any]) -> Day:
    out = []
    for zone, states in traces.zones.items():
        at = 0
        for up, run in itertools.groupby(states[start : start + DAY // traces.tick]):
            began, at = at, at + traces.tick * len(list(run))
            out += [] if up else [{"zone": zone, "after_seconds": began, "until_seconds": at}]
    regions = {r: list(zones) for r, zones in itertools.groupby(sorted(traces.zones), lambda zone: zone[:-1])}
    spot = {"market": "spot", "prices": {MACHINE: SPOT_USD}}
    pools = [{"name": region, "region": region, "zones": zones, **spot} for region, zones in regions.items()]
    cluster = {
        "cluster_name": "spot",
        "max_workers": 12,
        "idle_timeout_minutes": 1,
        "head_node_type": "head",
        "provider": {
            "type": "external",
            "module": "ray_fallback_provider.FallbackNodeProvider",
            "region": pools[0]["region"],
            "zones": pools[0]["zones"],
            "prices": {MACHINE: ON_DEMAND_USD, "m5.large": 0.0001},
            "cache_stopped_nodes": False,
            "pools": [*pools, {"name": "on-demand", "market": "on-demand"}],
            **keys,
        },
        "available_node_types": {
            name: {"node_config": {"InstanceType": machine}, "resources": {}}
            for name, machine in (("head", "m5.large"), ("gpu", MACHINE))
        },
        **{key: [] for key in ("setup_commands", "head_setup_commands", "worker_setup_commands")},
    }
    scenario = {
        "capacity": [{**span, "market": "spot", "count": 0} for span in out],
        "faults": [{**span, "kind": "interrupt", "seconds": 0} for span in out],
        "boot_seconds": BOOT_SECONDS,
        "call_seconds": 0,
        "workload": [{"name": "serve", "replicas": f"{REPLICAS}x{{GPU: 1}}", "run_seconds": DAY}],
    }
    result, cpu_seconds = _rehearse(cluster, scenario)
    (work,) = result["work"]
    down = work["seconds_waiting"] - (work["seconds_to_capacity"] or 0)
    return Day(result["usd"] / (REPLICAS * ON_DEMAND_USD * 24), 1 - down / DAY, cpu_seconds)


def _rehearse(cluster: dict[str, Any], scenario: dict[str, Any]) -> tuple[dict[str, Any], float]:
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "cluster.yaml"), Path(folder, "day.yaml")
        for file, data in zip(files, (cluster, scenario), strict=True):
            file.write_text(json.dumps(data))
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        said = subprocess.check_output(
            [sys.executable, "-m", "ray_fallback_provider", "rehearse", *files, "--json"]
        )
    return json.loads(said), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def run(folder: Path | None = None, days: int = 10) -> list[str]:
    """Prints a table. `folder` holds a folder for each set of traces. Returns the targets missed."""
    folders = sorted(path for path in folder.iterdir() if path.is_dir()) if folder else []
    sets = {path.name: read(path) for path in folders} or {name: seeded(name) for name in SEEDED}
    print(f"| {days} days of each set | {' | '.join(sets)} |")
    missed = []
    for policy, keys in POLICIES.items():
        cells, times = [], []
        for name, traces in sets.items():
            last = min(map(len, traces.zones.values())) - DAY // traces.tick
            played = [day(traces, last * (2 * n + 1) // (2 * days), keys) for n in range(days)]
            cost, up, cpu_seconds = map(mean, zip(*played, strict=True))
            cells.append(f"{cost:.0%}, {up:.2%}")
            times.append(f"{cpu_seconds:.1f} s, {max(each.cpu_seconds for each in played):.1f} s")
            slow = policy == RETURNS and cpu_seconds >= MOST_CPU_SECONDS
            missed += [f"a day of {name} with returns rehearses in under {MOST_CPU_SECONDS} s"] * slow
            missed += [f"{policy} costs less than on-demand on {name}"] * (cost >= 1)
        print(f"| {policy} | {' | '.join(cells)} |", flush=True)
        print(f"| its CPU time a day: mean, most | {' | '.join(times)} |", flush=True)
    return missed
