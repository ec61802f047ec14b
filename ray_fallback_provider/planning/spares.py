"""The room that `provider.spares` keeps free, as demand."""

from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.planning.demand import DemandId, DemandKind, Tasks
from ray_fallback_provider.planning.notation import parse_bundles, show_bundle


def spares_of(cluster: Cluster) -> list[Tasks]:
    bundles = parse_bundles(cluster.provider.spares) if cluster.provider.spares else ()
    return [Tasks(key=DemandId.of(DemandKind.SPARE, show_bundle(b)), bundle=b, count=n) for b, n in bundles]
