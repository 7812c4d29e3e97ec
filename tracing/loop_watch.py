"""Notices when the event loop runs late, so that the proxy's delay is not blamed on an engine."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import takewhile

from tracing.timeline import Interval, clip

_TICK_S = 0.025
_MIN_LAG_S = 0.02


class LoopWatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lags: deque[Interval] = deque(maxlen=1000)
        self.total_lag_s = 0.0

    def start(self) -> None:
        self._due_at = self._clock() + _TICK_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def stop(self) -> None:
        self._timer.cancel()

    def lags_between(self, start: float, end: float) -> list[Interval]:
        return clip(list(takewhile(lambda lag: lag[1] > start, reversed(self._lags))), start, end)

    def _tick(self) -> None:
        now = self._clock()
        if now - self._due_at >= _MIN_LAG_S:
            self._lags.append((self._due_at, now))
            self.total_lag_s += now - self._due_at
        self.start()
