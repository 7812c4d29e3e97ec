"""Ties each stall to the prefill that ran on its backend at that moment."""

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Mask
from tokenlane.report.phases import Phases, PrefillTime

_NUM_WORST = 10
_NUM_CANDIDATES = 4


class Stall(Struct):
    at_s: float
    gap_ms: float
    request: str
    backend: str
    prefill_request: str | None
    prefill_tokens: int | None
    answers_stalled: int
    """By that same prefill."""


class Stalls(Struct):
    count: int
    requests: int
    during_a_prefill: int
    worst: list[Stall]
    """At most one for each prefill."""


def find_stalls(run: Columns, phases: Phases, prefills: PrefillTime, among: Mask) -> Stalls:
    numbers, starts_ms, gaps_ms = np.array(run.stalls).reshape(-1, 3).T
    kept = among[numbers.astype(np.intp)]
    rows, gaps_ms = numbers[kept].astype(np.intp), gaps_ms[kept]
    starts_s = run["arrived_s"][rows] + starts_ms[kept] / 1000
    middles_s, backends = starts_s + gaps_ms / 2000, run["backend"][rows]

    culprits = np.full(len(rows), -1)
    for backend, by_end in prefills.rows_by_end.items():
        own = np.flatnonzero(backends == backend)
        # Of the few that end next and had begun by then, the one with the most to compute.
        first = np.searchsorted(prefills.ends_s[by_end], middles_s[own])
        candidates = by_end[(first[:, None] + np.arange(_NUM_CANDIDATES)).clip(max=len(by_end) - 1)]
        middle_s = middles_s[own, None]
        is_running = (prefills.starts_s[candidates] <= middle_s) & (
            middle_s <= prefills.ends_s[candidates]
        )
        tokens = phases.uncached_tokens[candidates] * (is_running & (candidates != rows[own, None]))
        largest = candidates[np.arange(len(own)), tokens.argmax(axis=1)]
        culprits[own] = np.where(tokens.max(axis=1) > 0, largest, -1)

    names = {float(number): name for name, number in run.backend_names.items()}
    worst: list[Stall] = []
    shown: set[int] = set()
    for index in np.argsort(-gaps_ms):
        if len(worst) == _NUM_WORST:
            break
        if (culprit := int(culprits[index])) not in shown:
            is_tied = culprit >= 0
            shown |= {culprit} if is_tied else set()
            worst.append(
                Stall(
                    float(starts_s[index]),
                    float(gaps_ms[index]),
                    run.ids[rows[index]],
                    names.get(backends[index], "none"),
                    run.ids[culprit] if is_tied else None,
                    int(phases.uncached_tokens[culprit]) if is_tied else None,
                    len(np.unique(rows[culprits == culprit])) if is_tied else 1,
                )
            )
    return Stalls(len(rows), len(np.unique(rows)), int((culprits >= 0).sum()), worst)
