"""The timelines of ended requests, kept in bounded memory so that they can be looked up."""

from collections import deque
from collections.abc import Iterator

from tracing.misses import Result
from tracing.timeline import Timeline

_MIB = 2**20
# What a timeline holds on to, as measured with tracemalloc and rounded up.
_TIMELINE_BYTES = 6000
_EVENT_BYTES = 52
_NEIGHBOUR_EVENT_BYTES = 8
_INTERVAL_BYTES = 120
_PROMPT_TOKENS_PER_BYTE = 10  # for the hashes of its prefixes


class _Shelf:
    """Drops its oldest timelines to stay within its size, but always keeps the newest."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.entries: deque[tuple[int, Timeline, int]] = deque()
        self._size_bytes = 0

    def add(self, trace_id: int, timeline: Timeline) -> None:
        size_bytes = (
            _TIMELINE_BYTES
            + (timeline.estimated_prompt_tokens or 0) // _PROMPT_TOKENS_PER_BYTE
            + _EVENT_BYTES * len(timeline.gaps_us)
            + _NEIGHBOUR_EVENT_BYTES * sum(map(len, timeline.neighbours))
            + _INTERVAL_BYTES * (len(timeline.loop_lags) + len(timeline.client_waits))
        )
        self._size_bytes += size_bytes
        while self._size_bytes > self.max_bytes and self.entries:
            self._size_bytes -= self.entries.popleft()[2]
        self.entries.append((trace_id, timeline, size_bytes))


class KeptTimelines:
    """The kept timelines, with room for each kind of result so that one cannot push out another."""

    def __init__(self) -> None:
        self._shelves = {
            Result.GOOD: _Shelf(8 * _MIB),
            Result.SLOW: _Shelf(32 * _MIB),
            Result.FAILED: _Shelf(16 * _MIB),
            Result.REFUSED: _Shelf(4 * _MIB),
            Result.CLIENT: _Shelf(4 * _MIB),
        }

    def add(self, trace_id: int, timeline: Timeline, result: Result) -> None:
        self._shelves[result].add(trace_id, timeline)

    def __iter__(self) -> Iterator[tuple[int, Timeline]]:
        """Each timeline with its trace id, which it holds itself only if it was exported."""
        return (entry[:2] for shelf in self._shelves.values() for entry in shelf.entries)
