"""From a seed: a cluster file, a spell of shortages and faults, and work that arrives during it."""

import random
from dataclasses import dataclass
from functools import cache
from typing import get_args

from ray_fallback_provider.backends import cloud_named
from ray_fallback_provider.config import labels
from ray_fallback_provider.config.pools import cloud_of
from ray_fallback_provider.simulation.catalog import PRICES
from ray_fallback_provider.simulation.gcs import HAS_TOPOLOGY
from ray_fallback_provider.simulation.scenario import FaultKind, Scenario
from tests.situations.support import cluster, node_type

KINDS = ("aws", "gcp", "mixed", "slurm")
KINDS_BELOW_ZERO = ("azure", "three")  # of negative seeds; `three` is all three clouds
# Codes that say nothing of capacity: one that no table knows, and a permission that is denied.
ODD_CODES = {
    "aws": ("BrandNewError", "UnauthorizedOperation"),
    "gcp": ("BRAND_NEW_ERROR", "PERMISSIONS_ERROR"),
    "azure": ("BrandNewError", "RequestDisallowedByPolicy"),
}

_REGIONS = {
    "aws": ("us-east-1", "us-east-2"),
    "gcp": ("us-west1", "us-west4"),
    "azure": ("westus2", "eastus"),
}
_OWN_KEYS = {"gcp": {"project_id": "storm-project"}, "azure": {"resource_group": "storm"}}
_HEADS = {"aws": "m5.large", "gcp": "n2-standard-2", "azure": "Standard_D2s_v5", "slurm": "slurm-0"}
_TYPES = {
    "aws": ("g5.xlarge", "g5.12xlarge", "p4d.24xlarge"),
    "gcp": ("g2-standard-4", "g2-standard-48", "a2-highgpu-8g"),
    "azure": ("Standard_NC4as_T4_v3", "Standard_NC64as_T4_v3", "Standard_ND96asr_v4"),
    "slurm": ("slurm-1", "slurm-4", "slurm-8"),
}
_MORE_TYPES = {"aws": ("g4dn.xlarge", "g4dn.12xlarge", "g5.48xlarge"), "gcp": ("a2-highgpu-1g",)}
_CLOUD_OF = {name: cloud for table in (_TYPES, _MORE_TYPES) for cloud in table for name in table[cloud]}
_PARTITIONS = ("fast", "slow")


def kind_of(seed):
    kinds = KINDS if seed >= 0 else KINDS_BELOW_ZERO
    return kinds[seed % len(kinds)]


@cache
def gpus_of(instance_type):
    """A Slurm job's instance type is the name of its node type."""
    if instance_type not in PRICES:
        return 0 if instance_type == "head" else int(instance_type.removeprefix("slurm-"))
    node_config = node_type(instance_type)["node_config"]
    return cloud_named(cloud_of(node_config)).machine(node_config).resources.get("GPU", 0)


def price_of(instance_type):
    return PRICES.get(instance_type, 0)


def _node_type(name, **spec):
    if name in PRICES:
        return node_type(name, **spec)
    gres = {"gres": f"gpu:{gpus_of(name)}"} if gpus_of(name) else {}
    return {"node_config": {"sbatch": {"cpus-per-task": 4, "mem": "8G", **gres}}, "resources": {}, **spec}


def _zones_of(pool):
    return pool.get("zones") or [pool["partition"]]


def _site_of(pool):
    return {key: pool[key] for key in ("cloud", "region") if key in pool}


@dataclass(frozen=True)
class Arrival:
    at: float
    kind: str  # tasks, replicas, gang, train or request
    gpus: int  # of each bundle
    count: int
    seconds: float | None
    strategy: str = "PACK"
    same_zone: bool = False
    zone: str | None = None  # a selector

    def submit(self, ray):
        bundle, selector = {"GPU": self.gpus}, {labels.ZONE: self.zone} if self.zone else None
        if self.kind == "request":
            return ray.request_resources([bundle] * self.count)
        if self.kind == "train":
            return ray.train([bundle] * self.count, books_ahead=5, seconds=self.seconds)
        if self.kind == "gang":
            shape = {"same_zone": self.same_zone, "selector": selector, "seconds": self.seconds}
            return ray.gang([bundle] * self.count, self.strategy, **shape)
        migrates = self.kind == "replicas"
        return ray.tasks(bundle, self.count, selector=selector, seconds=self.seconds, migrates=migrates)


