"""Reads an instance in the config's terms: its pool, offering, labels and price."""

from collections.abc import Iterable, Mapping, Sequence

from ray_fallback_provider.backends.base import Instance, State
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.bootstrapped import Bootstrapped, NodeTypeFacts
from ray_fallback_provider.config.labels import node_labels
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.offerings import Offering, make_offerings
from ray_fallback_provider.config.pools import DEFAULT_POOL, Site
from ray_fallback_provider.planning.snapshot import Node

_UNKNOWN_TYPE = NodeTypeFacts(resources={})


class OfferingIndex:
    """Finds the offering, labels and price of an instance, also one whose pool has left the file."""

    def __init__(
        self, provider: ProviderConfig, bootstrapped: Bootstrapped, workers: Sequence[Offering] = ()
    ) -> None:
        """`workers` are the offerings to use, where their prices are newer than those of `bootstrapped`."""
        self._facts = bootstrapped.node_types
        self.home = Site.parse(bootstrapped.home)
        self.head_offerings = make_offerings(provider, bootstrapped, bootstrapped.head)
        newer = {offering: offering for offering in workers}
        workers = [newer.get(o, o) for o in make_offerings(provider, bootstrapped, bootstrapped.workers)]
        self.sites = sorted({self.home, *(offering.site for offering in workers)})
        self._by_key = {offering.key: offering for offering in workers}
        self._by_place: dict[tuple[bool, Site, str, str, str], list[Offering]] = {}
        self._queues: dict[tuple[bool, Site, str, str | None], Offering] = {}
        for is_head, offerings in ((True, self.head_offerings), (False, workers)):
            for o in offerings:
                self._by_place.setdefault((is_head, o.site, o.node_type, o.zone, o.market), []).append(o)
                if o.traits.queues:
                    self._queues[is_head, o.site, o.node_type, o.pool.name] = o

    def top_price_of(self, node_type: str) -> float:
        own = (o for o in (*self.head_offerings, *self._by_key.values()) if o.node_type == node_type)
        return max((o.top_price or 0 for o in own), default=0)

    def offering_of(self, instance: Instance) -> Offering | None:
        """One that the stock provider launched has no pool tag, and joins the first pool that fits it."""
        place = (instance.is_head, instance.site, instance.node_type, instance.zone, instance.market)
        pool = instance.tags.get(tags.POOL)
        found = next((o for o in self._by_place.get(place, ()) if pool in (None, o.pool.name)), None)
        if found or instance.state is State.QUEUED:
            return found
        # A site may start a job in another queue than the one that was asked for.
        return self._queues.get((instance.is_head, instance.site, instance.node_type, pool))

    def instance_of(self, node: Node) -> Instance | None:
        """What a worker's labels say of its instance, if they are those of an offering."""
        for o in self._by_key.values():
            if o.node_type == node.node_type and o.labels.items() <= node.labels.items():
                known = {tags.KIND: tags.WORKER, tags.NODE_TYPE: o.node_type, tags.POOL: o.pool.name}
                return Instance(
                    node.id, o.site, o.zone, o.market, o.group.instance_type, State.RUNNING, known
                )
        return None

    def resources_of(self, node_type: str) -> Mapping[str, float]:
        return self._facts.get(node_type, _UNKNOWN_TYPE).resources

    def labels_of(self, instance: Instance) -> Mapping[str, str]:
        if instance.labels is not None:
            return instance.labels
        if (offering := self.offering_of(instance)) and offering.zone == instance.zone:
            return offering.labels
        facts = self._facts.get(instance.node_type, _UNKNOWN_TYPE)
        return node_labels(
            site=instance.site,
            zone=instance.zone,
            market=instance.market,
            pool=instance.tags.get(tags.POOL, DEFAULT_POOL),
            node_type=instance.node_type,
            resources=facts.resources,
            static=facts.labels,
            instance_type=instance.instance_type,
            gpu_memory_gb=facts.gpu_memory_gb,
        )

    def prices_of(self, instance: Instance) -> tuple[float | None, float | None]:
        """What it costs an hour now, and at most."""
        offering = self.offering_of(instance)
        if offering and offering.group.instance_type == instance.instance_type:
            return offering.price, offering.top_price
        try:
            price: float | None = float(instance.tags[tags.PRICE])
        except (KeyError, ValueError):
            alike = (o for o in self._by_key.values() if o.group.instance_type == instance.instance_type)
            price = max((o.top_price for o in alike if o.top_price is not None), default=None)
        return price, price


def launch_tags(cluster_name: str, offering: Offering, token: str, kind: str) -> dict[str, str]:
    price = {} if offering.top_price is None else {tags.PRICE: f"{offering.top_price:g}"}
    return {
        tags.CLUSTER: cluster_name,
        tags.KIND: kind,
        tags.NAME: f"ray-{cluster_name}-{kind}",
        tags.NODE_TYPE: offering.node_type,
        tags.STATUS: "uninitialized",
        tags.LAUNCH_HASH: offering.group.launch_hash,
        tags.POOL: offering.pool.name,
        tags.MARKET: offering.market,
        tags.CLAIM: token,
        **price,
    }


def restartable(instances: Iterable[Instance], offering: Offering, wanted: Mapping[str, str]) -> list[str]:
    """The stopped instances that are just what a launch of `offering` with the tags `wanted` would make."""
    same = (tags.KIND, tags.NODE_TYPE, tags.LAUNCH_HASH)
    return sorted(
        i.id
        for i in instances
        if i.state is State.STOPPED
        and (i.site, i.zone, i.market) == (offering.site, offering.zone, offering.market)
        and i.instance_type == offering.group.instance_type
        and all(i.tags.get(key) == wanted[key] for key in same)
        and i.tags.get(tags.POOL, offering.pool.name) == offering.pool.name
    )
