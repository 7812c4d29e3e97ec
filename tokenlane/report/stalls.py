"""Gives each stall a cause, and groups the stalls of one event."""

from collections import Counter
from typing import Literal, get_args

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Floats, Mask, Rows
from tokenlane.report.load import RecordedLoad, rows_by_backend
from tokenlane.report.phases import Phases

_NUM_WORST = 10
_NUM_CANDIDATES = 6
# An inferred prefill is only roughly placed, so it need not cover all of a gap.
_MIN_PREFILL_SHARE = 0.3
# Clocks are a little off at a gap's ends, so this share of it is ignored at each end.
_MARGIN = 0.1
_FULL_CACHE_SHARE = 0.7

StallCause = Literal["prefill", "preempted", "backend", "client", "proxy", "held_back", "resumed"]
_CAUSES: tuple[StallCause, ...] = get_args(StallCause)
_PREFILL, _PREEMPTED, _BACKEND, _CLIENT, _PROXY, _HELD_BACK, _RESUMED = range(len(_CAUSES))


class Stall(Struct):
    at: str | None
    at_s: float
    gap_ms: float
    request: str
    backend: str
    cause: StallCause
    prefill_request: str | None
    prefill_tokens: int | None
    answers_stalled: int
    """The number of requests that the same event stalled."""


class Stalls(Struct):
    count: int
    requests: int
    during_a_prefill: int
    by_cause: dict[str, int]
    worst: list[Stall]
    """The longest stalls, with at most one for each event."""


def find_stalls(run: Columns, phases: Phases, load: RecordedLoad, among: Mask) -> Stalls:
    """The stalls from the first of those requests on, even of one that arrived before it."""
    table = np.frombuffer(run.stalls).reshape(-1, 4)
    ends_s = run["arrived_s"][table[:, 0].astype(np.intp)] + (table[:, 1] + table[:, 2]) / 1000
    numbers, starts_ms, gaps_ms, recorded = table[ends_s >= run["arrived_s"][among].min()].T
    rows = numbers.astype(np.intp)
    from_s = run["arrived_s"][rows] + starts_ms / 1000
    to_s, backends = from_s + gaps_ms / 1000, run["backend"][rows]

    known = [_CAUSES.index(n) if n in _CAUSES else _BACKEND for n in run.names["stall"].in_order]
    causes = np.array(known, dtype=np.intp)[recorded.astype(np.intp)]
    causes[(causes == _BACKEND) & _others_went_on(load, backends, from_s, to_s)] = _PREEMPTED
    causes[(causes == _HELD_BACK) & _was_cache_full(run, load, backends, from_s)] = _PREEMPTED
    on_backend = np.where(causes == _BACKEND, backends, np.nan)
    culprits = _prefills_in(load, phases, rows, on_backend, from_s, to_s)
    causes[culprits >= 0] = _PREFILL

    worst: list[Stall] = []
    left_ms = gaps_ms.copy()
    while len(worst) < _NUM_WORST and left_ms.any():
        index = left_ms.argmax()
        cause, culprit = causes[index], int(culprits[index])
        if cause == _PREFILL:
            event = culprits == culprit
        elif cause in (_CLIENT, _RESUMED):
            event = (causes == cause) & (rows == rows[index])
        else:
            event = (causes == cause) & (from_s < to_s[index]) & (to_s > from_s[index])
            event &= (backends == backends[index]) | (cause == _PROXY)
        left_ms[event] = left_ms[index] = 0
        worst.append(
            Stall(
                run.clock_time(from_s[index]),
                float(from_s[index]),
                float(gaps_ms[index]),
                run.ids[rows[index]],
                run.names["backend"].of(backends[index]),
                _CAUSES[cause],
                run.ids[culprit] if cause == _PREFILL else None,
                int(phases.uncached_tokens[culprit]) if cause == _PREFILL else None,
                max(1, len(np.unique(rows[event]))),
            )
        )
    counts = Counter(dict(zip(_CAUSES, np.bincount(causes).tolist(), strict=False)))
    by_cause: dict[str, int] = dict((+counts).most_common())
    return Stalls(len(rows), len(np.unique(rows)), counts["prefill"], by_cause, worst)


def _others_went_on(load: RecordedLoad, backends: Floats, from_s: Floats, to_s: Floats) -> Mask:
    """Whether another answer on the backend ended meanwhile, so that the engine was not stuck."""
    went_on, margin_s = np.zeros(len(backends), dtype=bool), _MARGIN * (to_s - from_s)
    is_timed = load.decode_to_s > load.decode_from_s
    for backend, own in rows_by_backend(backends):
        ends_s = np.sort(load.decode_to_s[is_timed & (load.decoders == backend)])
        before = np.searchsorted(ends_s, (from_s + margin_s)[own])
        went_on[own] = np.searchsorted(ends_s, (to_s - margin_s)[own]) > before
    return went_on


def _was_cache_full(run: Columns, load: RecordedLoad, backends: Floats, moments_s: Floats) -> Mask:
    sizes = {
        b.name: b.profile.cache_tokens for b in run.fleet.backends if "cache_tokens" in b.known
    }
    by_number = np.array([*(sizes.get(name, np.inf) for name in run.backends), np.inf])
    tokens: Floats = by_number[np.nan_to_num(backends, nan=-1).astype(np.intp)]
    return load.context_tokens.at(backends, moments_s) >= _FULL_CACHE_SHARE * tokens


def _prefills_in(
    load: RecordedLoad, phases: Phases, rows: Rows, backends: Floats, from_s: Floats, to_s: Floats
) -> Rows:
    """The other request with the most prefill in each gap, or -1."""
    culprits, prefills = np.full(len(rows), -1), dict(rows_by_backend(load.prefillers))
    is_busy = load.prefilling.mean(backends, from_s, to_s) >= _MIN_PREFILL_SHARE
    for backend, own in rows_by_backend(np.where(is_busy, backends, np.nan)):
        by_end = prefills[backend][np.argsort(load.prefill_to_s[prefills[backend]])]
        middles_s = (from_s[own] + to_s[own]) / 2
        first = np.searchsorted(load.prefill_to_s[by_end], middles_s) - 1
        candidates = by_end[(first[:, None] + np.arange(_NUM_CANDIDATES)).clip(0, len(by_end) - 1)]
        overlaps_s = np.minimum(load.prefill_to_s[candidates], to_s[own, None]) - np.maximum(
            load.prefill_from_s[candidates], from_s[own, None]
        )
        # A step computes several prompts at once, so each is weighed by its tokens a second.
        rates = phases.uncached_tokens[candidates] / phases.prefill[candidates].clip(1e-3)
        tokens = overlaps_s * rates * (candidates != rows[own, None])
        largest = candidates[np.arange(len(own)), tokens.argmax(axis=1)]
        culprits[own] = np.where(tokens.max(axis=1) > 0, largest, -1)
    return culprits
