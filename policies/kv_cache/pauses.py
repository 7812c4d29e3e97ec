"""Learns how soon sessions come back, and so for how long an idle one is worth its cache room."""

from bisect import bisect_left
from itertools import pairwise

_PAUSES_S = [0.0, *(0.05 * 1.25**step for step in range(44))]
_MIN_TURNS = 6
_MEMORY_TURNS = 2000
_RENEW_EVERY = 4
# The price of keeping a whole cache for a second, in seconds of its backend's compute.
_ROOM_PRICE = 0.5


class Pauses:
    """The pauses that follow one kind of turn. Some turns are never followed by another."""

    def __init__(self) -> None:
        self._num_ended = 0.0
        self._num_returned = [0.0] * len(_PAUSES_S)
        self._num_events = 0
        self._keep_s: dict[float, float] = {}

    def note_end(self) -> None:
        self._num_ended += 1
        if self._num_ended > _MEMORY_TURNS:
            self._num_ended /= 2
            self._num_returned = [count / 2 for count in self._num_returned]
        self._note_event()

    def note_return(self, pause_s: float) -> None:
        if (step := max(1, bisect_left(_PAUSES_S, pause_s))) < len(_PAUSES_S):
            self._num_returned[step] += 1
            self._note_event()

    def keep_s(self, refill_s: float) -> float:
        """How long to keep an idle session, in a cache that takes `refill_s` to compute anew.

        It is the time at which the prefill that is saved exceeds the price of the room by most.
        It is 0 for traffic that seldom comes back soon, such as one-off requests and human chat.
        """
        if (key := float(f"{refill_s:.2g}")) not in self._keep_s:
            self._keep_s[key] = self._best_keep_s(key) if self._num_ended >= _MIN_TURNS else 0.0
        return self._keep_s[key]

    def _best_keep_s(self, refill_s: float) -> float:
        num_idle, gain, best_gain, best_s = self._num_ended, 0.0, 0.0, 0.0
        for (start_s, end_s), count in zip(
            pairwise(_PAUSES_S), self._num_returned[1:], strict=True
        ):
            gain += count * refill_s - _ROOM_PRICE * (num_idle - count / 2) * (end_s - start_s)
            if gain > best_gain:
                best_gain, best_s = gain, end_s
            if (num_idle := num_idle - count) <= 0:
                break
        return best_s

    def _note_event(self) -> None:
        self._num_events += 1
        if not self._num_events % _RENEW_EVERY:
            self._keep_s.clear()
