"""How much more a backend is asked to do than it does."""

from policies.predict.busy_share import BusyShare

_MEMORY_S = 15.0
# A backend that starts nothing is stuck, which says little about how many more it would take.
_MAX_OVERLOAD = 10.0


class OfferedLoad:
    def __init__(self) -> None:
        self._started_per_s, self._unserved_per_s = BusyShare(), BusyShare()
        self._num_queued = 0

    def note_sent(self, num_requests: float, now: float) -> None:
        self._started_per_s.add(num_requests, now, _MEMORY_S)

    def note_unserved(self, num_requests: float, now: float) -> None:
        """Counts its share of what waits or was refused. A wait that ends is taken off again."""
        self._unserved_per_s.add(num_requests, now, _MEMORY_S)

    def note_engine_queue(self, num_queued: int, now: float) -> None:
        """Whatever the engine's queue grew by was sent, but has not started."""
        growth, self._num_queued = num_queued - self._num_queued, num_queued
        self.note_sent(-growth, now)
        self.note_unserved(growth, now)

    def overload(self, now: float) -> float:
        """The rate of the requests that are offered, over the rate of those that start."""
        # A few waits on a quiet backend are no rate.
        started = max(self._started_per_s.at(now), 1 / _MEMORY_S)
        return min(1 + max(0.0, self._unserved_per_s.at(now)) / started, _MAX_OVERLOAD)
