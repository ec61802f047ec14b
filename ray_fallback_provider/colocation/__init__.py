"""Several Ray nodes on one host, each with its own ports, files and processes."""

from ray_fallback_provider.colocation.environment import aim_at_head, outside_any_node
from ray_fallback_provider.colocation.node import DEFAULT_MAX_LOG_BYTES, Node, NodeError

__all__ = ["DEFAULT_MAX_LOG_BYTES", "Node", "NodeError", "aim_at_head", "outside_any_node"]
