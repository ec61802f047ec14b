"""Launches the head, from `ray up`, with the same fallback as the workers have."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from ray_fallback_provider.backends.base import Instance, LaunchRequest, State
from ray_fallback_provider.backends.errors import Action, Cause, CloudError, Refusal, Verdict
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.models import ProviderConfig
from ray_fallback_provider.config.offerings import Offering
from ray_fallback_provider.launching.calls import SETTLE_SECONDS, send
from ray_fallback_provider.launching.fleet import Fleet, site_tag
from ray_fallback_provider.launching.inventory import Inventory, launch_tags, restartable
from ray_fallback_provider.launching.queues import patience
from ray_fallback_provider.launching.runtime import Runtime
from ray_fallback_provider.launching.shortages import Shortages

POLL_SECONDS = 2.0
_ENDED = Refusal(Verdict(Action.NEW_TOKEN), "EndedWhileStarting")


class NoHead(RuntimeError):
    pass


class HeadLaunch:
    def __init__(
        self,
        cluster_name: str,
        provider: ProviderConfig,
        inventory: Inventory,
        fleet: Fleet,
        runtime: Runtime,
        say: Callable[[str], None],
    ) -> None:
        self._cluster_name = cluster_name
        self._cached = provider.cache_stopped_nodes is not False
        self._inventory = inventory
        self._fleet = fleet
        self._runtime = runtime
        self._clock = runtime.clock
        self._say = say
        self._shortages = Shortages(runtime.clock)
        self._causes: dict[str, str] = {}
        self._line: Instance | None = None  # our place in a queue, kept until we have somewhere to go

    def run(self, ray_tags: Mapping[str, str]) -> Instance:
        """Returns once the head runs."""
        offerings = self._inventory.head_offerings
        others = (site for site in self._inventory.sites if site != self._inventory.home)
        extra = {**ray_tags, **{key: value for site in others for key, value in site_tag(site).items()}}
        try:
            for _, pool in groupby(offerings, key=lambda offering: offering.pool.name):
                if head := self._try_pool(list(pool), extra):
                    return head
            if self._line:
                self._say(
                    f"No later pool has room. Keeping our place in {self._line.zone}; Ctrl-C gives it up."
                )
                if (head := self._watch(self._line, seconds=float("inf"))).state is State.RUNNING:
                    self._line = None
                    return head
        finally:
            self._leave_line()
        causes = "".join(f"\n  {place}: {cause}" for place, cause in self._causes.items())
        raise NoHead(
            f"The head could not be launched anywhere:{causes}\nAdd a zone or pool, or try again later."
        )

    def _try_pool(self, offerings: Sequence[Offering], extra: Mapping[str, str]) -> Instance | None:
        pool = offerings[0].pool
        # A spot pool's wait is for spot capacity, which the head does not use.
        waits = not offerings[0].queues and pool.market in (None, offerings[0].market)
        deadline = self._clock.now() + (pool.wait_seconds if waits else 0)
        while True:
            for offering, restart in self._tries(offerings, extra):
                if self._shortages.allow(offering, 1) and (head := self._try(offering, restart, extra)):
                    return head
            stock = self._shortages.stock(offerings, ()).values()
            if self._clock.now() >= deadline or not any(s.worth_waiting for s in stock):
                return None
            self._clock.sleep(POLL_SECONDS)

    def _tries(
        self, offerings: Sequence[Offering], extra: Mapping[str, str]
    ) -> Iterable[tuple[Offering, tuple[str, ...]]]:
        """A stopped head first, in whatever zone: its disk holds the user's files."""
        for offering in offerings if self._cached else ():
            wanted = {**launch_tags(self._cluster_name, offering, "", tags.HEAD), **extra}
            for id in restartable(self._fleet.all(), offering, wanted)[:1]:
                yield offering, (id,)
        yield from ((offering, ()) for offering in offerings)

    def _try(self, offering: Offering, restart: tuple[str, ...], extra: Mapping[str, str]) -> Instance | None:
        token = self._runtime.new_token()
        all_tags = {**launch_tags(self._cluster_name, offering, token, tags.HEAD), **extra}
        request = LaunchRequest(offering, 1, True, token, all_tags, restart)
        answer = send(self._fleet.backend(offering.site), request, self._clock)
        if not answer.settled:
            raise NoHead(
                f"The cloud gave no answer for {offering} ({answer.refusal}), so the head may exist. "
                "Run `ray up` again to use it, or `ray down` to remove it."
            )
        refusal = answer.refusal
        if answer.instances:
            self._fleet.add(answer.instances)
            self._leave_line()
            self._line = answer.instances[0] if offering.queues else None
            head = self._watch(answer.instances[0], patience(offering))
            if head.state is State.RUNNING:
                self._line = None
                self._say(f"The head is {head.id}: {offering}.")
                return head
            refusal = head.refusal or _ENDED
            if refusal.verdict.cause is not Cause.QUEUE:
                self._leave_line()
        if refusal:
            self._say(f"No head as {offering}: {refusal.verdict.cause.value}, {refusal}")
            self._causes[str(offering)] = f"{refusal.verdict.cause.value}, {refusal}"
            if not restart:
                self._shortages.record(offering, refusal)
        return None

    def _watch(self, head: Instance, seconds: float) -> Instance:
        """Until it runs, ends, cannot start, or has been in line for `seconds`."""
        began = self._clock.now()
        while head.state in (State.QUEUED, State.PENDING):
            waited = self._clock.now() - began
            if head.refusal and (head.refusal.verdict.cause is not Cause.QUEUE or waited >= seconds):
                break
            if head.state is State.PENDING and self._line is None and waited > SETTLE_SECONDS:
                return replace(head, state=State.RUNNING)  # Ray's updater waits on, with its own deadline
            self._clock.sleep(POLL_SECONDS / 2)
            self._fleet.refresh([head.site], patient=True)
            head = self._fleet.get(head.id) or head
        return head

    def _leave_line(self) -> None:
        line, self._line = self._line, None
        if line:
            try:
                self._fleet.backend(line.site).terminate([line.id])
            except CloudError as error:
                raise NoHead(f"Could not cancel {line.id} ({error}). Run `ray down` to remove it.") from None
            self._fleet.mark_ended([line.id])
