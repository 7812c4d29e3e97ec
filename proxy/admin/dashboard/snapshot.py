"""Joins the figures of all workers into what the page shows."""

import time
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from proxy.admin.dashboard.figures import (
    WINDOW_S,
    CallFigures,
    ChartPoint,
    RunningCount,
    UsageRow,
    WorkerFigures,
)
from proxy.admin.status import (
    BackendStatus,
    ClassStatus,
    ProxyStatus,
    grouped,
    merged_status,
    sums,
)
from tracing.recent import BUCKET_S

_LATEST_WINDOW_S = 15
_PERCENTILES = [f"{name}_{part}" for name in ("ttft", "tpot") for part in ("p50", "p95", "target")]

Level = Literal["good", "idle", "warning", "bad"]


class Unlike(Struct):
    """The figure in which a backend differs from its peers, and a sentence about it."""

    figure: str
    text: str


class BackendRow(BackendStatus, kw_only=True):
    calls: int
    good: int
    failed: int
    streams: int
    overdue: int
    ttft_ms: float | None
    tpot_ms: float | None
    best_tpot_ms: float | None
    silent_s: float
    unlike: Unlike | None = None


class ClassRow(ClassStatus):
    running: int = 0
    overdue: int = 0
    stuck: int = 0
    ended: int = 0
    good: int = 0
    given_up: int = 0
    ended_lately: int = 0
    good_lately: int = 0
    share: float | None = None
    """The good share of the last minute, in which an overdue request counts as a miss."""
    level: Level = "idle"


class Banner(Struct):
    """The verdict at the top of the page."""

    level: Level
    headline: str
    evidence: str = ""
    reason: str = ""
    notes: list[str] = []
    """Anything else that is wrong, whether or not it makes requests miss a target."""


class PageState(ProxyStatus, kw_only=True):
    backends: list[BackendRow]  # type: ignore[assignment]
    classes: list[ClassRow]  # type: ignore[assignment]
    shutting_down: bool
    silent_workers: int
    started_unix_s: float
    now_unix_s: float
    bucket_s: int = BUCKET_S
    history: list[ChartPoint]
    usage: dict[str, list[UsageRow]]
    verdict: Banner | None = None


def page_state(
    answered: Sequence[WorkerFigures], num_silent: int, is_shutting_down: bool, now: float
) -> PageState:
    """The page's data, without its verdict."""
    status = merged_status([each.status for each in answered])
    points = grouped((each.history for each in answered), attrgetter("bucket", "class_name"))
    history = [_merged_point(alike, now) for alike in points]
    calls = {
        alike[0].name: alike for alike in grouped((e.calls for e in answered), attrgetter("name"))
    }
    fields = asdict(status)
    fields["backends"] = [_backend_row(each, calls[each.name]) for each in status.backends]
    fields["classes"] = _class_rows(status, history, [c for each in answered for c in each.running])
    return PageState(
        **fields,
        shutting_down=is_shutting_down,
        silent_workers=num_silent,
        started_unix_s=min(each.started_unix_s for each in answered),
        now_unix_s=time.time(),
        history=history,
        usage={key: _usage_by(key, answered) for key in ("tenant", "model")},
    )


def _merged_point(alike: list[ChartPoint], now: float) -> ChartPoint:
    """Connections land on workers at random, so their percentiles can be averaged."""
    return replace(
        alike[0],
        ago_s=max(0, int(now // BUCKET_S) - alike[0].bucket) * BUCKET_S,
        **sums(alike, "requests", "good", "given_up"),
        **{name: _mean(alike, name, "requests") for name in _PERCENTILES},
    )


def _class_rows(
    status: ProxyStatus, history: list[ChartPoint], running: list[RunningCount]
) -> list[ClassRow]:
    rows = {each.name: ClassRow(**asdict(each)) for each in status.classes}
    for count in running:
        row = rows.setdefault(count.class_name, ClassRow(count.class_name))
        row.running += count.running
        row.overdue += count.overdue
        row.stuck += count.stuck
    for point in history:
        row = rows.setdefault(point.class_name, ClassRow(point.class_name))
        if point.ago_s < WINDOW_S:
            row.ended += point.requests
            row.good += point.good
            row.given_up += point.given_up
        if point.ago_s < _LATEST_WINDOW_S:
            row.ended_lately += point.requests
            row.good_lately += point.good
    return list(rows.values())


def _backend_row(status: BackendStatus, calls: list[CallFigures]) -> BackendRow:
    # It is silent only while it has an overdue request and no worker gets output from it.
    longest_overdue_s = max(each.longest_overdue_s for each in calls)
    return BackendRow(
        **asdict(status) | sums(calls, "calls", "good", "failed", "streams", "overdue"),
        ttft_ms=_mean(calls, "ttft_ms", "calls"),
        tpot_ms=_mean(calls, "tpot_ms", "streams"),
        best_tpot_ms=_mean(calls, "best_tpot_ms", "streams"),
        silent_s=min(longest_overdue_s, *(each.quiet_s for each in calls)),
    )


def _usage_by(key: str, answered: Sequence[WorkerFigures]) -> list[UsageRow]:
    counted = UsageRow.__struct_fields__[3:]
    rows = [
        replace(
            alike[0], name=getattr(alike[0], key), tenant=None, model=None, **sums(alike, *counted)
        )
        for alike in grouped((each.usage for each in answered), attrgetter(key))
    ]
    return sorted(rows, key=attrgetter("name"))


def _mean(items: Sequence[object], name: str, weight: str) -> float | None:
    pairs = [each for each in map(attrgetter(name, weight), items) if each[0] is not None]
    total = sum(count for _, count in pairs)
    return round(sum(value * count for value, count in pairs) / total, 2) if total else None
