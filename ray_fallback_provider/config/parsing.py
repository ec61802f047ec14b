"""Turns the `provider` section into its model, or into every problem that it has."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from ray_fallback_provider.config.errors import ConfigError, Problem
from ray_fallback_provider.config.models import ProviderConfig

BOOTSTRAP_KEY = "_bootstrap"
_NOT_THE_USERS = (BOOTSTRAP_KEY, "_config_cache_path")


def parse_provider(section: Mapping[str, Any]) -> ProviderConfig:
    """Raises ConfigError. Takes the section before or after bootstrapping."""
    try:
        return ProviderConfig.model_validate({k: v for k, v in section.items() if k not in _NOT_THE_USERS})
    except ValidationError as error:
        raise ConfigError(
            Problem(("provider", *e["loc"]), e["msg"], "See docs/config.md.") for e in error.errors()
        ) from None
