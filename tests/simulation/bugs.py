"""Bugs to plant in the provider, each with the invariant that must catch it."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest.mock import patch

from ray_fallback_provider.backends.ec2 import inventory as ec2
from ray_fallback_provider.config import labels, tags
from ray_fallback_provider.control import dispatch
from ray_fallback_provider.control.actions import terminate
from ray_fallback_provider.control.controller import Controller
from ray_fallback_provider.control.history import recorder
from ray_fallback_provider.control.rules.gangs import Gangs
from ray_fallback_provider.control.rules.making_room import MakingRoom
from ray_fallback_provider.control.rules.returns import Returns
from ray_fallback_provider.control.search import Searches
from ray_fallback_provider.control.shortages import Shortages
from ray_fallback_provider.planning.limits import Limits
from ray_fallback_provider.provider import FallbackNodeProvider


@dataclass(frozen=True)
class Bug:
    invariant: str
    plant: Callable  # gives a context manager
    seed: int  # one that is known to show it
    memory: bool = True


def _around(owner, name, wrapper):
    """`wrapper` takes the real function, and then its arguments."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))


def a_retry_takes_a_new_token():
    class Forgetful:
        def __init__(self, backend):
            self.launch = lambda request: backend.launch(replace(request, token=str(uuid.uuid4())))

    return _around(dispatch, "send", lambda send, backend, *args, **kw: send(Forgetful(backend), *args, **kw))


def limits_leave_out_booting_nodes():
    def of(real, cluster, snapshot):
        return real(cluster, replace(snapshot, nodes=tuple(node for node in snapshot.nodes if node.joined)))

    return _around(Limits, "of", of)


def the_spend_cap_is_ignored():
    def of(real, cluster, snapshot):
        provider = cluster.provider.model_copy(update={"max_usd_per_hour": None})
        return real(replace(cluster, provider=provider), snapshot)

    return _around(Limits, "of", of)


def parts_are_never_given_back():
    def check(real, gangs, view):
        provider = view.cluster.provider.model_copy(update={"gang_hold_seconds": 1e9})
        return real(gangs, replace(view, cluster=replace(view.cluster, provider=provider)))

    return _around(Gangs, "check", check)


def ray_is_not_shown_other_regions():
    def list_for_ray(real, controller):
        return [
            id
            for id in real(controller)
            if (i := controller.cache.get(id)) is None or i.site == controller.index.home
        ]

    return _around(Controller, "list_for_ray", list_for_ray)


def shortages_never_expire():
    def record(real, shortages, offering, refusal, *args):
        real(shortages, offering, replace(refusal, verdict=replace(refusal.verdict, seconds=1e9)), *args)

    return _around(Shortages, "record", record)


def the_search_starts_over_when_a_shortage_expires():
    return patch.object(Searches, "plan", lambda self, cluster, snapshot, make, *_: make(snapshot))


def no_room_is_made_for_a_gang():
    return patch.object(MakingRoom, "check", lambda *_: ())


def the_history_books_twice_the_price():
    def usage(real, *args):
        true = real(*args)
        return true._replace(usd_per_hour=2 * (true.usd_per_hour or 0))

    return _around(recorder, "_usage", usage)


def labels_name_the_first_zone():
    def labels_of(real, provider, node_id):
        true = real(provider, node_id)
        return {**true, labels.ZONE: true[labels.ZONE][:-1] + "a"}

    return _around(FallbackNodeProvider, "labels_of", labels_of)


def a_return_does_not_drain():
    def advance(real, returns, view, move):
        return terminate([move.old]) if move.new in view.raylets else real(returns, view, move)

    return _around(Returns, "_advance", advance)


def ec2_matches_the_cluster_by_prefix():
    def init(real, inventory, client, name):
        real(inventory, client, name)
        describe = inventory._describe
        inventory._describe = lambda c: describe({**c, "Values": [f"{value}*" for value in c["Values"]]})
        inventory.owns = lambda record: record.instance.tags[tags.CLUSTER].startswith(name)

    return _around(ec2.Inventory, "__init__", init)


BUGS = [
    Bug("double launch", a_retry_takes_a_new_token, 86),
    Bug("limit", limits_leave_out_booting_nodes, 1),
    Bug("limit", the_spend_cap_is_ignored, 205),
    Bug("untracked", ray_is_not_shown_other_regions, 3),
    Bug("demand unserved", shortages_never_expire, 30),
    Bug("slow search", the_search_starts_over_when_a_shortage_expires, 20),
    Bug("starvation", no_room_is_made_for_a_gang, 8),
    Bug("bill", the_history_books_twice_the_price, 0),
    Bug("labels", labels_name_the_first_zone, 0),
    Bug("work lost", a_return_does_not_drain, 712),
    Bug("another cluster", ec2_matches_the_cluster_by_prefix, 0, memory=False),
]
