"""Runs Ray's real V2 `Autoscaler` outside a cluster, on a clock and executors that the caller supplies."""

import copy
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jsonschema
from ray.autoscaler import tags as ray_tags
from ray.autoscaler._private import providers, util
from ray.autoscaler._private.cli_logger import cli_logger
from ray.autoscaler.v2 import autoscaler
from ray.autoscaler.v2.event_logger import AutoscalerEventLogger
from ray.autoscaler.v2.instance_manager import node_provider, storage
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig, IConfigReader
from ray.autoscaler.v2.instance_manager.instance_manager import InstanceManager
from ray.autoscaler.v2.instance_manager.subscribers import (
    ray_stopper,
    threaded_ray_installer,
)
from ray.core.generated.instance_manager_pb2 import GetInstanceManagerStateRequest, Instance

from ray_fallback_provider.clock import Clock
from ray_fallback_provider.control.runtime import Spawn

Config = dict[str, Any]
Install = Callable[[str, str], None]  # cloud instance id, node type; it blocks, and raises if it fails

_START_THREADS = (node_provider, ray_stopper, threaded_ray_installer)


class _Time:
    """Stands in for the module `time`."""

    def __init__(self, clock: Clock) -> None:
        self.time, self.monotonic, self.sleep = clock.now, clock.monotonic, clock.sleep

    def time_ns(self) -> int:
        return int(self.time() * 1e9)

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


@contextmanager
def rays_timers_on(clock: Clock) -> Iterator[None]:
    """Every module of Ray's V2 autoscaler reads this clock meanwhile."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("ray.autoscaler.v2.") and "time" in vars(module):
                stack.enter_context(patch.object(module, "time", _Time(clock)))
        yield


def seam_removed_afterwards() -> AbstractContextManager[Any]:
    """Our provider wraps a method of Ray's autoscaler for the life of the process. This puts it back."""
    owner = autoscaler.Autoscaler
    return patch.object(owner, "update_autoscaling_state", owner.update_autoscaling_state)


@contextmanager
def rays_overheads_cut() -> Iterator[None]:
    """Leaves out three things that change no outcome, and that would take much of a simulation's time."""

    def validate(instance: Any, schema: Any) -> None:
        jsonschema.validators.validator_for(schema)(schema).validate(instance)

    read_state = InstanceManager.get_instance_manager_state

    def read_state_once(manager: Any, request: Any) -> Any:
        """Ray unpacks all its records some twenty times a round, changed or not. No reader alters them."""
        version = manager._instance_storage._storage.get_version()
        if vars(manager).get("_read", [None])[0] != version:
            manager._read = version, read_state(manager, request)
        return manager._read[1]

    with (
        patch.object(InstanceManager, "get_instance_manager_state", read_state_once),
        patch.object(storage, "copy", SimpleNamespace(deepcopy=dict)),  # its rows are immutable
        patch.object(jsonschema, "validate", validate),  # which would first check Ray's schema itself
    ):
        yield


@contextmanager
def rays_console_logged() -> Iterator[None]:
    """What Ray's launcher and stock providers would print goes to a logger."""

    def log(message: str, _level_str: str = "INFO", *_: Any, **__: Any) -> None:
        level = logging.WARNING if _level_str in ("WARN", "ERR", "PANIC") else logging.INFO
        logging.getLogger("ray.autoscaler.console").log(level, message)

    with patch.object(cli_logger, "_print", log):
        yield


class _Parsed(AutoscalingConfig):
    def __init__(self, config: Config) -> None:
        super().__init__(config, skip_content_hash=True)
        # Ray would hash every node type's config anew, twice a round.
        self.get_node_type_configs = cache(super().get_node_type_configs)

    def dump(self) -> str:
        """Only for a line of the log at each start, which as YAML would cost more than the rest of it."""
        return json.dumps(self._configs)


class ConfigFile(IConfigReader):
    """The head's copy of the config. Unlike Ray's reader it parses each version once, for speed."""

    def __init__(self, config: Config) -> None:
        self.write(config)
        self.refresh_cached_autoscaling_config()

    def write(self, config: Config) -> None:
        # `ray up` sends the head JSON, without the head's own settings.
        shipped = json.loads(json.dumps({key: value for key, value in config.items() if key != "head_node"}))
        self._written = _Parsed(shipped)

    def refresh_cached_autoscaling_config(self) -> None:
        self._cached = self._written

    def get_cached_autoscaling_config(self) -> AutoscalingConfig:
        return self._cached


