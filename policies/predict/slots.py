"""Finds the most requests that a backend runs at once, from its own reports."""

_MIN_REPORTS = 3
_MAX_KV_USAGE = 0.9


class Slots:
    """Requests also wait for cache and for prefills, but not only when the batch is at its peak."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._peak_running = self._num_full_reports = 0

    def take_report(self, num_running: int, num_waiting: int, kv_usage: float | None) -> None:
        if num_running > self._peak_running:
            self.limit, self._peak_running, self._num_full_reports = None, num_running, 0
        is_full = num_running == self._peak_running > 0 and (kv_usage or 0) < _MAX_KV_USAGE
        self._num_full_reports = self._num_full_reports + 1 if is_full and num_waiting else 0
        if self._num_full_reports >= _MIN_REPORTS:
            self.limit = num_running
