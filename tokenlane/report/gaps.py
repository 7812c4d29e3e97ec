"""Reduces a run's gaps, which are too many to keep, to histograms and stalls."""

import math
from collections import defaultdict
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tracing.records import Record

_BINS_PER_E = 100  # so a percentile is within 0.5%
_NUM_BINS = 25 * _BINS_PER_E
_TIMES_THE_PACE = 3
_MIN_STALL_US = 100_000
_PACE_SAMPLES = 15


class GapScanner:
    def __init__(self) -> None:
        self.histograms: defaultdict[str, NDArray[np.int64]] = defaultdict(
            lambda: np.zeros(_NUM_BINS, dtype=np.int64)
        )
        self._per_request: list[NDArray[np.float64]] = []
        self._stalls: list[NDArray[np.float64]] = []

    def scan(self, records: list[Record], first_row: int) -> None:
        counts = np.array([len(record.gaps_us) for record in records])
        all_gaps = chain.from_iterable([record.gaps_us for record in records])
        gaps_us = np.fromiter(all_gaps, dtype=np.float64, count=counts.sum())
        owners, firsts = np.repeat(np.arange(len(records)), counts), np.cumsum(counts) - counts

        bins = np.log(gaps_us.clip(1, 1e10), dtype=np.float32) * _BINS_PER_E
        names = np.array([record.class_name or "none" for record in records])
        for name in set(names.tolist()):
            own = bins[np.repeat(names == name, counts)].astype(np.intp)
            self.histograms[name] += np.bincount(own, minlength=_NUM_BINS)

        # An answer's own pace: the median of a few evenly spread gaps.
        places = firsts[:, None] + counts[:, None] * np.arange(_PACE_SAMPLES) // _PACE_SAMPLES
        pace_us = np.full(len(records), np.nan)
        pace_us[counts > 0] = np.median(gaps_us[places[counts > 0]], axis=1)
        threshold_us = np.maximum(_MIN_STALL_US, _TIMES_THE_PACE * pace_us)
        stalls = np.flatnonzero(gaps_us >= np.repeat(threshold_us, counts))
        stalled = owners[stalls]
        self._per_request.append(np.array([pace_us / 1000, counts]))

        elapsed_us = np.cumsum(gaps_us) - gaps_us
        since_first_ms = (elapsed_us[stalls] - elapsed_us[firsts[stalled]]) / 1000
        self._stalls.append(np.array([stalled + first_row, since_first_ms, gaps_us[stalls] / 1000]))

    def per_request(self) -> dict[str, NDArray[np.float64]]:
        return dict(zip(("median_gap_ms", "num_gaps"), np.hstack(self._per_request), strict=True))

    def stalls(self) -> NDArray[np.float64]:
        """Three rows: the record's number, the start in ms from its first token, and the length."""
        self._stalls = [np.hstack(self._stalls)]
        return self._stalls[0]


def histogram_percentile_ms(histogram: NDArray[np.int64], rank: float) -> float | None:
    if not histogram.any():
        return None
    index = int(np.searchsorted(np.cumsum(histogram), histogram.sum() * rank / 100))
    return math.exp((index + 0.5) / _BINS_PER_E) / 1000
