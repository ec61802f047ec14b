"""What stock Ray and this provider do when capacity is short: both in Ray's autoscaler, on a fake EC2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_fallback_provider.config.labels import ZONE
from ray_fallback_provider.config.tags import NODE_TYPE
from ray_fallback_provider.sandbox.scenario import Scenario
from ray_fallback_provider.sandbox.simulation import simulate
from ray_fallback_provider.sandbox.simulation.cluster import RayCluster
from ray_fallback_provider.sandbox.simulation.raylets import Job

ROUNDS = 20
PLOT = Path(__file__).parents[1] / "docs" / "capacity.svg"

_COLOURS = ("#5f6368", "#bdc1c6", "#1a73e8")

ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
SMALL, OTHER, LARGE = "g5.xlarge", "g4dn.xlarge", "p4d.24xlarge"
_OURS = {"type": "external", "module": "ray_fallback_provider.FallbackNodeProvider"}
OURS = "This provider"
# The provider's lines, and `upscaling_speed`. At Ray's default of 1 its ramp alone takes several rounds.
PROVIDERS = {
    "Stock Ray": ({"type": "aws"}, 1.0),
    "Stock Ray, upscaling_speed 100": ({"type": "aws"}, 100.0),
    OURS: (_OURS, 1.0),
}


@dataclass(frozen=True)
class Situation:
    name: str
    node_configs: Sequence[dict[str, Any]]  # of the worker types, the preferred one first
    capacity: Sequence[dict[str, Any]]
    submit: Callable[[RayCluster], Job]
    target: "Outcome"  # the worst that this provider may do


@dataclass(frozen=True)
class Outcome:
    rounds: int | None  # until the last node that the work needs is launched; None: the work never runs
    calls: int
    idle_gpus: int = 0  # held after the last round

    def meets(self, target: "Outcome") -> bool:
        in_time = target.rounds is None or (self.rounds is not None and self.rounds <= target.rounds)
        return in_time and self.calls <= target.calls and self.idle_gpus <= target.idle_gpus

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


def _tasks(count: int, **keys: Any) -> Callable[[RayCluster], Job]:
    return lambda ray: ray.tasks({"GPU": 1}, count, **keys)


def _gang(count: int, **keys: Any) -> Callable[[RayCluster], Job]:
    return lambda ray: ray.gang([{"GPU": 8}] * count, **keys)


SITUATIONS = (
    Situation("First zone empty, 4 nodes wanted", [_SMALL], _stock(SMALL, 0), _tasks(4), Outcome(1, 2)),
    Situation("First zone has 2 of the 5 wanted", [_SMALL], _stock(SMALL, 2), _tasks(5), Outcome(1, 2)),
    Situation(
        "Spot empty, an on-demand type exists",
        [_SPOT, _SMALL],
        [{"market": "spot", "count": 0}],
        _tasks(4),
        Outcome(2, 4),
    ),
    Situation(
        "Preferred type empty, another fits",
        [_SMALL, {"InstanceType": OTHER}],
        _stock(SMALL, 0, 0, 0),
        _tasks(4),
        Outcome(2, 4),
    ),
    Situation(
        "Tasks select the third zone", [_SMALL], [], _tasks(4, selector={ZONE: ZONES[2]}), Outcome(1, 1)
    ),
    Situation(
        "4-node gang in one zone; stock is 3, 2, 4",
        [_LARGE],
        _stock(LARGE, 3, 2, 4),
        _gang(4, same_zone=True),
        Outcome(1, 3),
    ),
    Situation("32-node gang, plenty of stock", [_LARGE], [], _gang(32), Outcome(1, 1)),
    Situation(
        "4-node gang, one node in each zone", [_LARGE], _stock(LARGE, 1, 1, 1), _gang(4), Outcome(None, 12)
    ),
)


def cluster_file(situation: Situation, provider: str) -> dict[str, Any]:
    """The same file for all, but for the lines that name the provider, and the speed."""
    lines, speed = PROVIDERS[provider]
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
        "upscaling_speed": speed,
        "provider": {**lines, "region": "us-east-1", "availability_zone": ",".join(ZONES)},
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
        # By what the cloud holds: a node that Ray is never shown bills all the same.
        types, busy = sim.config["available_node_types"], {node.instance_id for node in job.nodes}
        unused = (machine.tags[NODE_TYPE] for machine in sim.workers() if machine.id not in busy)
        idle = sum(types[name]["resources"].get("GPU", 0) for name in unused)
        return Outcome(rounds, len(sim.launch_calls), int(idle))


def plot(results: dict[str, dict[str, Outcome]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.4), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles = {"rounds": "Rounds to capacity", "calls": "Launch calls", "idle_gpus": "Idle GPUs held"}
    for panel, (field, title) in zip(panels, titles.items(), strict=True):
        for offset, provider, colour in zip((-0.28, 0, 0.28), PROVIDERS, _COLOURS, strict=True):
            values = [getattr(outcomes[provider], field) for outcomes in results.values()]
            rows = [row + offset for row in range(len(values))]
            bars = panel.barh(
                rows, [ROUNDS if v is None else v for v in values], 0.26, color=colour, label=provider
            )
            for bar, value in zip(bars, values, strict=True):
                if value is None:
                    bar.set(facecolor="white", edgecolor=colour, hatch="////", linewidth=0.5)
            panel.bar_label(bars, ["never" if v is None else str(v) for v in values], padding=2, fontsize=8)
        panel.set(title=title, xticks=[], xmargin=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.legend(*panels[1].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    with rc_context({"svg.hashsalt": "capacity"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(picture: Path = PLOT) -> list[str]:
    """The targets that were missed."""
    print(f"| Situation | {' | '.join(PROVIDERS)} |\n|---|{'---|' * len(PROVIDERS)}")
    results, missed = {}, []
    for situation in SITUATIONS:
        outcomes = results[situation.name] = {name: measure(situation, name) for name in PROVIDERS}
        print(f"| {situation.name} | {' | '.join(map(str, outcomes.values()))} |", flush=True)
        if not outcomes[OURS].meets(situation.target):
            missed.append(f"{situation.name}: {outcomes[OURS]}, against {situation.target}")
    plot(results, picture)
    return missed
