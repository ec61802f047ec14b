"""A cluster file's offerings, with no cloud, credentials or optional package."""

import copy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

from ray_fallback_provider.backends.base import Backend, BootstrapContext
from ray_fallback_provider.config.parsing import BOOTSTRAP_KEY, parse_provider
from ray_fallback_provider.launching.fleet import Fleet
from ray_fallback_provider.launching.runtime import Runtime
from ray_fallback_provider.launching.survey import Survey, home_of
from ray_fallback_provider.sandbox.offline.groups import Seller
from ray_fallback_provider.sandbox.scenario import Scenario


def bootstrap_offline(
    config: Mapping[str, Any], scenario: Scenario | None = None, warn: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """A copy of a checked config, with the offerings and resources that `ray up` would probably find.

    The scenario's subnets, reservations and partitions stand for the clouds' own. `warn` hears once of each
    assumption. A config that is bootstrapped already keeps what the clouds told it. Raises ConfigError.
    """
    config = copy.deepcopy({"cluster_name": "default", **config})
    if BOOTSTRAP_KEY in config["provider"]:
        return config
    warn = cache(warn)
    provider = parse_provider(config["provider"])
    seller = cast(Backend, Seller(scenario or Scenario(), warn))  # a survey asks only what is sold
    fleet = Fleet(provider, config["cluster_name"], Runtime(backend=lambda *_: seller))
    context = BootstrapContext(config, home_of(config, provider), stock_aws=copy.deepcopy, warn=warn)
    found = Survey(context, provider, fleet, strict=True).run(launch_hash=lambda _: "")
    config["provider"][BOOTSTRAP_KEY] = found.model_dump(mode="json", exclude_defaults=True)
    return config
