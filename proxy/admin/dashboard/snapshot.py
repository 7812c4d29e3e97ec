"""Joins the figures of all workers into what the page shows."""

import time
from collections import Counter
from collections.abc import Sequence

from proxy.admin.dashboard.figures import WINDOW_S
from proxy.admin.dashboard.outliers import mark_outliers
from proxy.admin.dashboard.verdict import verdict_of
from proxy.admin.merging import grouped, merged_status
from proxy.admin.replies import Json
from tracing.misses import Result
from tracing.recent import BUCKET_S

_LATEST_WINDOW_S = 15
_PERCENTILES = [f"{name}_{part}" for name in ("ttft", "tpot") for part in ("p50", "p95", "target")]
_TOKENS = [
    *(f"{kind}_tokens" for kind in ("prompt", "cached", "output")),
    *(f"estimated_{kind}_tokens" for kind in ("prompt", "output")),
]


def snapshot_of(own: Json, others: Sequence[Json | None], now: float) -> Json:
    """The page's data. A worker that did not answer is None among the `others`."""
    answered = [own, *filter(None, others)]

    def of_all(key: str) -> list[list[Json]]:
        return [each[key] for each in answered]

    state: Json = merged_status(own, answered[1:]) | {
        "silent_workers": len(others) + 1 - len(answered),
        "started_unix_s": min(each["started_unix_s"] for each in answered),
        "now_unix_s": time.time(),
        "bucket_s": BUCKET_S,
        "history": _history(of_all("history"), now),
        "misses": [miss for misses in of_all("misses") for miss in misses],
        "usage": {key: _usage(of_all("usage"), key) for key in ("tenant", "model")},
    }
    state["classes"] = _classes(state, of_all("running"))
    measured = {group[0]["name"]: _measured(group) for group in grouped(of_all("measured"), "name")}
    state["backends"] = [each | measured[each["name"]] for each in state["backends"]]
    mark_outliers(state["backends"])
    state["verdict"] = verdict_of(state)
    return {key: state[key] for key in state.keys() - {"misses", "measured", "running"}}


def _history(histories: list[list[Json]], now: float) -> list[Json]:
    """Merges the workers' points. Connections land at random, so percentiles can be averaged."""
    return [
        {"ago_s": max(0, int(now // BUCKET_S) - group[0]["bucket"]) * BUCKET_S}
        | {"class": group[0]["class"]}
        | _sums(group, "requests", "good", "given_up")
        | {key: _mean(group, key, "requests") for key in _PERCENTILES}
        for group in grouped(histories, "bucket", "class")
    ]


def _classes(state: Json, running: list[list[Json]]) -> list[Json]:
    counts: dict[str, Counter[str]] = {each["name"]: Counter() for each in state["classes"]}
    for each in (each for of_worker in running for each in of_worker):
        counts.setdefault(each["class"], Counter()).update(
            _sums([each], "running", "overdue", "stuck")
        )
    for point in state["history"]:
        count = counts.setdefault(point["class"], Counter())
        if point["ago_s"] < WINDOW_S:
            count.update(ended=point["requests"], good=point["good"], given_up=point["given_up"])
        if point["ago_s"] < _LATEST_WINDOW_S:
            count.update(ended_lately=point["requests"], good_lately=point["good"])
    known = {each["name"]: each for each in state["classes"]}
    keys = "running", "overdue", "stuck", "ended", "good", "given_up", "ended_lately", "good_lately"
    return [
        known.get(name, {"name": name, "waiting": 0, "in_flight": 0})
        | {key: count[key] for key in keys}
        for name, count in counts.items()
    ]


def _measured(group: list[Json]) -> Json:
    longest_overdue_s = max(each["longest_overdue_s"] for each in group)
    return _sums(group, "calls", "good", "failed", "streams", "overdue") | {
        "ttft_ms": _mean(group, "ttft_ms", "calls"),
        "tpot_ms": _mean(group, "tpot_ms", "streams"),
        "best_tpot_ms": _mean(group, "best_tpot_ms", "streams"),
        # A backend is silent only while it has an overdue request and no worker gets output from
        # it.
        "silent_s": min(longest_overdue_s, *(each["quiet_s"] for each in group)),
    }


def _usage(usages: list[list[Json]], key: str) -> list[Json]:
    rows = [
        {"name": group[0][key]} | _sums(group, *Result, *_TOKENS) for group in grouped(usages, key)
    ]
    return sorted(rows, key=lambda row: row["name"])


def _sums(items: list[Json], *keys: str) -> Json:
    return {str(key): sum(each[key] for each in items) for key in keys}


def _mean(items: list[Json], key: str, weight: str) -> float | None:
    known = [each for each in items if each[key] is not None]
    total = sum(each[weight] for each in known)
    return round(sum(each[key] * each[weight] for each in known) / total, 2) if total else None
