"""When work may be moved by choice: only if all of it restarts, and has room elsewhere."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ray_fallback_provider.config import labels
from ray_fallback_provider.control.actions import View
from ray_fallback_provider.control.nodes import NodeRecord
from ray_fallback_provider.control.observation import Actor, Raylet
from ray_fallback_provider.planning.demand import Bundle, Bundles, Requirement, Selector

SERVE_DRAIN_SECONDS = 900.0  # for a replica to load its model elsewhere
DRAIN_SECONDS = 30.0  # other actors move only once their node is gone
KEEP_SECONDS = 120.0  # after the old node has gone, for Ray to restart its work on the new one


def obstacle(raylet: Raylet, actors: Sequence[Actor] | None) -> str | None:
    """Why this node must be left alone, if it must."""
    if raylet.node.groups or any(actor.in_gang for actor in actors or ()):
        return "it holds part of a gang"
    if actors is None:
        return "Ray does not say what runs there"
    if fixed := next((actor for actor in actors if not actor.restartable), None):
        return f"{fixed.name or 'an actor'} there would not be restarted"
    return "tasks are running there" if _unexplained(raylet, actors) else None


def as_bundles(raylet: Raylet, actors: Sequence[Actor] | None) -> Bundles:
    """The room that a node's work needs. What no actor accounts for is taken as one piece."""
    bundles = Counter(Bundle.of(a.resources, (a.selector,) if a.selector else ()) for a in actors or ())
    bundles[Bundle.of(_unexplained(raylet, actors or ()))] += 1
    return tuple(sorted((bundle, count) for bundle, count in bundles.items() if bundle.resources))


def needs_of(view: View, node: NodeRecord, raylet: Raylet) -> Bundle:
    """What another node must have to take all of this one's work: its resources, card and selectors."""
    card = _same_card(view, node) if raylet.used.get("GPU") else ()
    selector = {*card, *(line for actor in view.actors_on(raylet) or () for line in actor.selector)}
    return Bundle.of(raylet.used, (tuple(sorted(selector)),))


def drain_seconds(actors: Iterable[Actor] | None) -> float:
    return SERVE_DRAIN_SECONDS if any(actor.moves_itself for actor in actors or ()) else DRAIN_SECONDS


def same(own: Mapping[str, str], *keys: str) -> Selector:
    """A selector for nodes that have the same values of these labels."""
    return tuple(Requirement(key, (own[key],)) for key in keys if key in own)


def _same_card(view: View, node: NodeRecord) -> Selector:
    """A selector for this node's model and size of card. An unknown size, as on Slurm, matches too."""
    model, own = node.labels.get(labels.ACCELERATOR), node.labels.get(labels.GPU_MEMORY)
    sizes = sorted({size for name, size in view.cluster.cards if name == model and size and size != own})
    other_size = (Requirement(labels.GPU_MEMORY, tuple(sizes), negated=True),) if own and sizes else ()
    return *same(node.labels, labels.ACCELERATOR), *other_size


def _unexplained(raylet: Raylet, actors: Sequence[Actor]) -> dict[str, float]:
    left = {name: n - sum(a.resources.get(name, 0) for a in actors) for name, n in raylet.used.items()}
    return {name: round(n, 4) for name, n in left.items() if n > 1e-3}
