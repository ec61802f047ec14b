"""The parts of Ray's own AWS provider that we reuse. Its code imports boto3, so it is imported late."""

import copy
import logging
import sys
from collections.abc import Mapping
from typing import Any

from ray_fallback_provider.backends.base import Instance
from ray_fallback_provider.config.errors import ConfigError

logger = logging.getLogger(__name__)

_told_of_cloudwatch: set[tuple[str, str]] = set()  # cluster name and error code


def bootstrap_aws(config: dict[str, Any]) -> dict[str, Any]:
    """Ray's `bootstrap_aws`, with its complaints as ConfigError. boto3's errors pass through."""
    import click
    from ray.autoscaler._private.aws import config as stock

    try:
        return stock.bootstrap_aws(copy.deepcopy(config))
    except (click.ClickException, AssertionError, ValueError) as error:
        raise ConfigError.at(
            ("provider",),
            f"Ray could not prepare {config['provider']['region']}: {click.unstyle(str(error)).rstrip('.')}",
            "`ray-fallback check --cloud` tests images, subnets and permissions.",
        ) from error


def update_cloudwatch(
    provider_section: Mapping[str, Any], cluster_name: str, instance: Instance, is_head: bool
) -> None:
    """Apply `provider.cloudwatch` to one node, which Ray does only for `type: aws`.

    Ray keeps the settings in the head's region and looks for the head there, so other nodes are left out.
    """
    if instance.site.cloud != "aws" or instance.site.region != provider_section.get("region"):
        return
    from botocore.exceptions import BotoCoreError, ClientError
    from ray.autoscaler._private.aws.cloudwatch.cloudwatch_helper import CloudwatchHelper

    from ray_fallback_provider.backends.ec2.errors import classify

    try:
        CloudwatchHelper(dict(provider_section), instance.id, cluster_name).update_from_config(is_head)
    except (BotoCoreError, ClientError) as error:
        # Were it raised, the node would be terminated, and so would each one that was bought in its place.
        refusal = classify(error).refusal
        if (cluster_name, refusal.code) not in _told_of_cloudwatch:
            _told_of_cloudwatch.add((cluster_name, refusal.code))
            logger.warning("Nodes start without their CloudWatch settings: %s", refusal)


def forget_clients() -> None:
    """Ray keeps its boto3 clients, endpoint and all, for the life of the process. A sandbox moves that."""
    if utils := sys.modules.get("ray.autoscaler._private.aws.utils"):
        utils.resource_cache.cache_clear()
        utils.client_cache.cache_clear()
    if stock := sys.modules.get("ray.autoscaler._private.aws.config"):
        stock._get_subnets_or_die.cache_clear()
