"""Finds how many requests a backend runs at once, from its reports or its first-token times."""

import math

_MIN_REPORTS = 3
# Above this, the next request may be waiting for cache, since one can need a quarter of it.
_MAX_KV_USAGE = 0.7
_FIRST_WINDOW = 16
# What a step overshoots waits in the engine, ahead of more urgent requests.
_FIRST_PROBE_SHARE, _PROBE_SHARE = 0.5, 0.1
# Without metrics, a first token this late, and this many times later than the quickest, was queued.
_LATE_S, _LATE_FACTOR = 0.25, 4
# A request's fixed cost is about that of this many prompt tokens.
_FIXED_TOKENS = 500
_JUDGE_EVERY_S = 0.25


class Slots:
    def __init__(self) -> None:
        self.limit: int | None = None
        """Its fixed number of slots, once requests have been seen waiting behind a full batch."""
        self.window = _FIRST_WINDOW
        """How many requests it can be given without queueing any, for whatever reason."""
        self.is_holding_back = False
        """Set when the window keeps a request in the proxy. Only then does it need to grow."""
        self._peak_running = self._num_full_reports = self._queueing_at = 0
        self._has_queued = False
        self._quickest_token_s = math.inf
        self._judged_at = -math.inf

    def take_report(
        self,
        num_running: int,
        num_waiting: int,
        kv_usage: float | None,
        is_prefilling: bool = False,
    ) -> None:
        if num_running > self._peak_running:
            self.limit, self._peak_running, self._num_full_reports = None, num_running, 0
        # Requests also wait for cache and behind a long prefill, which says nothing about slots.
        is_full = num_running == self._peak_running > 0 and (kv_usage or 0) < _MAX_KV_USAGE
        self._num_full_reports = (
            self._num_full_reports + (not is_prefilling) if is_full and num_waiting else 0
        )
        if self._num_full_reports >= _MIN_REPORTS:
            self.limit = num_running
        self._fit_window(num_running, num_waiting)

    def note_first_token(self, waited_s: float, tokens: int, num_decoding: int, now: float) -> None:
        """Judges from a first token's delay whether it was queued, on a backend with no metrics."""
        token_s = waited_s / (tokens + _FIXED_TOKENS)
        self._quickest_token_s = min(self._quickest_token_s, token_s)
        if now - self._judged_at >= _JUDGE_EVERY_S:
            self._judged_at = now
            was_queued = waited_s > _LATE_S and token_s > _LATE_FACTOR * self._quickest_token_s
            self.take_report(num_decoding, int(was_queued), None)

    def _fit_window(self, num_running: int, num_waiting: int) -> None:
        """Shrinks the window to the batch while a queue lasts, and grows it while none does."""
        queueing_at, self._queueing_at = self._queueing_at, num_running if num_waiting else 0
        if num_waiting and queueing_at:
            self.window, self._has_queued = max(queueing_at, num_running), True
        elif not num_waiting and self.is_holding_back and num_running and not self.limit:
            share = _PROBE_SHARE if self._has_queued else _FIRST_PROBE_SHARE
            self.window += math.ceil(share * self.window)
        self.window = min(self.window, self.limit or self.window)
        self.is_holding_back = False
