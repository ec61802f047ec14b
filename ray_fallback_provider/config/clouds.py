"""The one way from this layer to what the clouds say of themselves, which stands in `backends`."""

from typing import Any

from ray_fallback_provider.backends import DEFAULT_CLOUD, FOLDERS, cloud_named, clouds, part_of

__all__ = ["CLOUDS", "DEFAULT_CLOUD", "cloud_named", "clouds", "key_models"]

CLOUDS = tuple(FOLDERS)


def key_models(name: str) -> dict[str, Any]:
    """By cloud, its model of that name: `PoolKeys`, `ProviderKeys` or `ScenarioKeys`, if it has one."""
    settings = {cloud: part_of(cloud, "settings") for cloud in CLOUDS}
    return {cloud: getattr(module, name) for cloud, module in settings.items() if hasattr(module, name)}
