"""Background jobs that take turns on a fake clock, so that a run with threads repeats exactly."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray_fallback_provider.clock import FakeClock

_STUCK_SECONDS = 240  # of real time


class Killed(BaseException):
    """Unwinds the code of a process that has died."""


@dataclass(eq=False)
class Process:
    """Owns jobs. Those of a dead process never run another line, not even a `finally`."""

    alive: bool = True


@dataclass(eq=False)
class _Job:
    process: Process
    thread: threading.Thread | None = None
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    outlives: bool = False


class TurnClock(FakeClock):
    """Each job has a thread, but only one runs at a time. A job that sleeps holds up nobody else."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[Exception] = []  # what jobs raised
        self._due: list[tuple[float, int, _Job]] = []
        self._order = itertools.count()
        self._started: set[_Job] = set()
        self._running: _Job | None = None
        self._back = threading.Semaphore(0)
        self._closed = False

    def spawn(self, process: Process, function: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        job = _Job(process)
        job.thread = threading.Thread(target=self._work, args=(job, function, future), daemon=True)
        self._wake(job, self.now())
        return future

    @property
    def in_job(self) -> bool:
        return self._running is not None and self._running.thread is threading.current_thread()

    def sleep(self, seconds: float) -> None:
        job = self._running
        if job is None or not self.in_job:
            self.advance(seconds)
            return
        if not self._closed:
            self._wake(job, self.now() + seconds)
            self._back.release()
            job.turn.acquire()
        if self._closed:
            raise Killed

    @contextmanager
    def on_the_wire(self) -> Iterator[None]:
        """A request that has left the machine reaches the cloud even if its sender dies meanwhile."""
        job = self._running if self.in_job else None
        if job is None or job.outlives:
            yield
            return
        job.outlives = True
        try:
            yield
        finally:
            job.outlives = False
            if not job.process.alive:
                self.sleep(0)

    def run_until(self, moment: float) -> None:
        """Give every job that is due by then its turns, and move the clock there."""
        while self._due and self._due[0][0] <= max(moment, self.now()):
            at, _, job = heapq.heappop(self._due)
            if job.process.alive or job.outlives:
                self.advance(max(0.0, at - self.now()))
                self._give_turn(job)
        self.advance(max(0.0, moment - self.now()))

    def close(self) -> None:
        self._closed = True
        for job in list(self._started):
            self._give_turn(job)
        self._due.clear()

    def _wake(self, job: _Job, at: float) -> None:
        heapq.heappush(self._due, (at, next(self._order), job))

    def _give_turn(self, job: _Job) -> None:
        self._running = job
        if job in self._started:
            job.turn.release()
        elif job.thread:
            self._started.add(job)
            job.thread.start()
        if not self._back.acquire(timeout=_STUCK_SECONDS):
            self._started.clear()
            raise RuntimeError("a job is stuck, perhaps on a lock that another holds while it sleeps")
        self._running = None

    def _work(self, job: _Job, function: Callable[[], Any], future: "Future[Any]") -> None:
        try:
            future.set_result(function())
        except Killed:
            pass
        except Exception as error:
            if not self._closed:
                self.failures.append(error)
                future.set_exception(error)
        finally:
            self._started.discard(job)
            self._back.release()
