"""The share of recent time that went on some kind of work."""

import math

_MEMORY_S = 30.0


class BusyShare:
    def __init__(self) -> None:
        self._share = self._at = 0.0
        self._memory_s = math.inf

    def at(self, now: float) -> float:
        return self._share * math.exp((self._at - now) / self._memory_s)

    def add(self, work_s: float, now: float, memory_s: float = _MEMORY_S) -> None:
        self._share, self._at = self.at(now) + work_s / memory_s, now
        self._memory_s = memory_s
