"""One process's recent figures, of both ended and running requests."""

from collections import Counter, defaultdict
from dataclasses import asdict

from msgspec import Struct, field

from proxy.admin.state import ProxyState
from proxy.admin.status import ProxyStatus, status_of
from tracing.figures import record_of
from tracing.judge import TargetName, overdue_target, percentiles
from tracing.phases import Miss, miss_of
from tracing.recent import BUCKET_S, CALLS_KEPT_S, NUM_BUCKETS, Tally
from tracing.records import Record

WINDOW_S = 60
"""The verdict covers the requests that ended within this time."""
STUCK_S = 5.0
"""An overdue request is stuck if it has gone this long without output."""
# These bound the time that a poll takes from the streams.
_MAX_RUNNING = 2000
_MAX_EXPLAINED = 300
_MAX_KINDS_OF_MISS = 300


class ChartPoint(Struct):
    """One class in one bucket of time."""

    bucket: int
    class_name: str = field(name="class")
    requests: int
    good: int
    given_up: int
    ttft_p50: float | None
    ttft_p95: float | None
    ttft_target: float | None
    tpot_p50: float | None
    tpot_p95: float | None
    tpot_target: float | None
    ago_s: int = 0


class MissCount(Struct):
    class_name: str | None
    tenant: str | None
    miss: Miss
    count: int
    is_running: bool


class RunningCount(Struct):
    class_name: str
    running: int = 0
    overdue: int = 0
    stuck: int = 0


class CallFigures(Struct):
    """The recent calls to one backend."""

    name: str
    calls: int
    good: int
    failed: int
    streams: int
    ttft_ms: float | None
    tpot_ms: float | None
    best_tpot_ms: float | None
    overdue: int
    longest_overdue_s: float
    quiet_s: float


class UsageRow(Struct, kw_only=True):
    name: str = ""
    tenant: str | None = None
    model: str | None = None
    good: int
    slow: int
    refused: int
    failed: int
    client: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_prompt_tokens: int
    estimated_output_tokens: int
    hosted_requests: int
    hosted_prompt_tokens: int
    hosted_output_tokens: int


class WorkerFigures(Struct):
    status: ProxyStatus
    started_unix_s: float
    history: list[ChartPoint]
    running: list[RunningCount]
    misses: list[MissCount]
    calls: list[CallFigures]
    usage: list[UsageRow]


_Running = list[tuple[Record, TargetName | None]]


