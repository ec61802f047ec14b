"""One folder for each cloud. Its `settings` holds its keys of users' files, and its `cloud` describes it.

Neither imports the cloud's SDK, which is loaded once a pool is used. This module imports nothing else of the
package when it loads, because the models of a cluster file are made from it.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_fallback_provider.backends.base import Backend
    from ray_fallback_provider.backends.description import CloudDescription

# By the cloud's name in a cluster file.
FOLDERS = {
    "aws": "ec2",
    "gcp": "gce",
    "azure": "azure",
    "slurm": "slurm",
    "kubernetes": "kubernetes",
}
DEFAULT_CLOUD = "aws"


def part_of(cloud: str, module: str) -> Any:
    """One module of a cloud's folder."""
    return import_module(f"{__name__}.{FOLDERS[cloud]}.{module}")


@cache
def cloud_named(cloud: str) -> "CloudDescription":
    return part_of(cloud, "cloud").DESCRIPTION


def clouds() -> dict[str, "CloudDescription"]:
    return {name: cloud_named(name) for name in FOLDERS}


def backend_class(cloud: str) -> type["Backend"]:
    """Raises ConfigError if the cloud's client is not installed."""
    return cloud_named(cloud).backend()
