"""Keeps an instance's former raylet from ending it.

The GCS goes on listing dead raylets. Ray terminates the instance of each that it has no record of, as after a
restart of the autoscaler. By then that instance may have been started again, and be at work.
"""

from typing import Any

from ray.core.generated.autoscaler_pb2 import DEAD, GetClusterResourceStateReply


class WithoutOldDeaths:
    """A GCS client that tells of a raylet's death until one round has dealt with it."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._dead: set[bytes] = set()  # in the latest state
        self._old: set[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get_cluster_resource_state(self, *args: Any, **kwargs: Any) -> bytes:
        sent = self._client.get_cluster_resource_state(*args, **kwargs)
        reply = GetClusterResourceStateReply.FromString(sent)
        nodes = reply.cluster_resource_state.node_states
        self._dead = {node.node_id for node in nodes if node.status == DEAD}
        if self._old is None:
            self._old = self._dead  # an instance that is left without a raylet is set up again
        old = [index for index, node in enumerate(nodes) if node.node_id in self._old]
        for index in reversed(old):
            del nodes[index]
        return reply.SerializeToString() if old else sent

    def end_round(self) -> None:
        self._old = self._dead
