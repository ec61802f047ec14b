"""Slurm-like queues over the Ledger: a launch is never refused for want of room, it is queued."""

from dataclasses import dataclass

from ray_fallback_provider.config.scenario_values import Partition
from ray_fallback_provider.simulation.ledger import Ledger, Machine, Size, Where


@dataclass(eq=False)
class QueuedJob:
    """Machines that start together. They enter the Ledger only then."""

    machines: list[Machine]
    places: list[Where]  # it starts in the first that has room
    gpus: float  # of each
    seconds: float | None = None  # its own time limit
    size: Size | None = None  # in a cloud's queue, what each takes of a quota


class FakeQueues:
    """A partition has the room that `slurm.partitions` gives it. `capacity` can narrow that for a time."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._gpus: dict[str, float] = {}  # by machine id
        self.line: list[QueuedJob] = []

    @property
    def waiting(self) -> list[Machine]:
        return [machine for job in self.line for machine in job.machines]

    def rejects(self, where: Where, gpus: float) -> str | None:
        """Why `sbatch` would fail at once."""
        if not self._ledger.scenario.partitions:
            return None
        partition = self._partition(where)
        if partition is None:
            return "invalid partition specified"
        if partition.state in ("drain", "inactive"):
            return "Required partition not available (inactive or drain)"
        return "Requested node configuration is not available" if gpus > partition.gpus else None

    def has_room(self, where: Where, gpus: float, count: int, size: Size | None = None) -> bool:
        room, _ = self._ledger.room(where, size=size)
        if room is not None and room < count:
            return False
        if size:  # a cloud's queue, which has no partitions
            return True
        partition = self._partition(where)
        if partition is None:
            return not self._ledger.scenario.partitions
        if partition.busy or partition.state != "up":
            return False
        if not gpus:
            return True
        here = (
            m for m in self._ledger.live() if (m.where.region, m.where.zone) == (where.region, where.zone)
        )
        used = sum(self._gpus.get(machine.id, 0) for machine in here)
        return count <= min(partition.nodes, (partition.nodes * partition.gpus - used) // gpus)

    def tick(self) -> None:
        for job in list(self.line):
            free = (
                where for where in job.places if self.has_room(where, job.gpus, len(job.machines), job.size)
            )
            if where := next(free, None):
                self.line.remove(job)
                for machine in job.machines:
                    self._gpus[machine.id] = job.gpus
                    machine.where, machine.size = where, job.size or machine.size
                    self._ledger.add(machine)
                    self._limit_time(machine, job.seconds)

    def cancel(self, machine: Machine) -> None:
        machine.state = "gone"
        for job in self.line:
            job.machines = [other for other in job.machines if other is not machine]
        self.line = [job for job in self.line if job.machines]

    def _limit_time(self, machine: Machine, seconds: float | None) -> None:
        partition = self._partition(machine.where)
        longest = partition.max_minutes * 60 if partition and partition.max_minutes else None
        if (limits := [limit for limit in (seconds, longest) if limit]) and machine.ends_at is None:
            machine.ends_at = machine.started_at + min(limits)

    def _partition(self, where: Where) -> Partition | None:
        return self._ledger.scenario.partitions.get(where.zone or "")
