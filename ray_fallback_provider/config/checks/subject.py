"""What the checks look at: as much of the file as could be read."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ray_fallback_provider.config import requirements
from ray_fallback_provider.config.clouds import cloud_named
from ray_fallback_provider.config.cluster_file import ClusterFile
from ray_fallback_provider.config.errors import KeyPath
from ray_fallback_provider.config.machines import MachineType
from ray_fallback_provider.config.models import AutoNodeTypes, Cloud, PoolSettings, ProviderConfig
from ray_fallback_provider.config.pools import Pool, cloud_of, own_cloud, pools_of

PROVIDER: KeyPath = ("provider",)
NODE_TYPES: KeyPath = ("available_node_types",)


class Subject:
    """A cluster file under check. `dropped` has the keys that could not be read, and have their defaults."""

    def __init__(self, file: ClusterFile, provider: ProviderConfig, dropped: set[KeyPath]) -> None:
        self.file = file
        self.provider = provider
        self.node_types = file.available_node_types
        self.clouds = {name: cloud_of(spec.node_config) for name, spec in self.node_types.items()}
        self.dropped = dropped
        every = pools_of(provider)
        # Where a pool's cloud could not be read, all that we said of the pool would be a guess.
        self.pools = [pool for pool in every if not self.lost(pool, "cloud")]
        self.has_every_pool = len(self.pools) == len(every) and (*PROVIDER, "pools") not in self.dropped
        self.has_every_node_type = bool(self.clouds) and None not in self.clouds.values()

    def lost(self, pool: Pool, *keys: str) -> bool:
        """Whether one of the pool's `keys` was unreadable, which has been reported."""
        return bool(self.dropped & {pool.path, *((*at, k) for at in (pool.path, PROVIDER) for k in keys)})

    def written(self, pool: Pool) -> PoolSettings:
        pools = self.provider.pools
        return pools[int(pool.path[-1])] if pools and pool.path != PROVIDER else self.provider

    def where(self, pool: Pool, key: str) -> KeyPath:
        """Where the pool's `key` is written: in the pool, or else under `provider`."""
        own = getattr(self.written(pool), key) is not None
        return (*pool.path, key) if own else (*PROVIDER, key)

    def belongs(self, pool: Pool, key: str) -> KeyPath:
        """Where the pool's missing `key` is best written."""
        return (*(PROVIDER if pool.site.cloud == own_cloud(self.provider) else pool.path), key)

    def admitted(self, pool: Pool) -> list[str]:
        return self._admitted[pool.path]

    def takers(self, node_type: str) -> list[Pool]:
        return [pool for pool in self.pools if pool.admits(node_type, self.node_types[node_type].node_config)]

    def node_configs(self, node_type: str) -> list[dict[str, Any]]:
        """The node type's node_config as each of its pools has it."""
        own = self.node_types[node_type].node_config
        return [cloud_named(pool.site.cloud).merged(own, pool.node_config) for pool in self.takers(node_type)]

    def max_workers(self, node_type: str) -> int | None:
        own = self.node_types[node_type].max_workers
        if own is not None:
            return own
        return 0 if node_type == self.file.head_node_type else self.file.max_workers

    def instance_type(self, node_type: str) -> str | None:
        """What prices are keyed by. None where only a template in the cloud says."""
        cloud = self.clouds[node_type]
        return cloud and cloud_named(cloud).instance_type(node_type, self.node_types[node_type].node_config)

    def commands(self, *keys: str) -> Iterator[tuple[KeyPath, str]]:
        """The shell commands under these keys, of the file and of its node types, without their comments."""
        sections = {(): self.file, **{(*NODE_TYPES, name): spec for name, spec in self.node_types.items()}}
        for path, section in sections.items():
            for key in keys:
                lines = getattr(section, key, None)
                for index, line in enumerate(lines if isinstance(lines, list) else ()):
                    yield (*path, key, index), re.sub(r"(^|\s)#.*", "", str(line))

    def auto_clouds(self, entry: AutoNodeTypes) -> list[Cloud]:
        """The clouds in which an entry of `auto_node_types` makes node types."""
        used = dict.fromkeys(pool.site.cloud for pool in self.pools)
        return [
            name for name in used if requirements.applies_to(entry, name) and cloud_named(name).machines()
        ]

    def auto_machines(self, cloud: Cloud) -> list[MachineType]:
        """What `auto_node_types` may make node types of in this cloud. Empty if it makes none there."""
        entries = self.provider.auto_node_types
        applies = (*PROVIDER, "auto_node_types") in self.dropped or any(
            cloud in self.auto_clouds(e) for e in entries
        )
        return list(cloud_named(cloud).machines()) if applies else []

    @cached_property
    def head_architecture(self) -> str:
        head = self.node_types.get(self.file.head_node_type)
        return requirements.head_architecture(head.node_config if head else {})

    @property
    def head_cloud(self) -> Cloud | None:
        return self.clouds.get(self.file.head_node_type)

    @cached_property
    def _admitted(self) -> dict[KeyPath, list[str]]:
        return {
            pool.path: [name for name, spec in self.node_types.items() if pool.admits(name, spec.node_config)]
            for pool in self.pools
        }
