"""Chooses the records that carry a snapshot of the fleet."""

from collections.abc import Callable

from tracing.records import BackendRecord

_INTERVAL_S = 30.0
_GROWTH = 1.25


class FleetSnapshots:
    """Schedules the snapshots, often at first so that even a short run records what it learnt."""

    def __init__(self, take: Callable[[], list[BackendRecord]]) -> None:
        self._take = take
        self._num_records = 0
        self._due_number = self._due_at = 0.0

    def for_next_record(self, now: float) -> list[BackendRecord]:
        """The snapshot for the next record, which is empty unless one is due."""
        self._num_records += 1
        if self._num_records < self._due_number and now < self._due_at:
            return []
        self._due_number, self._due_at = self._num_records * _GROWTH, now + _INTERVAL_S
        return self._take()
