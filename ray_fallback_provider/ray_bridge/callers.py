"""Which part of Ray is calling. It builds and bootstraps a provider in the same way for all of them."""

import inspect
from collections.abc import Iterator

_COMMANDS = "ray.autoscaler._private.commands"
_LAUNCHING = {"create_or_update_cluster", "get_or_create_head_node"}


def _stack() -> Iterator[tuple[str, str]]:
    frame = inspect.currentframe()
    while frame:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def _commands() -> set[str]:
    return {name for module, name in _stack() if module == _COMMANDS} - {"_bootstrap_config"}


def is_ray_up() -> bool:
    return bool(_commands() & _LAUNCHING)


def is_other_command() -> bool:
    """`ray down`, `ray exec` and the like, which work on a cluster that exists."""
    return bool(_commands()) and not is_ray_up()


def is_v1_autoscaler() -> bool:
    return any(module == "ray.autoscaler._private.autoscaler" for module, _ in _stack())
