"""Whether a job would start at once. `sbatch --test-only` is no forecast, so this counts free hosts."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ray_fallback_provider.backends.errors import CloudError
from ray_fallback_provider.backends.slurm.bootstrap import shape_in
from ray_fallback_provider.backends.slurm.jobs import Job
from ray_fallback_provider.backends.slurm.partitions import Host, Partition, list_hosts, list_partitions
from ray_fallback_provider.backends.slurm.submission import SHARES_HOSTS
from ray_fallback_provider.clock import Clock
from ray_fallback_provider.config import tags
from ray_fallback_provider.config.offerings import Offering

logger = logging.getLogger(__name__)

HOSTS_SECONDS = 10
PARTITIONS_SECONDS = 300
PROMISE_SECONDS = 60
DOUBT_SECONDS = 900


class Room:
    """Free hosts may be spoken for, by jobs ahead of ours or by limits that `sinfo` does not show.

    So a queue that looked free, and then kept our job waiting, is not believed again for a while.
    Otherwise two such queues would pass a job back and forth, and it would never reach the front of either.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._answers: dict[Callable[[], Any], tuple[float, Any]] = {}
        self._promised_at: dict[tuple[str, str], float] = {}  # by pool and node type
        self._waiting: dict[tuple[str, str], int] = {}  # the smallest job that waits now
        self._doubted: dict[int, tuple[tuple[str, str], int, float]] = {}  # by job: queue, size, until

    def partitions(self) -> dict[str, Partition]:
        return self._ask(list_partitions, PARTITIONS_SECONDS)

    def hosts(self) -> list[Host]:
        return self._ask(list_hosts, HOSTS_SECONDS)

    def note(self, listed: Sequence[Job]) -> None:
        now, waiting = self._clock.now(), dict[tuple[str, str], int]()
        doubted = {job_id: doubt for job_id, doubt in self._doubted.items() if doubt[2] > now}
        for job in listed:
            queue = (job.tags.get(tags.POOL, ""), job.tags.get(tags.NODE_TYPE, ""))
            if job.waiting:
                waiting[queue] = min(job.size, waiting.get(queue, job.size))
                if (
                    job.id in doubted
                    or now < self._promised_at.get(queue, -PROMISE_SECONDS) + PROMISE_SECONDS
                ):
                    doubted[job.id] = (queue, job.size, now + DOUBT_SECONDS)
            elif job.hosts:
                doubted.pop(job.id, None)
        self._waiting, self._doubted = waiting, doubted

    def has(self, offering: Offering, count: int) -> bool:
        queue, now = (offering.pool.name, offering.node_type), self._clock.now()
        doubted = any(q == queue and size <= count and now < end for q, size, end in self._doubted.values())
        if doubted or self._waiting.get(queue, count + 1) <= count or self._free(offering) < count:
            return False
        self._promised_at[queue] = now
        return True

    def _free(self, offering: Offering) -> int:
        try:
            partition, hosts = self.partitions().get(offering.zone), self.hosts()
        except CloudError as error:
            logger.warning("Cannot see whether Slurm has room: %s", error)
            return 0
        if not partition:
            return 0
        flags = offering.group.node_config["sbatch"]
        shape, constraint = shape_in(flags, partition), str(flags.get("constraint", ""))
        rooms = [
            host.room(shape) for host in hosts if host.partition == offering.zone and host.meets(constraint)
        ]
        return sum(rooms) if offering.place.settings.get(SHARES_HOSTS) else sum(map(bool, rooms))

    def _ask(self, question: Callable[[], Any], seconds: float) -> Any:
        """A failure is remembered too, or each offering would wait for a dead controller in turn."""
        with self._lock:
            until, answer = self._answers.get(question, (0, None))
            if answer is None or self._clock.now() >= until:
                try:
                    answer = question()
                except CloudError as error:
                    answer, seconds = error, HOSTS_SECONDS
                self._answers[question] = (self._clock.now() + seconds, answer)
        if isinstance(answer, CloudError):
            raise CloudError(answer.refusal)
        return answer
