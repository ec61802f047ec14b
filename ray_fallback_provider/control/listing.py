"""A cache of the cluster's instances. A failed or lagging listing never reads as "no nodes"."""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial

from ray_fallback_provider.backends.base import Backend, Instance, Notice, PartialListing, State
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.pools import Site
from ray_fallback_provider.control.abandoned import abandoned_heads
from ray_fallback_provider.control.runtime import Runtime
from ray_fallback_provider.planning.snapshot import Node

ABSENCE_SECONDS = 300.0  # EC2 advises allowing this long for a new id to show
LAG_SECONDS = 60.0  # for this long after we change an instance, we believe ourselves over a listing
REMEMBER_SECONDS = 600.0  # a raylet can outlive its instance in Ray's view
ROUND_WAIT_SECONDS = 3.0  # a slower listing is picked up in a later round
FIRST_WAIT_SECONDS = 30.0


@dataclass
class Listing:
    """How the listing of one site is going."""

    good_at: float | None = None  # when its last good one began
    failures: int = 0  # in a row
    error: str = ""
    zones_out: frozenset[str] = frozenset()  # if any, `error` is theirs, and the other zones were listed
    notice_error: str = ""
    future: "Future[_Result] | None" = None


@dataclass
class _Record:
    instance: Instance
    missing_since: float | None = None
    written: dict[str, str] = field(default_factory=dict)
    written_at: float = float("-inf")
    switched_at: float = float("-inf")  # when we last started or ended it


@dataclass(frozen=True)
class _Result:
    began: float
    instances: Sequence[Instance]
    error: str = ""  # if so, `instances` holds only what could be found by id
    zones_out: frozenset[str] = frozenset()
    notices: Sequence[Notice] | None = None  # None if they were not read
    notice_error: str = ""


def site_tag(site: Site) -> dict[str, str]:
    """The tag on the head by which `ray down` finds a site after its pools have left the file."""
    return {tags.SITE_PREFIX + hashlib.sha256(str(site).encode()).hexdigest()[:8]: str(site)}


