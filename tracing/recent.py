"""The last few minutes of traffic, in bounded memory."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import random

from msgspec import Struct

from tracing.judge import Grade, missed_target, overdue_target
from tracing.phases import Miss, miss_of
from tracing.records import Record
from tracing.timeline import Outcome

BUCKET_S = 5
NUM_BUCKETS = 120
NO_CLASS = "none"
CALLS_KEPT_S = 120
"""How long a call counts toward its backend's figures."""
_MAX_CALLS = 64
_MAX_SAMPLES = 200
_MAX_KINDS_OF_MISS = 200
# Each grade has memory of its own, so that one cannot push out another.
_KEPT_MIB = {Grade.GOOD: 8, Grade.SLOW: 32, Grade.FAILED: 16, Grade.REFUSED: 4, Grade.CLIENT: 4}
# What a record holds on to, as measured with tracemalloc and rounded up.
_RECORD_BYTES, _GAP_BYTES = 3000, 44

Sample = tuple[float | None, float | None, float | None, float | None]
"""A request's TTFT and TPOT, and then its targets for them."""


@dataclass(slots=True)
class Tally:
    """One class in one bucket of time."""

    num_requests: int = 0
    """The number of requests, without those that the good share leaves out."""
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


class SeenRequest(Struct, frozen=True):
    """A request that can be looked up. A record has its trace id only if that was exported."""

    record: Record
    trace_id: int
    arrived_unix_ms: int
    is_running: bool = False


class Recent:
    def __init__(self) -> None:
        self.buckets: deque[tuple[int, defaultdict[str, Tally]]] = deque(maxlen=NUM_BUCKETS)
        self.calls: defaultdict[str, deque[CallSample]] = defaultdict(
            lambda: deque(maxlen=_MAX_CALLS)
        )
        """The last calls to each backend."""
        self._kept: dict[Grade, deque[SeenRequest]] = {grade: deque() for grade in Grade}
        self._kept_bytes = dict.fromkeys(Grade, 0)

    @property
    def requests(self) -> Iterator[SeenRequest]:
        return (each for kept in self._kept.values() for each in kept)

    def add(self, seen: SeenRequest, grade: Grade, ended_at: float, runs_model: bool) -> None:
        record, kept = seen.record, self._kept[grade]
        self._kept_bytes[grade] += _RECORD_BYTES + _GAP_BYTES * record.num_gaps
        while self._kept_bytes[grade] > _KEPT_MIB[grade] << 20 and kept:
            self._kept_bytes[grade] -= _RECORD_BYTES + _GAP_BYTES * kept.popleft().record.num_gaps
        kept.append(seen)
        if not self.buckets or self.buckets[-1][0] < ended_at // BUCKET_S:
            self._start_bucket(ended_at)
        if grade is not Grade.CLIENT:
            _count(record, self.buckets[-1][1][record.class_name or NO_CLASS])
            if runs_model:
                self._note_calls(record, ended_at)

    def _start_bucket(self, now: float) -> None:
        self.buckets.append((int(now // BUCKET_S), defaultdict(Tally)))
        for name, calls in list(self.calls.items()):
            if now - calls[-1].ended_at > CALLS_KEPT_S:
                del self.calls[name]

    def _note_calls(self, record: Record, ended_at: float) -> None:
        """Notes each call under its backend. A failed one counts even if a retry went well."""
        first_ms = record.ttft_ms
        for attempt in record.attempts:
            for leg in attempt.legs:
                ttft_ms = tpot_ms = None
                if leg.stage == "prefill":
                    ttft_ms = None if leg.error else leg.ended_ms - leg.dispatched_ms
                elif first_ms is not None and leg.dispatched_ms <= first_ms:
                    ttft_ms = first_ms - leg.dispatched_ms if first_ms <= leg.ended_ms else None
                    tpot_ms = record.tpot_ms if attempt is record.attempts[-1] else None
                has_failed = leg.error not in (None, Outcome.CLIENT_LEFT)
                is_good = record.good and not has_failed
                self.calls[leg.backend].append(
                    CallSample(ended_at, has_failed, is_good, ttft_ms, tpot_ms)
                )


def _count(record: Record, tally: Tally) -> None:
    tally.num_requests += 1
    if record.good:
        tally.num_good += 1
    else:
        target = missed_target(record) if record.outcome is Outcome.OK else None
        if record.outcome is Outcome.CLIENT_LEFT:
            target, tally.num_given_up = overdue_target(record), tally.num_given_up + 1
        # Past the cap it is the tenants that go unnamed, as a gateway can send any number.
        is_named = len(tally.misses) < _MAX_KINDS_OF_MISS
        tally.misses[record.tenant if is_named else None, miss_of(record, target)] += 1
    sample = record.ttft_ms, record.tpot_ms, record.ttft_target_ms, record.tpot_target_ms
    if len(tally.samples) < _MAX_SAMPLES:
        tally.samples.append(sample)
    elif (place := int(random() * tally.num_requests)) < _MAX_SAMPLES:
        tally.samples[place] = sample
