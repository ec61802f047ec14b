"""Keeps our calls inside a cloud's request buckets."""

import threading

from ray_fallback_provider.clock import Clock


class Bucket:
    """A token bucket. Callers are served in the order in which they came."""

    def __init__(self, size: float, per_second: float, clock: Clock) -> None:
        self._size = self._tokens = size
        self._per_second = per_second
        self._clock = clock
        self._counted_at = clock.now()
        self._lock = threading.Lock()

    def take(self, tokens: float = 1) -> None:
        with self._lock:
            now = self._clock.now()
            refilled = self._tokens + max(0.0, now - self._counted_at) * self._per_second
            self._tokens = min(self._size, refilled) - tokens
            self._counted_at = now
            wait = -self._tokens / self._per_second
        if wait > 0:
            self._clock.sleep(wait)
