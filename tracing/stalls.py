"""Finds the gaps that stand out in an answer, and who caused each."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import Literal, NamedTuple

from tracing.timeline import Timeline, clip, total_ms

MAX_STALLS = 5
_TIMES_THE_MEDIAN = 3

Cause = Literal["backend", "client", "proxy", "held_back", "resumed"]


class Stall(NamedTuple):
    start: float
    end: float
    gap_index: int
    cause: Cause


def worst_stalls(timeline: Timeline, min_ms: float) -> list[Stall]:
    """The longest gaps of at least `min_ms` that are also well above the answer's median gap."""
    gaps_us = timeline.gaps_us
    if max(gaps_us, default=0) < min_ms * 1000:
        return []
    usual_us = median_low(gaps_us) if len(gaps_us) > 1 else 0
    threshold_us = max(min_ms * 1000, _TIMES_THE_MEDIAN * usual_us)
    intervals = (pair for times in timeline.answer.token_times.values() for pair in pairwise(times))
    long_gaps = [
        (gap_us, index, interval)
        for index, (gap_us, interval) in enumerate(zip(gaps_us, intervals, strict=True))
        if gap_us >= threshold_us
    ]
    return sorted(
        Stall(start, end, index, _cause(timeline, start, end))
        for _, index, (start, end) in heapq.nlargest(MAX_STALLS, long_gaps)
    )


def _cause(timeline: Timeline, start: float, end: float) -> Cause:
    if any(start <= each.at < end for each in timeline.breaks):
        return "resumed"
    half_ms = (end - start) * 1000 / 2
    if total_ms(clip(timeline.client_waits, start, end)) > half_ms:
        return "client"
    if total_ms(clip(timeline.loop_lags, start, end)) > half_ms:
        return "proxy"
    if any(_ran_through(events, start, end) for events in timeline.neighbours):
        return "held_back"  # by a tool-call parser, say: an engine's stall stops every stream
    return "backend"


def _ran_through(events: Sequence[float], start: float, end: float) -> bool:
    within = events[bisect_left(events, start) : bisect_left(events, end)]
    gaps = [later - earlier for earlier, later in pairwise([start, *within, end])]
    return max(gaps) < (end - start) / 2
