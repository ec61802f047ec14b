"""A bootstrapped cluster config, in the form that the planner and the controller read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray_fallback_provider.config.bootstrapped import Bootstrapped
from ray_fallback_provider.config.errors import ConfigError
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.offerings import Offering, make_offerings
from ray_fallback_provider.config.parsing import BOOTSTRAP_KEY, RAY_UP_KEY, parse_provider
from ray_fallback_provider.config.pools import Pool, pools_of


@dataclass(frozen=True)
class NodeType:
    """One entry of `available_node_types`, with its defaults and the catalog's resources filled in."""

    name: str
    resources: Mapping[str, float]
    min_workers: int
    max_workers: int


@dataclass(frozen=True)
class SharedLimit:
    """The `max_workers` of an entry of `auto_node_types`, which counts the nodes of all its types."""

    key: str  # where the file states it
    most: int
    node_types: frozenset[str]


@dataclass(frozen=True)
class Cluster:
    """A bootstrapped cluster config: its pools, node types, offerings and limits."""

    name: str
    provider: ProviderConfig
    bootstrapped: Bootstrapped
    pools: tuple[Pool, ...]
    node_types: Mapping[str, NodeType]  # by name, sorted: Ray does not keep the file's order
    offerings: tuple[Offering, ...]  # for workers
    head_node_type: str
    max_workers: int
    upscaling_speed: float
    ray_up_id: str = ""  # changes with every `ray up`

    @cached_property
    def shared_limits(self) -> tuple[SharedLimit, ...]:
        facts = self.bootstrapped.node_types
        return tuple(
            SharedLimit(
                f"auto_node_types[{index}].max_workers",
                entry.max_workers,
                frozenset(name for name in facts if facts[name].auto_entry == index),
            )
            for index, entry in enumerate(self.provider.auto_node_types)
            if entry.max_workers is not None
        )

    @cached_property
    def cards(self) -> set[tuple[str | None, str | None]]:
        """Each model of accelerator that is on offer, with its memory in GB; None for what is not known."""
        return {offering.card for offering in self.offerings}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Cluster":
        if not isinstance(config, Mapping):
            raise TypeError(f"The config must be a loaded cluster file, not a {type(config).__name__}.")
        if BOOTSTRAP_KEY not in config["provider"]:
            raise ConfigError.at(
                ("provider",),
                "this config has not been bootstrapped",
                "Pass it through FallbackNodeProvider.bootstrap_config first, as `ray up` does.",
            )
        provider = parse_provider(config["provider"])
        bootstrapped = Bootstrapped.model_validate(config["provider"][BOOTSTRAP_KEY])
        head, max_workers = config["head_node_type"], config["max_workers"]
        return cls(
            name=config["cluster_name"],
            provider=provider,
            bootstrapped=bootstrapped,
            pools=pools_of(provider),
            node_types={
                name: NodeType(
                    name,
                    spec.get("resources", {}),
                    spec.get("min_workers", 0),
                    spec.get("max_workers", 0 if name == head else max_workers),
                )
                for name, spec in sorted(config["available_node_types"].items())
            },
            offerings=make_offerings(provider, bootstrapped, bootstrapped.workers),
            head_node_type=head,
            max_workers=max_workers,
            upscaling_speed=config.get("upscaling_speed", 1.0),
            ray_up_id=config["provider"].get(RAY_UP_KEY, ""),
        )
