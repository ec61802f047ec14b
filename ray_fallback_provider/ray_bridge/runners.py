"""Gives a node its own labels. Ray's updater passes only those of its node type."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ray.autoscaler.command_runner import CommandRunnerInterface

from ray_fallback_provider.colocation import aim_at_head

LABELS_VARIABLE = "RAY_OVERRIDE_LABELS"

_RUN = inspect.signature(CommandRunnerInterface.run)


def with_labels(
    runner: Any, labels: Callable[[], Mapping[str, str]], before_start: Callable[[], None]
) -> Any:
    """Only start commands come with environment variables. `before_start` runs ahead of the first."""
    stock_run, once = runner.run, functools.cache(before_start)

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(_RUN.bind(runner, *args, **kwargs).arguments)
        del given["self"]
        command = given.pop("cmd", None)
        if (variables := given.get("environment_variables")) is not None:
            once()
            merged = {**variables.get(LABELS_VARIABLE, {}), **labels()}
            given["environment_variables"] = {**variables, LABELS_VARIABLE: merged}
        return stock_run(command and aim_at_head(command), **given)

    runner.run = run
    return runner
