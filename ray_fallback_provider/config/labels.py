"""The labels of a node. One function serves offerings and nodes, so that they cannot disagree."""

from collections.abc import Mapping

from ray_fallback_provider.config.pools import Site

ZONE = "ray.io/availability-zone"
REGION = "ray.io/availability-region"
MARKET = "ray.io/market-type"
ACCELERATOR = "ray.io/accelerator-type"
NODE_GROUP = "ray.io/node-group"
POOL = "ray-fallback/pool"
CLOUD = "ray-fallback/cloud"
PARTITION = "ray-fallback/partition"

ACCELERATOR_RESOURCE = "accelerator_type:"


def accelerator_of(resources: Mapping[str, float]) -> str | None:
    names = (name for name, amount in resources.items() if amount and name.startswith(ACCELERATOR_RESOURCE))
    return next((name.removeprefix(ACCELERATOR_RESOURCE) for name in names), None)


def node_labels(
    *,
    site: Site,
    zone: str,
    market: str,
    pool: str,
    node_type: str,
    resources: Mapping[str, float],
    static: Mapping[str, str],
) -> dict[str, str]:
    """Where the node is overrides what its node type's `static` labels say. A partition is Slurm's zone."""
    described = {NODE_GROUP: node_type, ACCELERATOR: accelerator_of(resources)}
    place = {ZONE: zone, REGION: site.region, MARKET: market, POOL: pool, CLOUD: site.cloud}
    if site.cloud == "slurm":
        place[PARTITION] = zone
    return {key: value for key, value in {**described, **static, **place}.items() if value is not None}