class FigureReader:
    def __init__(self, state: ProxyState) -> None:
        self._state, self._recorder = state, state.recorder
        self._points: dict[tuple[int, str, int], ChartPoint] = {}

    def take(self) -> WorkerFigures:
        self._recorder.flush()
        now = self._state.scheduler.clock()
        timelines = [each for _, each in self._recorder.running.values() if each.class_name]
        stride = 1 + len(timelines) // _MAX_RUNNING
        records = [record_of(each, now=now) for each in timelines[::stride]]
        running = [(each, overdue_target(each)) for each in records]
        return WorkerFigures(
            status_of(self._state),
            self._recorder.started_unix_s,
            self._history(now),
            _running_by_class(running, stride),
            self._ended_misses(now) + self._running_misses(running, stride),
            self._by_backend(running, stride, now),
            [
                UsageRow(tenant=tenant, model=model, **counts.pop("requests"), **counts)
                for (tenant, model), totals in self._recorder.usage.totals.items()
                for counts in [asdict(totals)]
            ],
        )

    def _history(self, now: float) -> list[ChartPoint]:
        """The charts' points. A bucket's percentiles are recomputed only when its counts change."""
        known, self._points = self._points, {}
        for bucket, tallies in self._recorder.recent.buckets:
            if now // BUCKET_S - bucket < NUM_BUCKETS:
                for name, tally in tallies.items():
                    key = bucket, name, tally.num_requests
                    self._points[key] = known.get(key) or _point(bucket, name, tally)
        return list(self._points.values())

    def _ended_misses(self, now: float) -> list[MissCount]:
        counts: Counter[tuple[str, str | None, Miss]] = Counter()
        for bucket, tallies in self._recorder.recent.buckets:
            if (now // BUCKET_S - bucket) * BUCKET_S < WINDOW_S:
                for name, tally in tallies.items():
                    counts.update({(name, *kind): count for kind, count in tally.misses.items()})
        return [MissCount(*kind, n, False) for kind, n in counts.most_common(_MAX_KINDS_OF_MISS)]

    def _running_misses(self, running: _Running, weight: int) -> list[MissCount]:
        overdue = [(record, target) for record, target in running if target]
        waits = {t.request.id: t.wait for t in self._state.scheduler.waiting} if overdue else {}
        stride = 1 + len(overdue) // _MAX_EXPLAINED
        counts: Counter[tuple[str | None, str | None, Miss]] = Counter()
        for record, target in overdue[::stride]:
            miss = miss_of(record, target, is_running=True)
            if miss.cause == "queue" and (wait := waits.get(record.id)):
                miss = miss._replace(detail=wait.held_by)
            counts[record.class_name, record.tenant, miss] += stride * weight
        return [MissCount(*kind, count, True) for kind, count in counts.items()]

    def _by_backend(self, running: _Running, weight: int, now: float) -> list[CallFigures]:
        quiet_s: defaultdict[str, list[float]] = defaultdict(lambda: [now])
        overdue_s = defaultdict(list)
        for record, target in running:
            if legs := record.attempts and record.attempts[-1].legs:
                if record.last_token_ms is not None:
                    quiet_s[legs[-1].backend].append(
                        (record.ended_ms - record.last_token_ms) / 1000
                    )
                if target and legs[-1].ended_ms == record.ended_ms:
                    overdue_s[legs[-1].backend].append(
                        (record.ended_ms - legs[-1].dispatched_ms) / 1000
                    )
        figures = []
        for name in (endpoint.name for endpoint in self._state.fleet.endpoints):
            calls = self._recorder.recent.calls.get(name, ())
            fresh = [call for call in calls if now - call.ended_at <= CALLS_KEPT_S]
            quiet_s[name] += [now - call.ended_at for call in fresh if not call.has_failed]
            tpot_ms, best_tpot_ms = percentiles((call.tpot_ms for call in fresh), 50, 20)
            figures.append(
                CallFigures(
                    name,
                    calls=len(fresh),
                    good=sum(call.is_good for call in fresh),
                    failed=sum(call.has_failed for call in fresh),
                    streams=sum(call.tpot_ms is not None for call in fresh),
                    ttft_ms=percentiles((call.ttft_ms for call in fresh), 50)[0],
                    tpot_ms=tpot_ms,
                    best_tpot_ms=best_tpot_ms,
                    overdue=weight * len(overdue_s[name]),
                    longest_overdue_s=max(overdue_s[name], default=0.0),
                    quiet_s=min(quiet_s[name]),
                )
            )
        return figures


def _running_by_class(running: _Running, weight: int) -> list[RunningCount]:
    counts: dict[str, RunningCount] = {}
    for record, target in running:
        count = counts.setdefault(name := record.class_name or "", RunningCount(name))
        is_silent = record.ended_ms - (record.last_token_ms or 0) > STUCK_S * 1000
        count.running += weight
        count.overdue += weight * bool(target)
        count.stuck += weight * bool(target and record.streamed and is_silent)
    return list(counts.values())


def _point(bucket: int, class_name: str, tally: Tally) -> ChartPoint:
    ttfts, tpots, ttft_targets, tpot_targets = zip(*tally.samples, strict=True)
    ttft_p50, ttft_p95 = percentiles(ttfts, 50, 95)
    tpot_p50, tpot_p95 = percentiles(tpots, 50, 95)
    return ChartPoint(
        bucket,
        class_name,
        requests=tally.num_requests,
        good=tally.num_good,
        given_up=tally.num_given_up,
        ttft_p50=ttft_p50,
        ttft_p95=ttft_p95,
        ttft_target=percentiles(ttft_targets, 50)[0],
        tpot_p50=tpot_p50,
        tpot_p95=tpot_p95,
        tpot_target=percentiles(tpot_targets, 50)[0],
    )
