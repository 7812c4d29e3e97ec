"""One process's recent figures, of both ended and running requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict

from proxy.admin.replies import Json
from proxy.admin.state import ProxyState
from proxy.admin.status import status_of
from tracing.misses import Miss, explain, last_output_at, overdue_target
from tracing.recent import BUCKET_S, CALLS_KEPT_S, NUM_BUCKETS, Tally
from tracing.timeline import Timeline

WINDOW_S = 60
"""The verdict covers the requests that ended within this time."""
STUCK_S = 5.0
"""An overdue request is stuck if it has gone this long without output."""
# These bound the time that a poll takes from the streams.
_MAX_EXPLAINED = 300
_MAX_KINDS_OF_MISS = 300


class Figures:
    def __init__(self, state: ProxyState) -> None:
        self._state, self._recorder = state, state.recorder
        self._points: dict[tuple[int, str, int, int], Json] = {}

    def take(self) -> Json:
        self._recorder.flush()
        now = self._state.scheduler.clock()
        running = [each for _, each in self._recorder.running.values() if each.class_name]
        overdue = [(each, target) for each in running if (target := overdue_target(each, now))]
        return status_of(self._state) | {
            "started_unix_s": self._recorder.started_unix_s,
            "shutting_down": self._state.is_shutting_down(),
            "history": self._history(now),
            "running": _running_by_class(running, [each for each, _ in overdue], now),
            "misses": self._ended_misses(now) + self._running_misses(overdue, now),
            "measured": self._by_backend(running, [each for each, _ in overdue], now),
            "usage": [
                {"tenant": tenant, "model": model} | asdict(totals) | totals.requests
                for (tenant, model), totals in self._recorder.usage.totals.items()
            ],
        }

    def _history(self, now: float) -> list[Json]:
        """The charts' points. A bucket's percentiles are recomputed only when its counts change."""
        known, self._points = self._points, {}
        for bucket, tallies in self._recorder.recent.buckets:
            if now // BUCKET_S - bucket < NUM_BUCKETS:
                for name, tally in tallies.items():
                    key = bucket, name, tally.num_requests, tally.num_given_up
                    self._points[key] = known.get(key) or _point(bucket, name, tally)
        return list(self._points.values())

    def _ended_misses(self, now: float) -> list[Json]:
        counts: Counter[tuple[str, str | None, Miss]] = Counter()
        for bucket, tallies in self._recorder.recent.buckets:
            if (now // BUCKET_S - bucket) * BUCKET_S < WINDOW_S:
                for name, tally in tallies.items():
                    counts.update({(name, *kind): count for kind, count in tally.misses.items()})
        return [
            _miss(*kind, count, is_running=False)
            for kind, count in counts.most_common(_MAX_KINDS_OF_MISS)
        ]

    def _running_misses(self, overdue: list[tuple[Timeline, str]], now: float) -> list[Json]:
        if not overdue:
            return []
        waits = {ticket.request.id: ticket.wait for ticket in self._state.scheduler.waiting}
        stride = 1 + len(overdue) // _MAX_EXPLAINED
        counts: Counter[tuple[str | None, str | None, Miss]] = Counter()
        for timeline, target in overdue[::stride]:
            miss = explain(timeline, target, now)
            if miss.cause == "queue" and (wait := waits.get(timeline.request_id)):
                miss = miss._replace(detail=wait.held_by)
            counts[timeline.class_name, timeline.tenant, miss] += stride
        return [_miss(*kind, count, is_running=True) for kind, count in counts.items()]

    def _by_backend(
        self, running: list[Timeline], overdue: list[Timeline], now: float
    ) -> list[Json]:
        output_at: defaultdict[str, float] = defaultdict(float)
        for timeline in running:
            if call := timeline.last_call:
                output_at[call.backend] = max(output_at[call.backend], last_output_at(timeline))
        dispatches = defaultdict(list)
        for timeline in overdue:
            if (call := timeline.last_call) and not call.ended_at:
                dispatches[call.backend].append(call.dispatched_at)
        figures = []
        for name in (endpoint.name for endpoint in self._state.fleet.endpoints):
            calls = self._recorder.recent.calls.get(name, ())
            fresh = [call for call in calls if now - call.ended_at <= CALLS_KEPT_S]
            answered_at = [call.ended_at for call in fresh if not call.has_failed]
            tpots_ms = _ordered(call.tpot_ms for call in fresh)
            figures.append(
                {
                    "name": name,
                    "calls": len(fresh),
                    "good": sum(call.is_good for call in fresh),
                    "failed": sum(call.has_failed for call in fresh),
                    "streams": len(tpots_ms),
                    "ttft_ms": _percentile(_ordered(call.ttft_ms for call in fresh), 50),
                    "tpot_ms": _percentile(tpots_ms, 50),
                    "best_tpot_ms": _percentile(tpots_ms, 20),
                    "overdue": len(dispatches[name]),
                    "longest_overdue_s": now - min(dispatches[name], default=now),
                    "quiet_s": now - max([output_at[name], *answered_at]),
                }
            )
        return figures


def _running_by_class(running: list[Timeline], overdue: list[Timeline], now: float) -> list[Json]:
    num_overdue = Counter(each.class_name for each in overdue)
    num_stuck = Counter(
        each.class_name
        for each in overdue
        if each.streamed and now - max(each.arrived_at, last_output_at(each)) > STUCK_S
    )
    return [
        {"class": name, "running": count, "overdue": num_overdue[name], "stuck": num_stuck[name]}
        for name, count in Counter(each.class_name for each in running).items()
    ]


def _miss(name: str | None, tenant: str | None, miss: Miss, count: int, is_running: bool) -> Json:
    return {"class": name, "tenant": tenant, "count": count, "running": is_running} | miss._asdict()


def _point(bucket: int, class_name: str, tally: Tally) -> Json:
    ttfts, tpots, ttft_targets, tpot_targets = (
        _ordered(sample[place] for sample in tally.samples) for place in range(4)
    )
    return {
        "bucket": bucket,
        "class": class_name,
        "requests": tally.num_requests,
        "good": tally.num_good,
        "given_up": tally.num_given_up,
        "ttft_p50": _percentile(ttfts, 50),
        "ttft_p95": _percentile(ttfts, 95),
        "ttft_target": _percentile(ttft_targets, 50),
        "tpot_p50": _percentile(tpots, 50),
        "tpot_p95": _percentile(tpots, 95),
        "tpot_target": _percentile(tpot_targets, 50),
    }


def _ordered(values: Iterable[float | None]) -> list[float]:
    return sorted(value for value in values if value is not None)


def _percentile(ordered: list[float], rank: int) -> float | None:
    return round(ordered[len(ordered) * rank // 100], 2) if ordered else None
