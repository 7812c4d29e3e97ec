"""The share of recent time that went on some kind of work."""

import math

_MEMORY_S = 30.0


class BusyShare:
    def __init__(self) -> None:
        self._share = self._at = 0.0

    def at(self, now: float) -> float:
        return self._share * math.exp((self._at - now) / _MEMORY_S)

    def add(self, work_s: float, now: float) -> None:
        self._share, self._at = self.at(now) + work_s / _MEMORY_S, now
