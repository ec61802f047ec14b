"""Keeps every `ray start` in a sandbox on loopback. Ray calls `start_hook` through RAY_START_HOOK.

Ray listens on all interfaces unless its node's address is exactly 127.0.0.1, and `ray start` swaps that
address for the machine's own unless clusters of several nodes are turned off. A sandbox needs both.
"""

import os
from typing import Any

LOOPBACK = "127.0.0.1"
_NO_DASHBOARD = "RAY_FALLBACK_SANDBOX_NO_DASHBOARD"


def variables(dashboard: bool) -> dict[str, str]:
    """The environment that puts the hook in effect."""
    return {
        "RAY_START_HOOK": f"{__name__}.start_hook",
        # Despite its name it holds on Linux too: drivers and workers then take 127.0.0.1 for their own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        _NO_DASHBOARD: "" if dashboard else "1",
    }


def start_hook(ray_params: Any, head: bool) -> None:
    from ray._private import node, ray_constants, services, utils

    ray_constants.ENABLE_RAY_CLUSTER = True  # in this process alone, or it would refuse to start a worker
    services.get_node_ip_address = lambda address=None: LOOPBACK
    ray_params.node_ip_address = ray_params.dashboard_host = LOOPBACK
    ray_params.ray_debugger_external = False
    if os.environ.get(_NO_DASHBOARD):
        # `--include-dashboard=false` still starts the dashboard's process, and full agents to feed it.
        node.Node.start_api_server = lambda *args, **kwargs: None
        utils.get_dashboard_dependency_error = lambda: ImportError("this sandbox runs without dashboards")
