"""Notices when the event loop runs late, so that the proxy's delay is not blamed on an engine."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import takewhile

from tracing.timeline import Interval, clip

_TICK_S = 0.025
_MIN_LAG_S = 0.02


class LoopWatch:
    """Ticks only while there are requests, so an idle proxy sleeps."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lags: deque[Interval] = deque(maxlen=1000)
        self._timer: asyncio.TimerHandle | None = None
        self._num_requests = 0
        self.total_lag_s = 0.0

    def enter(self) -> None:
        self._num_requests += 1
        if self._timer is None:
            self._schedule()

    def leave(self) -> None:
        self._num_requests -= 1

    def lags_between(self, start: float, end: float) -> list[Interval]:
        return clip(list(takewhile(lambda lag: lag[1] > start, reversed(self._lags))), start, end)

    def _schedule(self) -> None:
        self._due_at = self._clock() + _TICK_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        now, self._timer = self._clock(), None
        if now - self._due_at >= _MIN_LAG_S:
            self._lags.append((self._due_at, now))
            self.total_lag_s += now - self._due_at
        if self._num_requests:
            self._schedule()
