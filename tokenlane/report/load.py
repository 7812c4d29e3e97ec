"""Rebuilds from the records what each backend was doing at any moment."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenlane.report.columns import Columns, Floats, Rows
from tokenlane.report.phases import Phases


class _Curve(NamedTuple):
    moments_s: Floats
    levels: Floats
    """The level from each moment until the next."""
    areas: Floats
    """The area under the curve up to each moment."""


class Level:
    """For each backend, the sum of the weights of the intervals that are open at a moment."""

    def __init__(
        self, backends: Floats, from_s: Floats, to_s: Floats, weights: Floats, cap: float = np.inf
    ) -> None:
        self._curves: dict[float, _Curve] = {}
        for backend, rows in rows_by_backend(np.where(to_s > from_s, backends, np.nan)):
            moments_s = np.concatenate([to_s[rows], from_s[rows]])
            order = np.argsort(moments_s, kind="stable")
            levels = np.concatenate([-weights[rows], weights[rows]])[order].cumsum().clip(0, cap)
            areas = np.append(0, (levels[:-1] * np.diff(moments_s[order])).cumsum())
            self._curves[backend] = _Curve(moments_s[order], levels, areas)

    def at(self, backends: Floats, moments_s: Floats) -> Floats:
        levels = np.zeros(len(backends))
        for curve, rows in self._curves_of(backends):
            # Before the first moment this is the last level, which is 0.
            levels[rows] = curve.levels[np.searchsorted(curve.moments_s, moments_s[rows]) - 1]
        return levels

    def mean(self, backends: Floats, from_s: Floats, to_s: Floats) -> Floats:
        areas = np.zeros(len(backends))
        for curve, rows in self._curves_of(backends):
            start, end = (np.interp(s[rows], curve.moments_s, curve.areas) for s in (from_s, to_s))
            areas[rows] = end - start
        return areas / np.maximum(to_s - from_s, 1e-9)

    def peak(self, backend: float) -> float:
        return float(self._curves[backend].levels.max()) if backend in self._curves else 0.0

    def _curves_of(self, backends: Floats) -> Iterator[tuple[_Curve, Rows]]:
        for backend, rows in rows_by_backend(backends):
            if backend in self._curves:
                yield self._curves[backend], rows


def rows_by_backend(backends: Floats) -> Iterator[tuple[float, Rows]]:
    known = np.flatnonzero(~np.isnan(backends))
    # numpy sorts 16-bit numbers in linear time.
    numbers = backends[known].astype(np.int16 if backends[known].max(initial=0) < 2**15 else int)
    order = known[np.argsort(numbers, kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(backends[order])) + 1):
        if len(rows):
            yield float(backends[rows[0]]), rows


class RecordedLoad:
    """The prefills and decodes of the served requests, on the run's clock."""

    def __init__(self, run: Columns, phases: Phases) -> None:
        self._run = run
        self.prefill_to_s = run.moment_s(phases.start - phases.handover - phases.transport / 2)
        self.prefill_from_s = self.prefill_to_s - phases.prefill / 1000
        self.decode_from_s = run.moment_s(phases.start)
        self.decode_to_s = self.decode_from_s + phases.decode / 1000
        self.prefillers = np.where(phases.served, run["prefill_backend"], np.nan)
        self.decoders = np.where(phases.served, run["backend"], np.nan)

        ones, decoding = np.ones(len(run)), (self.decoders, self.decode_from_s, self.decode_to_s)
        self.prefilling = Level(self.prefillers, self.prefill_from_s, self.prefill_to_s, ones, 1)
        self.batch_size = Level(*decoding, ones)
        tokens = np.nan_to_num(run["prompt_tokens"]) + np.nan_to_num(run["output_tokens"]) / 2
        self.context_tokens = Level(*decoding, tokens)

    def during_decode(self, level: Level) -> Floats:
        """The level's mean on each request's backend, while that request was in decode."""
        return level.mean(self.decoders, self.decode_from_s, self.decode_to_s)

    def prefill_share(self, backends: list[float], from_s: float) -> float:
        """The share of the backends' time spent on prefill, from `from_s` to the last arrival."""
        count, to_s = len(backends), self._run["arrived_s"].max()
        shares = self.prefilling.mean(
            np.array(backends), np.full(count, from_s), np.full(count, to_s)
        )
        return float(shares.mean()) if count else 0.0
