"""A node provider for Ray's V2 autoscaler that falls back across zones, markets, regions and clouds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_fallback_provider.planning.planner import Planner
    from ray_fallback_provider.provider import FallbackNodeProvider

__all__ = ["FallbackNodeProvider", "Planner"]

# Loaded on first use, so that `ray-fallback --help` does not wait for Ray.
_MODULES = {"FallbackNodeProvider": "provider", "Planner": "planning.planner"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