def prepare(config: Mapping[str, Any]) -> Config:
    """A copy of a parsed file with Ray's defaults, made without Ray's remarks on it."""
    with rays_console_logged(), patch.object(util.logger, "disabled", True):
        return util.prepare_config(copy.deepcopy(dict(config)))


def bootstrap(config: Mapping[str, Any], last_step: Callable[[Config], Config] | None = None) -> Config:
    """What `ray up` does to a parsed file before it launches. `last_step` replaces `bootstrap_config`."""
    provider_class = providers._get_node_provider_cls(config["provider"])
    prepared = provider_class.fillout_available_node_types_resources(prepare(config))
    util.validate_config(prepared)
    return (last_step or provider_class.bootstrap_config)(prepared)


def new_provider(config: Config) -> Any:
    """A provider as a new process builds it, such as `ray up` or `ray down`."""
    return providers._get_node_provider(config["provider"], config["cluster_name"], use_cache=False)


def head_of(provider: Any) -> str | None:
    return next(iter(provider.non_terminated_nodes({ray_tags.TAG_RAY_NODE_KIND: "head"})), None)


def launch_head(provider: Any, config: Config) -> None:
    """The call that `ray up` makes for a cluster that has no head."""
    node_type = config["head_node_type"]
    node_config = {**config.get("head_node", {}), **config["available_node_types"][node_type]["node_config"]}
    tags = {
        ray_tags.TAG_RAY_NODE_KIND: ray_tags.NODE_KIND_HEAD,
        ray_tags.TAG_RAY_USER_NODE_TYPE: node_type,
        ray_tags.TAG_RAY_LAUNCH_CONFIG: util.hash_launch_conf(node_config, config["auth"]),
        ray_tags.TAG_RAY_NODE_NAME: f"ray-{config['cluster_name']}-head",
        ray_tags.TAG_RAY_NODE_STATUS: ray_tags.STATUS_UNINITIALIZED,
    }
    provider.create_node(copy.deepcopy(node_config), tags, 1)


class Driver:
    """One life of the autoscaler's process. Ray's own background work goes to `spawn`."""

    def __init__(
        self,
        config: ConfigFile,
        gcs_client: Any,
        install: Install,
        spawn: Spawn,
        events: logging.Logger | None,
    ) -> None:
        def install_ray(instance: Any, head_node_ip: str) -> None:
            install(instance.cloud_instance_id, instance.instance_type)

        installer = SimpleNamespace(install_ray=install_ray)
        executor = SimpleNamespace(submit=lambda *call, **keywords: spawn(partial(*call, **keywords)))
        config.refresh_cached_autoscaling_config()
        with ExitStack() as stack:
            stack.enter_context(patch.object(providers, "_provider_instances", {}))
            stack.enter_context(patch.object(autoscaler, "RayInstaller", return_value=installer))
            for module in _START_THREADS:
                stack.enter_context(patch.object(module, "ThreadPoolExecutor", return_value=executor))
            optional = {"event_logger": AutoscalerEventLogger(events)} if events else {}
            self.autoscaler = autoscaler.Autoscaler("simulation", config, gcs_client, **optional)
        self.provider = self.autoscaler._cloud_instance_provider.v1_provider

    def round(self) -> Any:
        """Ray's `AutoscalingState`, or None if the round failed."""
        return self.autoscaler.update_autoscaling_state()

    @property
    def report(self) -> Any:
        """The one that our provider wrote last, if it has."""
        return getattr(getattr(self.autoscaler, "_ray_fallback", None), "report", None)

    @property
    def alarms(self) -> Any:
        """When our controller next needs a round. It can be read only after the first."""
        return self.autoscaler._ray_fallback.controller.alarms

    def tracked(self) -> dict[str, str]:
        """The status of each cloud instance that Ray holds a live record of."""
        reply = self.autoscaler._instance_manager.get_instance_manager_state(GetInstanceManagerStateRequest())
        return {
            instance.cloud_instance_id: Instance.InstanceStatus.Name(instance.status)
            for instance in reply.state.instances
            if instance.cloud_instance_id and instance.status != Instance.TERMINATED
        }
