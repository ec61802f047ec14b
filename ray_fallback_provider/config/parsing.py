"""Turns the `provider` section into its model, or into every problem that it has."""

from collections.abc import Mapping
from typing import Any

from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.validation import validate

BOOTSTRAP_KEY = "_bootstrap"
_NOT_THE_USERS = (BOOTSTRAP_KEY, "_config_cache_path", "_has_tpus")  # ours, `ray up`'s and stock GCP's


def as_written(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _NOT_THE_USERS}


def parse_provider(section: Mapping[str, Any]) -> ProviderConfig:
    """Raises ConfigError. Takes the section before or after bootstrapping."""
    return validate(ProviderConfig, as_written(section), ("provider",))
