"""What stock Ray and this provider do when capacity is short: both in Ray's autoscaler, on a fake EC2."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_fallback_provider.config.labels import ZONE
from ray_fallback_provider.sandbox.scenario import Scenario
from ray_fallback_provider.sandbox.simulation import simulate
from ray_fallback_provider.sandbox.simulation.cluster import RayCluster
from ray_fallback_provider.sandbox.simulation.raylets import Job

ROUNDS = 20
PLOT = Path(__file__).parents[1] / "docs" / "capacity.svg"

ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
SMALL, OTHER, LARGE = "g5.xlarge", "g4dn.xlarge", "p4d.24xlarge"
PROVIDERS = {
    "Stock Ray": {"type": "aws"},
    "This provider": {"type": "external", "module": "ray_fallback_provider.FallbackNodeProvider"},
}


@dataclass(frozen=True)
class Situation:
    name: str
    node_configs: Sequence[dict[str, Any]]  # of the worker types, the preferred one first
    capacity: Sequence[dict[str, Any]]
    submit: Callable[[RayCluster], Job]


@dataclass(frozen=True)
class Outcome:
    rounds: int | None  # until the last node that the work needs is launched; None: the work never runs
    calls: int
    idle_gpus: int

    def __str__(self) -> str:
        rounds = "never" if self.rounds is None else _counted(self.rounds, "round")
        idle = f", holds {self.idle_gpus} idle GPUs" if self.idle_gpus else ""
        return f"{rounds}, {_counted(self.calls, 'call')}{idle}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _stock(instance_type: str, *counts: int) -> list[dict[str, Any]]:
    return [
        {"instance_type": instance_type, "zone": z, "count": n} for z, n in zip(ZONES, counts, strict=False)
    ]


_SMALL, _LARGE = {"InstanceType": SMALL}, {"InstanceType": LARGE}
_SPOT = {**_SMALL, "InstanceMarketOptions": {"MarketType": "spot"}}

SITUATIONS = (
    Situation(
        "First zone empty, 4 nodes wanted", [_SMALL], _stock(SMALL, 0), lambda r: r.tasks({"GPU": 1}, 4)
    ),
    Situation("First zone has 2 of 5", [_SMALL], _stock(SMALL, 2), lambda r: r.tasks({"GPU": 1}, 5)),
    Situation(
        "Spot empty, an on-demand type exists",
        [_SPOT, _SMALL],
        [{"market": "spot", "count": 0}],
        lambda r: r.tasks({"GPU": 1}, 4),
    ),
    Situation(
        "Preferred type empty, another fits",
        [_SMALL, {"InstanceType": OTHER}],
        _stock(SMALL, 0, 0, 0),
        lambda r: r.tasks({"GPU": 1}, 4),
    ),
    Situation(
        "Tasks select the third zone",
        [_SMALL],
        [],
        lambda r: r.tasks({"GPU": 1}, 4, selector={ZONE: ZONES[2]}),
    ),
    Situation(
        "4-node gang in one zone; stock is 3, 2, 4",
        [_LARGE],
        _stock(LARGE, 3, 2, 4),
        lambda r: r.gang([{"GPU": 8}] * 4, same_zone=True),
    ),
    Situation("32-node gang, plenty of stock", [_LARGE], [], lambda r: r.gang([{"GPU": 8}] * 32)),
    Situation(
        "4-node gang, one node in each zone",
        [_LARGE],
        _stock(LARGE, 1, 1, 1),
        lambda r: r.gang([{"GPU": 8}] * 4),
    ),
)


def cluster_file(situation: Situation, provider: str) -> dict[str, Any]:
    """The same file for both, but for the lines that name the provider."""
    image = {"ImageId": "ami-0123456789abcdef0"}
    workers = {
        f"worker-{rank}": {
            "node_config": {**node_config, **image},
            "resources": {},
            "max_workers": 64,
            "priority": len(situation.node_configs) - rank,
        }
        for rank, node_config in enumerate(situation.node_configs)
    }
    head = {"node_config": {"InstanceType": "m5.large", **image}, "resources": {"CPU": 0}}
    return {
        "cluster_name": "capacity",
        "max_workers": 64,
        "upscaling_speed": 1.0,
        "provider": {**PROVIDERS[provider], "region": "us-east-1", "availability_zone": ",".join(ZONES)},
        "auth": {"ssh_user": "ubuntu"},
        "head_node_type": "head",
        "available_node_types": {"head": head, **workers},
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
    }


def measure(situation: Situation, provider: str) -> Outcome:
    scenario = Scenario.model_validate({"capacity": situation.capacity})
    with simulate(cluster_file(situation, provider), scenario, boot_seconds=0) as sim:
        job = situation.submit(sim.ray)
        launched_in: dict[str, int] = {}
        for number in range(1, ROUNDS + 1):
            sim.round()
            for machine in sim.workers():
                launched_in.setdefault(machine.id, number)
        rounds = max(launched_in[node.instance_id] for node in job.nodes) if job.running else None
        idle = sum(node.total.get("GPU", 0) for node in sim.ray.nodes if not node.pieces)
        return Outcome(rounds, len(sim.launch_calls), int(idle))


def plot(results: dict[str, dict[str, Outcome]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles = {"rounds": "Rounds to capacity", "calls": "Launch calls", "idle_gpus": "Idle GPUs held"}
    for panel, (field, title) in zip(panels, titles.items(), strict=True):
        for offset, provider, colour in zip((-0.2, 0.2), PROVIDERS, ("#9aa0a6", "#1a73e8"), strict=True):
            values = [getattr(outcomes[provider], field) for outcomes in results.values()]
            rows = [row + offset for row in range(len(values))]
            bars = panel.barh(
                rows, [ROUNDS if v is None else v for v in values], 0.38, color=colour, label=provider
            )
            for bar, value in zip(bars, values, strict=True):
                bar.set_alpha(0.3 if value is None else 1)
            panel.bar_label(bars, ["never" if v is None else str(v) for v in values], padding=2, fontsize=8)
        panel.set(title=title, xticks=[], xmargin=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "capacity"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=PLOT, help="where to draw the results")
    options = parser.parse_args(arguments)
    print(f"| Situation | {' | '.join(PROVIDERS)} |\n|---|---|---|")
    results = {}
    for situation in SITUATIONS:
        outcomes = results[situation.name] = {name: measure(situation, name) for name in PROVIDERS}
        print(f"| {situation.name} | {' | '.join(map(str, outcomes.values()))} |", flush=True)
    plot(results, options.plot)


if __name__ == "__main__":
    import sys

    main(sys.argv[1:])
