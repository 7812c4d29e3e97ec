"""An online linear fit with weights that cannot be negative, for durations of any size."""

import math
from collections.abc import Sequence
from operator import mul
from statistics import median
from typing import NamedTuple

from policies.predict.least_squares import solve_non_negative

_MEMORY_SAMPLES = 150
_FIRST_SAMPLES, _SETTLED_SAMPLES = 8, 16
_SOLVE_EVERY = 4
# Past this log ratio to its prediction, a sample counts for less.
_OUTLIER = 0.25
_LEVEL_GAIN = 0.1
# Past this log ratio, a sample may be the first of its kind, so it is fitted at once.
_SURPRISE = 1.5


class Sums(NamedTuple):
    """All that a fit keeps of its samples."""

    num_samples: int
    gram: list[list[float]]
    moments: list[float]


class Fit:
    """Least squares on the relative error, which forgets old samples."""

    def __init__(self, doubts: Sequence[float]) -> None:
        """Starts a fit. While two features look alike, the one with less doubt gets the weight."""
        self._doubts = doubts
        self._gram = [[0.0] * len(doubts) for _ in doubts]
        self._moments = [0.0] * len(doubts)
        self.weights = [0.0] * len(doubts)
        self.num_samples = 0
        self._first: list[tuple[Sequence[float], float]] = []

    @property
    def sums(self) -> Sums:
        return Sums(self.num_samples, self._gram, self._moments)

    def restore(self, sums: Sums) -> None:
        self.num_samples, self._gram, self._moments = sums
        self._solve()

    def learn(self, features: Sequence[float], value: float) -> float:
        """Returns how far off the prediction was, as the log of the value over it."""
        self.num_samples += 1
        if self.num_samples <= _FIRST_SAMPLES:
            self._learn_first(features, value)
            return 0.0
        # Rounding can leave a feature, and so a prediction, just below zero.
        predicted = max(0.0, sum(map(mul, self.weights, features))) or value
        ratio, importance = math.log(value / predicted), 1 / max(value, predicted) ** 2
        error = abs(ratio)
        if is_settled := self.num_samples > _SETTLED_SAMPLES:
            importance *= _OUTLIER / max(error, _OUTLIER)
            self._rescale(features, math.exp(_LEVEL_GAIN * max(-_OUTLIER, min(ratio, _OUTLIER))))
        self._add(features, value, importance)
        if not (is_settled and self.num_samples % _SOLVE_EVERY and error < _SURPRISE):
            self._solve()
        return ratio

    def _learn_first(self, features: Sequence[float], value: float) -> None:
        """Fits the first samples together, or one that is far too short would outweigh hundreds."""
        self._first.append((features, value))
        if len(self._first) == _FIRST_SAMPLES:
            usual = median(value for _, value in self._first)
            for features, value in self._first:
                self._add(features, value, 1 / max(value, usual) ** 2)
            self._solve()

    def _rescale(self, features: Sequence[float], level: float) -> None:
        """Makes the past slower or faster in these features. Forgetting alone never catches up.

        After a change of speed every new sample is an outlier, and counts for next to nothing.
        """
        scales = [1 / level if each else 1.0 for each in features]
        self._moments = list(map(mul, self._moments, scales))
        self._gram = [
            [cell * own * other for cell, other in zip(row, scales, strict=True)]
            for row, own in zip(self._gram, scales, strict=True)
        ]

    def _add(self, features: Sequence[float], value: float, importance: float) -> None:
        kept, weighted = 1 - 1 / _MEMORY_SAMPLES, [importance * each for each in features]
        self._moments = [kept * m + w * value for m, w in zip(self._moments, weighted, strict=True)]
        self._gram = [
            [kept * cell + w * f for cell, f in zip(row, features, strict=True)]
            for row, w in zip(self._gram, weighted, strict=True)
        ]

    def _solve(self) -> None:
        ridges = [doubt / min(self.num_samples, _MEMORY_SAMPLES) for doubt in self._doubts]
        self.weights = solve_non_negative(self._gram, self._moments, ridges, self.weights)
