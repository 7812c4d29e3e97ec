"""Estimates a profile's `request_ms` from the TTFTs in records.

That is a request's fixed overhead before it reaches the engine's queue. The proxy's cost model
misses it, because it learns mostly from running streams.
"""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from backends.simulated.profile import Profile
from tracing.records import Brief, LegRecord

_MIN_REQUESTS = 5


class Served(NamedTuple):
    """One request's time on one backend."""

    start_s: float
    end_s: float
    ttft_s: float | None
    prompt_tokens: int
    cached_tokens: int
    gap_s: float

    @classmethod
    def of(cls, record: Brief, leg: LegRecord) -> "Served":
        ttft_ms = record.ttft_ms if leg.stage == "whole" and not leg.error else None
        cached = record.cached_tokens
        return cls(
            record.arrived_s + leg.dispatched_ms / 1000,
            record.arrived_s + leg.ended_ms / 1000,
            ttft_ms and (ttft_ms - leg.dispatched_ms) / 1000,
            record.prompt_tokens or 0,
            leg.predicted_cached_tokens if cached is None else cached,
            (record.median_gap_ms or 0) / 1000,
        )


def request_ms(profile: Profile, served: Iterable[Served]) -> float | None:
    """The median overhead of the requests that waited for no other prefill, or None if too few."""
    answering_until_s = prefilling_until_s = 0.0
    overheads_s = []
    for each in sorted(served, key=lambda each: each.start_s):
        if each.ttft_s and each.gap_s and each.start_s >= prefilling_until_s:
            overhead_s = each.ttft_s - profile.prefill_s(each.cached_tokens, each.prompt_tokens)
            if each.start_s < answering_until_s:  # it waited half a step, and shared the next
                overhead_s -= 1.5 * each.gap_s - profile.step_ms / 1000
            overheads_s.append(overhead_s)
        prefilled_s = each.start_s + each.ttft_s if each.ttft_s else each.end_s
        prefilling_until_s = max(prefilling_until_s, prefilled_s)
        answering_until_s = max(answering_until_s, each.end_s)
    return max(0, 1000 * median(overheads_s)) if len(overheads_s) >= _MIN_REQUESTS else None