class Storm:
    def __init__(self, seed):
        kind = kind_of(seed)
        self.random = rng = random.Random(f"{kind} {seed}")
        several = {"mixed": ["aws", "gcp"], "three": list(_REGIONS)}.get(kind)
        self.clouds = rng.sample(several, len(several)) if several else [kind]
        if kind == "slurm" and rng.random() < 0.6:
            self.clouds.append("aws")
        self.wide = rng.random() < 0.15  # more node types and zones
        self.seconds = 150 if self.wide else rng.choice([150, 400])
        self.round_seconds = rng.choice([5, 10])
        self.besieged = self.wide or rng.random() < 0.4
        self.home = self.clouds[0]
        self.types = [name for cloud in self.clouds for name in rng.sample(_TYPES[cloud], rng.randint(1, 3))]
        self.types += [name for cloud in self.clouds for name in _MORE_TYPES.get(cloud, ()) if self.wide]
        self.flooded = seed % 11 == 8
        self.reservations = []
        self.has_flex_start = seed % 3 == 0
        self.pools = [pool for cloud in self.clouds for pool in self._pools(cloud)]
        self.config = self._config()
        self.boot_seconds = rng.choice([10, 20, 45])
        self.call_seconds = rng.choice([0, 0, 2, 12, 60])  # the longest that a launch or termination takes
        self.crash_chance = rng.choice([0, 0.002, 0.01])  # at each step of each call
        self.loss_chance = rng.choice([0, 0, 0.02])  # in each round, that a machine or a raylet dies
        self.interruption_chance = rng.choice([0, 0.05])  # in each round, that a spot node gets its notice
        self.lags = {name: rng.choice([0, 0, 5]) for name in ("demand_lag", "placing_lag", "train_gap")}
        self.calm = Scenario(reservations=self.reservations)
        self.aftermath = Scenario(reservations=self.reservations, capacity=self._lasting())
        self.scenario = Scenario(
            reservations=self.reservations,
            capacity=[rule for _ in range(rng.randint(0, 5)) for rule in self._shortage()],
            quotas=[self._quota() for _ in range(rng.choice([0, 0, 1, 2]))],
            faults=[self._fault() for _ in range(rng.randint(0, 6))],
        )
        # Work of one kind alone leaves a surplus nowhere to hide.
        kinds = rng.choice(
            [["tasks"], ["gang"], ["gang", "train"], ["tasks", "replicas", "gang", "train", "request"]]
        )
        self.arrivals = sorted((self._arrival(kinds) for _ in range(rng.randint(1, 7))), key=lambda a: a.at)

    @property
    def floor(self):
        """The node type of each of the `min_workers`."""
        specs = self.config["available_node_types"]
        return [name for name in self.types for _ in range(specs[name].get("min_workers", 0))]

    def allows(self, name, count):
        """Whether the limits leave room for so many nodes of this type beside the `min_workers`."""
        nodes, provider = self.floor + [name] * count, self.config["provider"]
        return (
            len(nodes) <= self.config["max_workers"]
            and nodes.count(name) <= self.config["available_node_types"][name].get("max_workers", len(nodes))
            and sum(map(gpus_of, nodes)) <= provider.get("max_gpus", 1e9)
            and sum(map(price_of, [_HEADS[self.home], *nodes])) < provider.get("max_usd_per_hour", 1e9)
        )

    def feasible(self, arrival):
        """Whether the plain on-demand pools or the last queue can surely host it, once the storm is over."""
        return any(
            gpus_of(name) >= arrival.gpus * (arrival.count if arrival.strategy == "STRICT_PACK" else 1)
            and arrival.zone in (None, *self._sure_zones(_CLOUD_OF[name]))
            and self.allows(name, arrival.count if arrival.kind in ("gang", "train") else 1)
            for name in self.types
        )

    def _sure_zones(self, cloud):
        return _PARTITIONS[-1:] if cloud == "slurm" else self._zones(cloud, _REGIONS[cloud][0])

    def _zones(self, cloud, region):
        if cloud == "azure":
            return [f"{region}-{number}" for number in "123"]
        letters = "abcdef" if self.wide and region == "us-east-1" else "abc"
        return [f"{region}{'-' if cloud == 'gcp' else ''}{letter}" for letter in letters]

    def _queues(self):
        types = [name for name in self.types if _CLOUD_OF[name] == "slurm"]
        return [
            *(
                {"name": name, "cloud": "slurm", "partition": name, "node_types": types}
                | {"wait_seconds": self.random.choice([30, 60])}
                for name in _PARTITIONS
            ),
            {"name": "heads", "cloud": "slurm", "partition": "cpu", "node_types": ["head"]},
        ]

    def _worker_pool(self):
        return self.random.choice([pool for pool in self.pools if pool["name"] != "heads"])

    def _maybe(self, chance, **keys):
        return keys if self.random.random() < chance else {}

    def _pools(self, cloud):
        if cloud == "slurm":
            return self._queues()
        rng, (near, far) = self.random, _REGIONS[cloud]

        def pool(name, region=near, **keys):
            return {
                "name": f"{cloud}-{name}",
                "cloud": cloud,
                "region": region,
                "zones": self._zones(cloud, region),
                **_OWN_KEYS.get(cloud, {}),
                **keys,
            }

        pools = []
        if rng.random() < 0.25:
            name = rng.choice([name for name in self.types if _CLOUD_OF[name] == cloud])
            reservation = "cr-0123456789abcdef0" if cloud == "aws" else "paid-for"
            zone = rng.choice(self._zones(cloud, near))
            self.reservations.append(
                {"id": reservation, "zone": zone, "instance_type": name, "count": rng.randint(1, 3)}
            )
            pools.append(pool("reserved", market="reserved", reservation_ids=[reservation]))
        if rng.random() < 0.7:
            limits = self._maybe(0.2, wait_seconds=30) | self._maybe(0.3, max_nodes=rng.randint(1, 4))
            pools.append(pool("spot", market="spot", **limits))
        if cloud == "gcp" and self.has_flex_start:
            # The longest work must fit between a node's boot and its notice.
            pools.append(pool("flex-start", market="flex-start", wait_seconds=60, max_run_seconds=800))
        pools.append(pool("on-demand", market="on-demand"))
        if rng.random() < 0.3:
            image = {"node_config": {"ImageId": "ami-0123456789abcdef0"}} if cloud == "aws" else {}
            pools.insert(rng.randint(0, len(pools)), pool("far", far, **image))
        return pools

    def _config(self):
        rng = self.random
        types = {
            name: _node_type(name, **self._maybe(0.25, max_workers=rng.randint(2, 5))) for name in self.types
        }
        smallest = min(self.types, key=gpus_of)
        types[smallest] |= self._maybe(0.2, min_workers=rng.randint(1, 2))
        types["head"] = _node_type(_HEADS[self.home], resources={"CPU": 0})
        cloud = "aws" if self.home == "slurm" else self.home
        region = _REGIONS[cloud][0]
        return cluster(
            types,
            zones=self._zones(cloud, region),
            cloud=cloud,
            region=region,
            **_OWN_KEYS.get(self.home, {}),
            pools=self.pools,
            prices={name: price_of(name) for name in (_HEADS[self.home], *self.types) if name in PRICES},
            max_workers=rng.choice([4, 6, 12]),
            idle_timeout_minutes=rng.choice([1, 1, 6]),
            join_timeout_seconds=120,
            **({"make_room_after_seconds": 60} if self.flooded else {}),
            cache_stopped_nodes=rng.random() < 0.5,
            **self._maybe(0.3, max_gpus=rng.choice([16, 24, 36])),
            **self._maybe(0.3, max_usd_per_hour=rng.choice([60, 100])),
            **self._maybe(0.2, gang_hold_seconds=60),
            **self._maybe(0.15, gang_scope="zone"),
            **self._maybe(0.35, return_after_minutes=1),
            **self._maybe(0.2, defragment=True, pack=False),
        )

    def _window(self, longest):
        after = self.random.choice([0, self.random.uniform(0, self.seconds * 0.7)])
        return {"after_seconds": after, "until_seconds": after + self.random.uniform(20, longest)}

    def _shortage(self):
        rng = self.random
        pool = self._worker_pool()
        match = {"cloud": pool["cloud"], **self._window(self.seconds * 2)}
        if pool["cloud"] == "slurm":
            return [{**match, "zone": pool["partition"], "count": rng.choice([0, 0, 1, 2])}]
        match |= self._maybe(0.4, market="flex-start" if pool.get("market") == "flex-start" else "spot")
        if rng.random() < 0.25:
            market = match.setdefault("market", "on-demand")
            code = "MaxSpotInstanceCountExceeded" if market == "spot" else "VcpuLimitExceeded"
            return [{**match, "region": pool["region"], "count": rng.randint(0, 4), "error": code}]
        zones = rng.sample(pool["zones"], rng.choice([1, 2, 3, 3]))
        match |= self._maybe(0.2, error=rng.choice(ODD_CODES[pool["cloud"]]))
        return [{**match, "zone": zone, "count": rng.choice([0, 0, 1, 2])} for zone in zones]

    def _quota(self):
        rng = self.random
        limit = rng.choice([{"vcpus": rng.choice([0, 16, 64, 200])}, {"gpus": rng.choice([0, 2, 8, 12])}])
        pool = self._worker_pool()
        spans = self._maybe(0.3, all_regions=True) if pool["cloud"] == "gcp" and "gpus" in limit else {}
        return {"cloud": pool["cloud"], **limit, **spans, **self._window(self.seconds * 2)}

    def _lasting(self):
        """Places that stay broken after the storm. The work can do without them."""
        rules = []
        for pool in self.pools:
            if (
                pool["name"].endswith(("spot", "flex-start", "far", _PARTITIONS[0]))
                and self.random.random() < 0.3
            ):
                code = self.random.choice([None, *ODD_CODES.get(pool["cloud"], ())])
                market = {"market": pool["market"]} if "market" in pool else {}
                rules += [{"zone": zone, "error": code, **market} for zone in _zones_of(pool)]
        return rules

    def _fault(self):
        rng = self.random
        kind, pool = rng.choice(get_args(FaultKind)), self._worker_pool()
        fault = {"kind": kind, **self._maybe(0.6, **_site_of(pool))}
        fault |= self._window(rng.choice([60, self.seconds]))
        if kind == "list_lag" and self.home == "slurm":  # Slurm lists a job from its submission on
            fault |= {"cloud": "aws", "region": None}
        if kind == "zone_outage":
            fault |= {**_site_of(pool), "zone": rng.choice(_zones_of(pool))}
        elif kind not in ("outage", "expired_credentials"):
            fault |= self._maybe(0.7, times=rng.randint(1, 6))
        if kind in ("list_lag", "die_pending", "interrupt"):
            fault["seconds"] = rng.choice([5, 30, 120])
        elif kind in ("hang", "failed_checks"):
            fault["seconds"] = rng.choice([None, 45, 400])
        elif kind == "maintenance":
            fault["seconds"] = rng.choice([120, 600])
        return fault

    def _arrival(self, kinds):
        """Mostly work that can be served."""
        first, second = self._any_arrival(kinds), self._any_arrival(kinds)
        return first if self.feasible(first) else second

    def _any_arrival(self, kinds):
        rng = self.random
        kind = rng.choice(kinds)
        gpus = rng.choice([1, *map(gpus_of, self.types), *map(gpus_of, self.types)])
        zone = rng.choice(_zones_of(self._worker_pool())) if rng.random() < 0.2 else None
        gang = {
            "strategy": rng.choice(["PACK", "PACK", "SPREAD", "STRICT_SPREAD", "STRICT_PACK"]),
            "same_zone": rng.random() < 0.4 and HAS_TOPOLOGY,
        }
        return Arrival(
            at=rng.choice([0, rng.uniform(0, self.seconds * 0.8)]),
            kind=kind,
            gpus=gpus,
            count=rng.randint(1, 4),
            seconds=self.seconds if kind == "replicas" else rng.choice([20, 60, 200]),
            zone=None if kind in ("train", "request") else zone,
            **(gang if kind == "gang" else {}),
        )
