"""How much of the recent traffic is prefills long enough to endanger running answers."""

import math

# Both in TPOT targets.
_HARMLESS = 10
_MEMORY = 2000


class LongPrefills:
    def __init__(self) -> None:
        self._busy = self._at = 0.0
        self._memory_s = math.inf

    def busy_backends(self, now: float) -> float:
        """The mean number of backends that are past the harmless part of a prefill."""
        return self._busy * math.exp((self._at - now) / self._memory_s)

    def note(self, prefill_s: float, pace_s: float, now: float) -> None:
        if (excess_s := prefill_s - _HARMLESS * pace_s) > 0:
            self._busy, self._at = self.busy_backends(now), now
            self._memory_s = _MEMORY * pace_s
            self._busy += excess_s / self._memory_s
