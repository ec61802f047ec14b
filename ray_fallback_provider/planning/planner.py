"""The planner's public face."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_fallback_provider.config.cluster import Cluster
from ray_fallback_provider.config.labels import MARKET, POOL, ZONE
from ray_fallback_provider.config.offerings import make_offerings
from ray_fallback_provider.planning import ray_state
from ray_fallback_provider.planning.draft import Draft
from ray_fallback_provider.planning.plan import Plan
from ray_fallback_provider.planning.ranking import Ranking
from ray_fallback_provider.planning.serving import Serving
from ray_fallback_provider.planning.snapshot import Node, Snapshot


class Planner:
    """Says what to launch. It calls no cloud, reads no clock and keeps nothing from one plan to the next."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._ranking = Ranking(cluster.offerings, cluster.provider.rank_by)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Planner":
        """Takes a bootstrapped cluster config."""
        return cls(Cluster.from_config(config))

    def plan(self, state: Any) -> Plan:
        """Takes Ray's ClusterResourceState, and assumes that every offering is in stock."""
        gangs, seen = [], Counter[str]()
        for gang in map(ray_state.read_gang, state.pending_gang_resource_requests):
            gangs.append(replace(gang, key=f"{gang.key}#{seen[gang.key]}") if seen[gang.key] else gang)
            seen[gang.key] += 1
        requests = [ray_state.read_request(constraint) for constraint in state.cluster_resource_constraints]
        nodes = [ray_state.read_node(node) for node in state.node_states if not ray_state.is_dead(node)]
        return self.plan_snapshot(
            Snapshot(
                nodes=self._completed(nodes),
                gangs=tuple(gangs),
                tasks=ray_state.read_tasks(state.pending_resource_requests),
                requests=tuple(
                    ray_state.book(replace(request, key=f"{request.key}#{i}") if i else request, gangs)
                    for i, request in enumerate(requests)
                ),
            )
        )

    def plan_snapshot(self, snapshot: Snapshot) -> Plan:
        plan = Serving(Draft(self.cluster, self._ranking, snapshot), requests_first=False).plan()
        requests = {request.key for request in snapshot.requests}
        if snapshot.tasks and any(not requests.isdisjoint(launch.demand) for launch in plan.launches):
            # Tasks can run on a request's nodes, and a request counts theirs. Either may be the larger.
            other = Serving(Draft(self.cluster, self._ranking, snapshot), requests_first=True).plan()
            return min(plan, other, key=self._extent)
        return plan

    def _extent(self, plan: Plan) -> tuple[float, ...]:
        return (
            sum(waiting.count for waiting in plan.waiting),
            sum(launch.offering.gpus * launch.count for launch in plan.launches),
            sum(self._ranking.prices[launch.offering] * launch.count for launch in plan.launches),
        )

    def _completed(self, nodes: list[Node]) -> tuple[Node, ...]:
        """Adds what Ray's state may not say: which node is the head, and what each can cost."""
        cluster = self.cluster
        if not cluster.node_types[cluster.head_node_type].max_workers:
            nodes = [replace(n, is_head=True) if n.node_type == cluster.head_node_type else n for n in nodes]
        if cluster.provider.max_usd_per_hour is None:
            return tuple(nodes)
        heads = make_offerings(cluster.provider, cluster.bootstrapped, cluster.bootstrapped.head)

        def top_price(node: Node) -> float:
            alike = [
                o for o in (heads if node.is_head else cluster.offerings) if o.node_type == node.node_type
            ]
            same = [o for o in alike if all(node.labels.get(k) == o.labels[k] for k in (POOL, ZONE, MARKET))]
            return max((offering.top_price or 0 for offering in same or alike), default=0)

        return tuple(replace(node, top_price=top_price(node)) for node in nodes)
