"""What the parts of the launcher share."""

from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.launching.chronicle import Chronicle
from ray_fallback_provider.launching.fleet import Fleet
from ray_fallback_provider.launching.inventory import Inventory
from ray_fallback_provider.launching.jobs import Jobs
from ray_fallback_provider.launching.observation import Observation, RayControl
from ray_fallback_provider.launching.reaper import Reaper
from ray_fallback_provider.launching.runtime import Runtime
from ray_fallback_provider.launching.shortages import Shortages
from ray_fallback_provider.planning.snapshot import Load


class Context:
    def __init__(self, cluster: Cluster, runtime: Runtime, ray: RayControl) -> None:
        self.runtime = runtime
        self.clock = runtime.clock
        self.ray = ray
        self.chronicle = Chronicle(self.clock)
        self.jobs = Jobs(runtime.spawn)
        self.fleet = Fleet(cluster.provider, cluster.name, runtime)
        self.reaper = Reaper(self.fleet, self.jobs, self.chronicle)
        self.shortages = Shortages(self.clock)
        self.seen = Observation()  # in the latest round
        self.loads: dict[str, Load] = {}  # what each instance that has not joined yet was bought for
        self.configure(cluster)

    def configure(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.inventory = Inventory(cluster.provider, cluster.bootstrapped)
        self.fleet.configure(cluster.provider)

    def alive(self, id: str) -> bool:
        """Whether the instance exists and we mean to keep it."""
        instance = self.fleet.get(id)
        return instance is not None and instance.live and id not in self.reaper
