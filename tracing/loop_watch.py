"""Notices when the event loop runs late, so that the proxy's delay is not blamed on an engine."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import takewhile

from tracing.timeline import Interval, clip, total_ms

log = logging.getLogger("tokenlane")

_TICK_S = 0.025
_TIMEOUT_TICKS = 20
_MIN_LAG_S = 0.02
_BEHIND_S = 0.1
_WINDOW_S = 5.0
_SATURATED_SHARE = 0.2


@contextlib.asynccontextmanager
async def fair_timeout(limit_s: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time by which the event loop ran late does not count."""
    loop, num_left = asyncio.get_running_loop(), min(_TIMEOUT_TICKS, math.ceil(limit_s / _TICK_S))
    tick_s = limit_s / num_left
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal num_left, timer
        if (num_left := num_left - 1) > 0:
            timer = loop.call_later(tick_s, tick)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(tick_s, tick)
        try:
            yield
        finally:
            timer.cancel()


class LoopWatch:
    """Measures the loop's lag with a timer, which runs only while there are requests."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lags: deque[Interval] = deque(maxlen=1000)
        self._timer: asyncio.TimerHandle | None = None
        self._num_requests = 0
        self.total_lag_s = 0.0
        self.is_saturated = False

    def enter(self) -> None:
        self._num_requests += 1
        if self._timer is None:
            self._schedule()

    def leave(self) -> None:
        self._num_requests -= 1

    def is_behind(self) -> bool:
        """Whether the loop is saturated, or is well behind at this moment."""
        is_overdue = self._timer is not None and self._clock() - self._due_at > _BEHIND_S
        return is_overdue or self.is_saturated

    def lags_between(self, start: float, end: float) -> list[Interval]:
        if not self._lags or self._lags[-1][1] <= start:
            return []
        return clip(list(takewhile(lambda lag: lag[1] > start, reversed(self._lags))), start, end)

    def lag_s(self, start: float, end: float) -> float:
        """The loop's lag between two moments, including that of a tick that is overdue now."""
        overdue_s = end - self._due_at if self._timer else 0.0
        lag_s = total_ms(self.lags_between(start, end)) / 1000
        return lag_s + (overdue_s if overdue_s >= _MIN_LAG_S else 0.0)

    def _schedule(self) -> None:
        self._due_at = self._clock() + _TICK_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        now, self._timer = self._clock(), None
        if is_late := now - self._due_at >= _MIN_LAG_S:
            self._lags.append((self._due_at, now))
            self.total_lag_s += now - self._due_at
        if is_late or self.is_saturated:
            self._judge(self.lag_s(now - _WINDOW_S, now) / _WINDOW_S)
        if self._num_requests or self.is_saturated:
            self._schedule()

    def _judge(self, late_share: float) -> None:
        if not self.is_saturated and late_share > _SATURATED_SHARE:
            self.is_saturated = True
            log.warning("the proxy is saturated: it is short of CPU, and adds latency itself")
        elif self.is_saturated and late_share < _SATURATED_SHARE / 4:
            self.is_saturated = False
            log.info("the proxy is no longer saturated")