class InstanceCache:
    """The instances that each site last listed, corrected by what we have launched, ended and tagged since.

    One thread at a time may `refresh`; any may use the rest. No lock is held while a cloud is asked.
    """

    def __init__(
        self, provider: ProviderConfig, cluster_name: str, runtime: Runtime, clock: Clock | None = None
    ) -> None:
        self._provider = provider
        self._cluster_name = cluster_name
        self._runtime = runtime
        self._clock = clock or runtime.clock
        self._lock = threading.RLock()
        self._backends: dict[Site, Backend] = {}
        self._records: dict[str, _Record] = {}
        self.listings: dict[Site, Listing] = {}
        self.notices: dict[str, Notice] = {}
        self.tagged_sites: set[Site] = set()  # on any head that we have seen
        self.mistagged: dict[str, dict[str, str]] = {}  # by id: the lost tags that the last refresh found
        self._running: Collection[str] = ()  # instances with a live raylet

    def configure(self, provider: ProviderConfig) -> None:
        with self._lock:
            if provider != self._provider:
                self._provider, self._backends = provider, {}

    def forget_backends(self) -> None:
        """Have new ones made. After a jump of the clock, the old ones' caches and pacing are wrong."""
        with self._lock:
            self._backends = {}

    def backend(self, site: Site) -> Backend:
        with self._lock:
            if site not in self._backends:
                made = self._runtime.backend(site, self._provider, self._cluster_name, self._runtime.clock)
                self._backends[site] = made
            return self._backends[site]

    def get(self, id: str) -> Instance | None:
        record = self._records.get(id)
        return record.instance if record else None

    def is_missing(self, id: str) -> bool:
        """Whether the last good listing left it out, as it may for a new instance."""
        record = self._records.get(id)
        return record is not None and record.missing_since is not None

    def all(self) -> list[Instance]:
        with self._lock:
            return [record.instance for record in self._records.values()]

    def live(self) -> list[Instance]:
        return [instance for instance in self.all() if instance.live]

    def head(self) -> Instance | None:
        heads = [instance for instance in self.all() if instance.is_head and instance.live]
        return next((head for head in heads if head.id not in abandoned_heads(heads)), None)

    def add(self, instances: Iterable[Instance]) -> None:
        """Take in what was just launched, which listings may not show yet."""
        with self._lock:
            now = self._clock.now()
            for instance in instances:
                self._records[instance.id] = _Record(instance, None, dict(instance.tags), now, now)
                self.notices.pop(instance.id, None)

    def take_raylets(self, nodes: Mapping[str, Node], instance_of: Callable[[Node], Instance | None]) -> None:
        """A raylet proves its instance. One that cannot be listed must still count after its raylet."""
        with self._lock:
            self._running = nodes.keys()
            if any(listing.error for listing in self.listings.values()):
                unlisted = (node for id, node in nodes.items() if id not in self._records)
                self.add(i for i in map(instance_of, unlisted) if i and self.cannot_list(i))

    def cannot_list(self, instance: Instance) -> bool:
        """Whether the last listing of this instance's site or zone failed."""
        listing = self.listings.get(instance.site, Listing())
        return listing.failures > 0 or instance.zone in listing.zones_out

    def mark_ended(self, ids: Iterable[str]) -> None:
        with self._lock:
            for record in filter(None, map(self._records.get, ids)):
                record.instance = replace(record.instance, state=State.GONE)
                record.switched_at = self._clock.now()

    def set_tags(self, instance: Instance, new: Mapping[str, str]) -> None:
        self.backend(instance.site).set_tags(instance.id, new)
        self.note_tags(instance.id, new)

    def note_tags(self, id: str, new: Mapping[str, str]) -> None:
        with self._lock:
            if record := self._records.get(id):
                record.instance = replace(record.instance, tags={**record.instance.tags, **new})
                record.written.update(new)
                record.written_at = self._clock.now()

    def refresh(self, sites: Iterable[Site], *, patient: bool = False, notices: bool = False) -> None:
        """List these sites side by side. Unless `patient`, a slow one keeps its last view for now."""
        with self._lock:
            listings = {site: self.listings.setdefault(site, Listing()) for site in sorted(sites)}
        self.mistagged = {}
        for site, listing in listings.items():
            self._collect(site, listing)  # one that finished late
        first = any(listing.good_at is None and not listing.failures for listing in listings.values())
        started = []
        for site, listing in listings.items():
            if listing.future is None:
                listing.future = self._runtime.ask(partial(self._list, site, notices))
                started.append(listing.future)
            elif patient:
                started.append(listing.future)
        wait(started, None if patient else FIRST_WAIT_SECONDS if first else ROUND_WAIT_SECONDS)
        for site, listing in listings.items():
            self._collect(site, listing)
            if listing.future is not None and listing.future not in started:
                listing.failures += 1
                listing.error = listing.error or "it does not answer"

    def _collect(self, site: Site, listing: Listing) -> None:
        with self._lock:
            if listing.future is not None and listing.future.done():
                future, listing.future = listing.future, None
                self._take_in(site, listing, future.result())

    def _list(self, site: Site, notices: bool) -> _Result:
        began = self._clock.now()
        known = [instance for instance in self.live() if instance.site == site]
        found, error, zones_out = list[Instance](), "", frozenset[str]()
        try:
            found = list(self.backend(site).list_instances())
        except PartialListing as partial_listing:
            found, zones_out = list(partial_listing.instances), partial_listing.zones
            error = f"{' and '.join(sorted(zones_out))} gave {partial_listing}"
        except Exception as failure:
            error = str(failure) or type(failure).__name__
        if missing := sorted({i.id for i in known if i.zone not in zones_out} - {i.id for i in found}):
            found += _ask(lambda: self.backend(site).look_up(missing))[0]
        live = [instance for instance in found if instance.live]
        if not (notices and live):
            return _Result(began, found, error, zones_out)
        warned, notice_error = _ask(lambda: self.backend(site).notices(live))
        return _Result(began, found, error, zones_out, None if notice_error else warned, notice_error)

    def _take_in(self, site: Site, listing: Listing, result: _Result) -> None:
        now = self._clock.now()
        for instance in result.instances:
            self._update(instance, now)
        found = {instance.id for instance in result.instances}
        if result.notices is not None:
            asked = {instance.id for instance in result.instances if instance.live}
            self.notices = {id: notice for id, notice in self.notices.items() if id not in asked}
            self.notices.update({notice.instance_id: notice for notice in result.notices})
        listing.notice_error = result.notice_error
        listing.error, listing.zones_out = result.error, result.zones_out
        if result.error and not result.zones_out:
            listing.failures += 1
            return
        listing.good_at, listing.failures, zones_out = result.began, 0, result.zones_out
        for id, record in list(self._records.items()):
            if id not in found and record.instance.site == site and record.instance.zone not in zones_out:
                self._miss(record, now)

    def _lost_tags(self, seen: Instance) -> dict[str, str]:
        """The true values of the tags that Ray needs, where somebody has removed or misspelt them."""
        before = known.tags if (known := self.get(seen.id)) else {}
        lost = {key: before[key] for key in [tags.NODE_TYPE] if key in before and not seen.node_type}
        if seen.tags.get(tags.KIND) not in (tags.HEAD, tags.WORKER):
            named_head = seen.tags.get(tags.NAME) == f"ray-{self._cluster_name}-{tags.HEAD}"
            lost[tags.KIND] = before.get(tags.KIND, tags.HEAD if named_head else tags.WORKER)
        return lost

    def _update(self, seen: Instance, now: float) -> None:
        if seen.state is not State.GONE and (lost := self._lost_tags(seen)):
            if not (seen.id in self._records or seen.node_type or tags.CLAIM in seen.tags):
                return  # it carries the cluster's name, but neither we nor Ray launched it
            seen, self.mistagged[seen.id] = replace(seen, tags={**seen.tags, **lost}), lost
        if seen.is_head:
            sites = (value for key, value in seen.tags.items() if key.startswith(tags.SITE_PREFIX))
            self.tagged_sites.update(map(Site.parse, sites))
        record = self._records.setdefault(seen.id, _Record(seen))
        record.missing_since = None
        was = record.instance
        stale = seen.state is State.STOPPED if was.live else seen.live
        if stale and now - record.switched_at < LAG_SECONDS:
            return
        if now - record.written_at < LAG_SECONDS:
            seen = replace(seen, tags={**seen.tags, **record.written})
        elif record.written:
            record.written = {}
        if seen.state is State.GONE:
            # A cloud that has forgotten an instance can say only that it is gone.
            seen = replace(was, state=State.GONE, refusal=seen.refusal)
        record.instance = seen

    def _miss(self, record: _Record, now: float) -> None:
        instance = record.instance
        if record.missing_since is None or (instance.live and instance.id in self._running):
            record.missing_since = now
        absent = now - record.missing_since
        if instance.state is State.STOPPED or (instance.live and absent >= ABSENCE_SECONDS):
            record.instance = replace(instance, state=State.GONE)
        elif not instance.live and absent >= REMEMBER_SECONDS:
            del self._records[instance.id]
            self.notices.pop(instance.id, None)


def _ask(question: Callable[[], list]) -> tuple[list, str]:
    """Whatever goes wrong in one site, even a missing client, must not stop the others."""
    try:
        return list(question()), ""
    except Exception as error:
        return [], str(error) or type(error).__name__
