"""The last few minutes of traffic, in bounded memory."""

from collections import deque
from dataclasses import dataclass, field
from random import randrange

from tracing.timeline import Timeline

BUCKET_S = 5
NUM_BUCKETS = 120
_MAX_SAMPLES = 200
_MAX_TIMELINES = 200
_MAX_EVENTS = 300_000


@dataclass(slots=True)
class Tally:
    """One class in one bucket of time."""

    num_requests: int = 0
    num_good: int = 0
    samples: list[tuple[float | None, float | None]] = field(default_factory=list)
    """TTFT and TPOT of an even sample of them."""


class Recent:
    def __init__(self) -> None:
        self.timelines: deque[tuple[int, Timeline]] = deque()
        """With serial numbers, oldest first."""
        self.buckets: deque[tuple[int, dict[str, Tally]]] = deque(maxlen=NUM_BUCKETS)
        self._serial = self._num_events = 0

    def add(self, timeline: Timeline) -> None:
        self._serial += 1
        self.timelines.append((self._serial, timeline))
        self._num_events += len(timeline.gaps_us)
        while len(self.timelines) > (_MAX_TIMELINES if self._num_events <= _MAX_EVENTS else 1):
            self._num_events -= len(self.timelines.popleft()[1].gaps_us)
        if timeline.class_name:
            self._count(timeline.class_name, timeline)

    def _count(self, class_name: str, timeline: Timeline) -> None:
        bucket = int(timeline.ended_at // BUCKET_S)
        if not self.buckets or self.buckets[-1][0] < bucket:
            self.buckets.append((bucket, {}))
        tallies = self.buckets[-1][1]
        tally = tallies.get(class_name) or tallies.setdefault(class_name, Tally())
        tally.num_requests += 1
        tally.num_good += timeline.is_good
        if len(tally.samples) < _MAX_SAMPLES:
            tally.samples.append((timeline.ttft_ms, timeline.tpot_ms))
        elif (place := randrange(tally.num_requests)) < _MAX_SAMPLES:
            tally.samples[place] = timeline.ttft_ms, timeline.tpot_ms
