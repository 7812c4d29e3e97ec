"""The last few minutes of traffic, in bounded memory."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from random import random

from msgspec import Struct

from tracing.kept import KeptTimelines
from tracing.misses import Miss, Result, miss_of, overdue_target
from tracing.timeline import Outcome, Timeline

BUCKET_S = 5
NUM_BUCKETS = 120
NO_CLASS = "none"
CALLS_KEPT_S = 120
"""How long a call counts toward its backend's figures."""
_MAX_CALLS = 64
_MAX_SAMPLES = 200
_MAX_KINDS_OF_MISS = 200

Sample = tuple[float | None, float | None, float | None, float | None]
"""A request's TTFT and TPOT, and then its targets for them."""


@dataclass(slots=True)
class Tally:
    """One class in one bucket of time."""

    num_requests: int = 0
    """The number of requests, without those whose client left or sent a bad request."""
    num_good: int = 0
    num_given_up: int = 0
    """Requests whose client left when they were already past a target."""
    samples: list[Sample] = field(default_factory=list)
    """An even sample of the requests."""
    misses: Counter[tuple[str | None, Miss]] = field(default_factory=Counter)
    """The number of misses, by tenant and kind."""


class CallSample(Struct, frozen=True):
    """How one call to a backend went."""

    ended_at: float
    has_failed: bool
    is_good: bool
    ttft_ms: float | None
    """The TTFT from dispatch, which leaves out the proxy's queue."""
    tpot_ms: float | None


class Recent:
    def __init__(self) -> None:
        self.timelines = KeptTimelines()
        self.buckets: deque[tuple[int, defaultdict[str, Tally]]] = deque(maxlen=NUM_BUCKETS)
        self.calls: defaultdict[str, deque[CallSample]] = defaultdict(
            lambda: deque(maxlen=_MAX_CALLS)
        )
        """The last calls to each backend."""

    def add(self, trace_id: int, timeline: Timeline, result: Result) -> None:
        self.timelines.add(trace_id, timeline, result)
        if result is not Result.CLIENT:
            self._count(timeline)
            self._note_calls(timeline)
        elif timeline.outcome is Outcome.CLIENT_LEFT and timeline.class_name:
            is_overdue = overdue_target(timeline, timeline.ended_at) is not None
            self._tally_for(timeline).num_given_up += is_overdue

    def _tally_for(self, timeline: Timeline) -> Tally:
        bucket = int(timeline.ended_at // BUCKET_S)
        if not self.buckets or self.buckets[-1][0] < bucket:
            self.buckets.append((bucket, defaultdict(Tally)))
            for name, calls in list(self.calls.items()):
                if timeline.ended_at - calls[-1].ended_at > CALLS_KEPT_S:
                    del self.calls[name]
        return self.buckets[-1][1][timeline.class_name or NO_CLASS]

    def _count(self, timeline: Timeline) -> None:
        tally = self._tally_for(timeline)
        tally.num_requests += 1
        if timeline.is_good:
            tally.num_good += 1
        else:
            miss = miss_of(timeline)
            # Past the cap it is the tenants that go unnamed, as a gateway can send any number.
            is_named = len(tally.misses) < _MAX_KINDS_OF_MISS
            tally.misses[timeline.tenant if is_named else None, miss] += 1
        sample = (
            timeline.ttft_ms,
            timeline.tpot_ms,
            timeline.ttft_target_ms,
            timeline.tpot_target_ms,
        )
        if len(tally.samples) < _MAX_SAMPLES:
            tally.samples.append(sample)
        elif (place := int(random() * tally.num_requests)) < _MAX_SAMPLES:
            tally.samples[place] = sample

    def _note_calls(self, timeline: Timeline) -> None:
        """Notes each call under its backend.

        A failed one counts even if a retry saved the request.
        """
        if timeline.operation is None:
            return
        first_token_at = timeline.first_token_at
        for attempt in timeline.attempts:
            for call in attempt.calls:
                ttft_ms = tpot_ms = None
                if call.stage == "prefill":
                    ttft_ms = None if call.error else (call.ended_at - call.dispatched_at) * 1000
                elif first_token_at is not None and call.dispatched_at <= first_token_at:
                    if first_token_at <= call.ended_at:
                        ttft_ms = (first_token_at - call.dispatched_at) * 1000
                    if attempt is timeline.attempts[-1]:
                        tpot_ms = timeline.tpot_ms
                has_failed = call.error is not None
                is_good = timeline.is_good and not has_failed
                self.calls[call.backend].append(
                    CallSample(timeline.ended_at, has_failed, is_good, ttft_ms, tpot_ms)
                )
