"""Watches each node from its launch until its raylet runs, and learns from those that end by themselves."""

from collections.abc import Iterable

from ray_fallback_provider.backends.errors import Action, Cause, Refusal, Scope, Verdict
from ray_fallback_provider.config import tags
from ray_fallback_provider.control.abandoned import abandoned_heads
from ray_fallback_provider.control.actions import Actions, SetOrder, StartRay, View, terminate
from ray_fallback_provider.control.events import Joined, JoinFailed, Mishap, Note, Reclaimed, Refused
from ray_fallback_provider.control.nodes import NodeRecord, Order, Phase

RAY_INSTALL_SECONDS = 1790.0  # Ray ends an install after 30 minutes, by a clock that starts just before ours
_DIED = Refusal(Verdict(Action.NEW_TOKEN), "EndedBeforeJoining")


def note_joins(nodes: Iterable[NodeRecord]) -> Actions:
    for node in nodes:
        yield from (Joined(node), Note("join", f"{node.id} has joined: {node.what}."))


def check(view: View) -> Actions:
    limit = view.cluster.provider.join_timeout_seconds
    for node in view.nodes.values():
        if node.is_head or node.instance is None:
            continue
        # A cloud may stop a spot instance that it takes back. Its disk would bill for ever.
        if node.phase is Phase.STOPPED and node.instance.market == "spot":
            yield SetOrder(node.id, Order.TERMINATE)
        elif node.phase is Phase.BOOTING and node.adopted_at and view.reached(node.adopted_at + limit):
            yield from _give_up(node, f"it had not joined after {limit:g} s (provider.join_timeout_seconds)")


def start_raylets(view: View) -> Actions:
    """Where Ray runs no commands on a node, showing it to Ray is not enough: the node has to be told."""
    booting = (node.instance for node in view.nodes.values() if node.phase is Phase.BOOTING and node.instance)
    waiting = (
        i for i in booting if i.site.traits.starts_own_raylet and i.tags.get(tags.STATUS) == "uninitialized"
    )
    if ids := tuple(instance.id for instance in waiting):
        yield StartRay(ids)


def surplus_heads(view: View) -> Actions:
    """End the heads that a cloud delivered after `ray up` had moved on."""
    heads = [node.instance for node in view.nodes.values() if node.instance and node.alive and node.is_head]
    for id, may_stop in abandoned_heads(heads).items():
        yield SetOrder(id, Order.RELEASE if may_stop else Order.TERMINATE)


def dropped_by_ray(view: View, ids: Iterable[str]) -> Actions:
    """End the nodes that Ray is done with. If a set-up failed or took too long, that is a failed join."""
    for id in ids:
        node = view.nodes.get(id)
        if node is None or node.instance is None or not node.alive or node.is_head:
            yield SetOrder(id, Order.RELEASE)
        elif node.notice:  # the cloud's doing, and no host to start again on
            yield SetOrder(id, Order.TERMINATE)
        elif node.setup_failure or node.instance.tags.get(tags.STATUS) == "update-failed":
            yield from _give_up(
                node, node.setup_failure or "Ray could not set it up; monitor.log has the output"
            )
        elif (waited := _installing_for(view, node)) >= RAY_INSTALL_SECONDS:
            yield from _give_up(node, f"it had not joined after {waited:.0f} s, when Ray gave it up")
        else:
            yield SetOrder(id, Order.RELEASE)


def learn_from_losses(view: View, lost: Iterable[NodeRecord]) -> Actions:
    reclaimed = []
    for node in lost:
        if node.is_head or node.ending or node.offering is None or node.instance is None:
            continue
        refusal = node.instance.refusal
        if refusal and refusal.verdict.cause is Cause.INTERRUPTION:
            reclaimed.append((node, view.siblings(node)))
        if refusal and refusal.verdict.scope is not Scope.NOTHING:
            yield Refused(node.offering, refusal)
        elif node.load and not node.raylet:
            yield Mishap(node.offering, refusal or _DIED)
        yield Note("loss", f"Lost {node}{f': {refusal}' if refusal else '.'}")
    if reclaimed:
        yield Reclaimed(tuple(reclaimed))


def _installing_for(view: View, node: NodeRecord) -> float:
    return 0 if node.adopted_at is None else view.now - node.adopted_at


def _give_up(node: NodeRecord, why: str) -> Actions:
    yield JoinFailed(node, why)
    yield Note("loss", f"Terminating {node}: {why}.")
    yield from terminate([node.id])
