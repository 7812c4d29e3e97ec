"""Describes the batches in a run, which are judged by when they end."""

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Mask, Rows
from tracing.timeline import Outcome


class Batch(Struct):
    tenant: str | None
    start_s: float
    duration_s: float
    requests: int
    unserved: int
    output_tokens_per_s: float
    cached_pct: float | None
    idle_tail_s: float
    """The time from when the first backend ran out of the batch's work to the batch's end."""
    idle_pct: float
    """The share of the backends' time that they spent after their own last request."""
    longest_s: float
    """The longest time that a request spent on a backend, which no routing can shorten much."""


def in_batch(run: Columns) -> Mask:
    among = np.zeros(len(run), dtype=bool)
    for rows in run.batches:
        among[rows] = True
    return among


def find_batches(run: Columns) -> list[Batch]:
    return sorted((_describe(run, rows) for rows in run.batches), key=lambda each: each.start_s)


def _describe(run: Columns, rows: Rows) -> Batch:
    among = np.isin(np.arange(len(run)), rows)
    ended_s, backends = run.moment_s(run["ended_ms"])[rows], run["backend"][rows]
    start_s, end_s = float(run["arrived_s"][rows[0]]), float(ended_s.max())
    used = np.unique(backends[backends >= 0])
    idle_s = [end_s - float(ended_s[backends == each].max()) for each in used] or [0.0]
    return Batch(
        next(iter(run.counts("tenant", among)), None),
        start_s,
        duration_s := max(end_s - start_s, 1e-3),
        len(rows),
        int((among & ~run.has_outcome(Outcome.OK)).sum()),
        float(np.nansum(run["output_tokens"][rows])) / duration_s,
        run.cached_pct(among),
        max(idle_s),
        100 * sum(idle_s) / len(idle_s) / duration_s,
        float(np.nan_to_num(run["ended_ms"] - run["dispatched_ms"])[rows].max()) / 1000,
    )
