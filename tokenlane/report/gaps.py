"""Reduces a run's gaps, which are too many to keep, to a histogram."""

import math

import numpy as np

# Bins are logarithmic, with this many for each factor of e, so a percentile is within 0.5%.
_BINS_PER_E = 100
_NUM_BINS = 25 * _BINS_PER_E
_BATCH_GAPS = 200_000


class GapHistogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_NUM_BINS)
        self._pending_us: list[int] = []
        self._weight = 1

    def add(self, gaps_us: list[int], weight: int) -> None:
        if weight != self._weight or len(self._pending_us) > _BATCH_GAPS:
            self._count_pending()
        self._weight = weight
        self._pending_us += gaps_us

    def _count_pending(self) -> None:
        bins = np.log(np.array(self._pending_us, dtype=float).clip(1, 1e10)) * _BINS_PER_E
        self._counts += self._weight * np.bincount(bins.astype(np.intp), minlength=_NUM_BINS)
        self._pending_us = []

    @staticmethod
    def percentile_ms(histograms: "list[GapHistogram]", rank: float) -> float | None:
        cumulative = np.zeros(_NUM_BINS)
        for histogram in histograms:
            histogram._count_pending()
            cumulative += np.cumsum(histogram._counts)
        if not cumulative[-1]:
            return None
        index = int(np.searchsorted(cumulative, cumulative[-1] * rank / 100))
        return math.exp((index + 0.5) / _BINS_PER_E) / 1000
