"""Background jobs on a fake clock. They take turns, so that a run with threads repeats exactly."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from ray_fallback_provider.clock import Clock, FakeClock

_STUCK_SECONDS = 240  # of real time


class Killed(BaseException):
    """Unwinds the code of a process that has died."""


@dataclass(eq=False)
class Process:
    """A simulated process. The jobs of a dead one never run another line, not even a `finally`."""

    alive: bool = True


@dataclass(eq=False)
class _Job:
    process: Process
    unstarted: threading.Thread | None = None
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    outlives: bool = False


class WorldClock(Clock):
    """The time of the world outside the head: it moves with `clock`, but ignores that clock's jumps."""

    def __init__(self, clock: FakeClock) -> None:
        self._clock = clock
        self.advance = clock.advance

    def now(self) -> float:
        return self._clock.monotonic()

    def sleep(self, seconds: float) -> None:
        self._clock.sleep(seconds)


class TurnClock(FakeClock):
    """A fake clock that runs jobs, each on a thread. Time moves only while every job sleeps.

    One job runs at a time, in a fixed order. With `together`, a job starts as soon as it is spawned, and
    those that wake at one moment run at once, so that they can race.
    """

    def __init__(self, together: bool = False) -> None:
        super().__init__()
        self.world = WorldClock(self)
        self.failures: list[Exception] = []  # what jobs raised
        self._together = together
        self._due: list[tuple[float, int, _Job]] = []
        self._order = itertools.count()
        self._asleep: dict[_Job, None] = {}
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._awake = 0
        self._changed = threading.Condition()
        self._local = threading.local()
        self._closed = False

    def spawn(self, process: Process, function: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        job = _Job(process)
        job.unstarted = threading.Thread(target=self._work, args=(job, function, future), daemon=True)
        with self._changed:
            if self._together and process.alive and not self._closed:
                self._release(job)
            else:
                heapq.heappush(self._due, (self.monotonic(), next(self._order), job))
        return future

    @property
    def next_turn(self) -> float:
        """Seconds until a job next starts or wakes; infinite if there is none."""
        return self._due[0][0] - self.monotonic() if self._due else math.inf

    @property
    def in_job(self) -> bool:
        return hasattr(self._local, "job")

    def sleep(self, seconds: float) -> None:
        if not self.in_job:
            self.advance(seconds)
        elif not self._pause(self._local.job, seconds):
            raise Killed

    def sleep_for_caller(self, seconds: float) -> None:
        """Sleep on a server's thread, while the job that called it waits on the socket."""
        if self.in_job or not self._awake:
            self.sleep(seconds)
        else:
            self._pause(_Job(Process()), seconds)

    def wait(self, future: "Future[Any]", seconds: float) -> None:
        """Call it outside any job. The jobs take their turns meanwhile."""
        end = self.monotonic() + seconds
        while True:
            self.start_due()
            self.run_for(0)
            if future.done() or self.monotonic() >= end:
                return
            self.run_for(min(end, self._due[0][0] if self._due else end) - self.monotonic())

    @contextmanager
    def on_the_wire(self) -> Iterator[None]:
        """A request that has left the machine reaches the cloud even if its sender dies meanwhile."""
        job = self._local.job if self.in_job else None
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
        self.run_for(moment - self.now())

    def run_for(self, seconds: float) -> None:
        """Run the jobs that fall due. With `together`, those due at the very end wait for `start_due`."""
        end = self.monotonic() + seconds
        with self._changed:
            self._wait_for_quiet()
            while self._due and (at := self._due[0][0]) <= max(end, self.monotonic()):
                if self._together and at == end:
                    break
                self.advance(max(0.0, at - self.monotonic()))
                if self._together:
                    self.start_due()
                else:
                    self._start_next()
                self._wait_for_quiet()
        self.advance(max(0.0, end - self.monotonic()))

    def start_due(self) -> None:
        """With `together`, let the jobs that are due run alongside whatever the caller does next."""
        with self._changed:
            while self._together and self._due and self._due[0][0] <= self.monotonic():
                self._start_next()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._wait_for_quiet()
            while self._asleep:
                self._release(next(iter(self._asleep)))
                self._wait_for_quiet()
            self._due.clear()
        for thread in list(self._threads):
            thread.join(_STUCK_SECONDS)

    def _start_next(self) -> None:
        job = heapq.heappop(self._due)[2]
        if job.process.alive or job.outlives:
            self._release(job)

    def _release(self, job: _Job) -> None:
        self._awake += 1
        thread, job.unstarted = job.unstarted, None
        if thread:
            self._threads.add(thread)
            thread.start()
        else:
            del self._asleep[job]
            job.turn.release()

    def _pause(self, job: _Job, seconds: float) -> bool:
        """Whether the job may go on afterwards."""
        with self._changed:
            if self._closed:
                return False
            heapq.heappush(self._due, (self.monotonic() + seconds, next(self._order), job))
            self._asleep[job] = None
            self._rest()
        job.turn.acquire()
        return not self._closed

    def _rest(self) -> None:
        self._awake -= 1
        self._changed.notify()

    def _wait_for_quiet(self) -> None:
        if not self._changed.wait_for(lambda: self._awake <= 0, _STUCK_SECONDS):
            self._asleep.clear()
            self._awake = 0
            raise RuntimeError("a job is stuck, perhaps on a lock that another holds while it sleeps")

    def _work(self, job: _Job, function: Callable[[], Any], future: "Future[Any]") -> None:
        self._local.job = job
        try:
            future.set_result(function())
        except Killed:
            pass
        except Exception as error:
            if not self._closed:
                self.failures.append(error)
                future.set_exception(error)
        finally:
            with self._changed:
                self._rest()
