"""Finds the backends that are slower than their peers, or that fail more often."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tokenlane.lab.fitting import fit_relative
from tokenlane.report.columns import Columns, Floats, Mask, Rows
from tokenlane.report.load import RecordedLoad, rows_by_backend
from tokenlane.report.phases import Phases

SLOW_RATIO = 1.35

_MAX_REQUESTS = 20_000
_MIN_TOKENS, _MIN_PEER_REQUESTS = 8, 3
# Stalls only ever add time, so backends are compared by their quicker requests.
_QUICK_PERCENTILE = 25
_MAX_PREFILL_SHARE = 0.3
_MIN_FAILURES, _MIN_ERROR_SHARE, _ERROR_RATIO = 3, 0.05, 4


class Slowness(NamedTuple):
    step_ms: float
    peers_step_ms: float
    """The time of the peers' step with the same batch and context."""
    num_answers: int

    @property
    def ratio(self) -> float:
        return self.step_ms / self.peers_step_ms


class Failures(NamedTuple):
    codes: Counter[str]
    num_calls: int
    peers_share: float
    rows: Rows
    """The requests of which it failed an upstream call."""

    @property
    def share(self) -> float:
        return self.codes.total() / self.num_calls


class PeerComparison(NamedTuple):
    slow: dict[str, Slowness]
    failing: dict[str, Failures]

    @classmethod
    def of(cls, run: Columns, phases: Phases, load: RecordedLoad) -> "PeerComparison":
        return cls(_slow_backends(run, phases, load), _failing_backends(run, phases.served))


def step_times_ms(run: Columns, phases: Phases) -> Floats:
    """Each request's usual time for a token. Stalls are left out where its gaps show them."""
    num_gaps = np.where(run["output_tokens"] > 1, run["output_tokens"] - 1, np.nan)
    by_gaps_ms = run["median_gap_ms"] * run["num_gaps"] / num_gaps
    return np.where(by_gaps_ms > 0, by_gaps_ms, phases.decode / num_gaps)


def _slow_backends(run: Columns, phases: Phases, load: RecordedLoad) -> dict[str, Slowness]:
    """Finds slow backends. Steps are compared at equal load, as a slow one is given less."""
    steps_ms = step_times_ms(run, phases)
    usable = phases.served & (run["output_tokens"] >= _MIN_TOKENS) & (steps_ms > 0)
    usable &= load.during_decode(load.prefilling) <= _MAX_PREFILL_SHARE
    work = np.column_stack(
        [np.ones(len(run)), *map(load.during_decode, (load.batch_size, load.context_tokens))]
    )
    limit, groups = _MAX_REQUESTS // max(1, len(run.backends)), {}
    for backend, rows in rows_by_backend(np.where(usable, run["backend"], np.nan)):
        groups[backend] = rows[:: 1 + len(rows) // limit]
    # Only backends of one model are peers.
    models = {backend: set(np.nan_to_num(run["model"][r], nan=-1)) for backend, r in groups.items()}
    found = {}
    for backend, own in groups.items():
        others = [groups[b] for b in groups if b != backend and models[b] & models[backend]]
        if len(peers := np.concatenate([own[:0], *others])) >= _MIN_PEER_REQUESTS:
            slowness = _compare(work, steps_ms, own, peers)
            if slowness and slowness.ratio >= SLOW_RATIO:
                found[run.names["backend"].of(backend)] = slowness
    return found


def _compare(work: Floats, steps_ms: Floats, own: Rows, peers: Rows) -> Slowness | None:
    """Fits the peers' steps to their batch and context, and applies that to this one's load."""
    # The fit is poor where the load swings, but a slow backend is never quick.
    own_best_ms, peers_best_ms = (np.percentile(steps_ms[rows], 2) for rows in (own, peers))
    if own_best_ms < SLOW_RATIO * peers_best_ms:
        return None
    weights = fit_relative(work[peers], steps_ms[peers])
    peers_ratio = np.percentile(steps_ms[peers] / (work[peers] @ weights), _QUICK_PERCENTILE)
    # Beyond the peers' load the fit is a guess, but a step grows no faster than its load does.
    excess = (work[own] / work[peers].max(axis=0).clip(1e-9)).max(axis=1).clip(1)
    if (is_within := excess == 1).any():
        own, excess = own[is_within], excess[is_within]
    within = np.minimum(work[own], work[peers].max(axis=0))
    expected_ms = within @ weights * peers_ratio * excess
    index = np.argsort(steps_ms[own] / expected_ms)[len(own) * _QUICK_PERCENTILE // 100]
    return Slowness(float(steps_ms[own[index]]), float(expected_ms[index]), len(own))


def _failing_backends(run: Columns, served: Mask) -> dict[str, Failures]:
    rows, backends, codes = run.failures()
    size = len(run.backends)
    prefilled = served & (run["prefill_backend"] != run["backend"])
    failed, answered, handed_over = (
        np.bincount(numbers[~np.isnan(numbers)].astype(np.intp), minlength=size)
        for numbers in (backends, run["backend"][served], run["prefill_backend"][prefilled])
    )
    calls, found = failed + answered + handed_over, {}
    shares = failed / calls.clip(1)
    for backend, own in rows_by_backend(backends):
        number = int(backend)
        # Several may fail at once, so it is compared with the better half of the others.
        others = np.delete(np.arange(size), number)
        peers = others[np.argsort(shares[others])][: size // 2]
        peers_share = failed[peers].sum() / max(1, calls[peers].sum())
        is_unlike = shares[number] >= max(_MIN_ERROR_SHARE, _ERROR_RATIO * peers_share)
        if is_unlike and min(len(own), calls[peers].sum()) >= _MIN_FAILURES:
            found[run.names["backend"].of(backend)] = Failures(
                Counter(map(run.names["error"].of, codes[own])),
                int(calls[number]),
                float(peers_share),
                rows[own],
            )
    return found
