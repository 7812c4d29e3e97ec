"""An online linear fit with weights that cannot be negative, for durations of any size."""

import math
from collections.abc import Sequence
from operator import mul
from statistics import median
from typing import NamedTuple

_MEMORY_SAMPLES = 150
_SETTLED_SAMPLES = 16
_RECENT_SAMPLES = 16
_SOLVE_EVERY = 4
_REWEIGH_AT = (8, 16, 32)
_REWEIGH_ROUNDS = 4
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
        self._unseen_for = [0] * len(doubts)
        self._first_samples: list[tuple[Sequence[float], float]] = []

    @property
    def sums(self) -> Sums:
        return Sums(self.num_samples, self._gram, self._moments)

    def restore(self, sums: Sums) -> None:
        self.num_samples, self._gram, self._moments = sums
        self._first_samples = []
        self._solve()

    def learn(self, features: Sequence[float], value: float) -> float:
        """Returns how far off the prediction was, as the size of the log ratio."""
        # Rounding can leave a feature, and so a prediction, just below zero.
        predicted = max(0.0, sum(map(mul, self.weights, features))) or value
        error = math.log(value / predicted)
        importance, level = 1 / value**2, 1.0
        is_settled = self.num_samples >= _SETTLED_SAMPLES
        if is_settled:
            importance = _importance(value, predicted)
            # Forgetting alone is slow to follow a change of speed, so the past is scaled too.
            level = math.exp(_LEVEL_GAIN * max(-_OUTLIER, min(error, _OUTLIER)))
        # A weight that no recent sample bears on stays, or it would drift with no correction.
        self._unseen_for = [
            0 if f else n + 1 for f, n in zip(features, self._unseen_for, strict=True)
        ]
        levels = [level if count < _RECENT_SAMPLES else 1.0 for count in self._unseen_for]
        self._add(features, value, importance, 1 - 1 / _MEMORY_SAMPLES, levels)
        if len(self._first_samples) == self.num_samples < _REWEIGH_AT[-1]:
            self._first_samples.append((features, value))
        self.num_samples += 1
        if self.num_samples in _REWEIGH_AT and len(self._first_samples) == self.num_samples:
            self._reweigh()
        elif is_settled and self.num_samples % _SOLVE_EVERY and abs(error) < _SURPRISE:
            self.weights = list(map(mul, self.weights, levels))
        else:
            self._solve()
        return abs(error)

    def _add(
        self,
        features: Sequence[float],
        value: float,
        importance: float,
        kept: float,
        levels: Sequence[float],
    ) -> None:
        """Scales the past so that each weight comes out at its level, and adds the sample."""
        rows = [(kept / d, importance * f) for d, f in zip(levels, features, strict=True)]
        self._moments = [k * m + w * value for m, (k, w) in zip(self._moments, rows, strict=True)]
        self._gram = [
            [k * cell / d + w * f for cell, d, f in zip(row, levels, features, strict=True)]
            for row, (k, w) in zip(self._gram, rows, strict=True)
        ]

    def _reweigh(self) -> None:
        """Fits the first samples again, each judged by the others.

        They came with no prediction to check them by. One that is far too short would outweigh
        hundreds, and the true ones after it would be taken for outliers.
        """
        samples, size = self._first_samples, len(self._doubts)
        usual = median(value for _, value in samples)
        importances = [1 / max(value, usual) ** 2 for _, value in samples]
        for _ in range(_REWEIGH_ROUNDS):
            self._gram, self._moments = [[0.0] * size for _ in range(size)], [0.0] * size
            for (features, value), importance in zip(samples, importances, strict=True):
                self._add(features, value, importance, 1.0, [1.0] * size)
            self._solve()
            importances = [
                _importance(value, sum(map(mul, self.weights, features)) or value)
                for features, value in samples
            ]

    def _solve(self) -> None:
        """Drops the feature that comes out most negative, until none does."""
        gram = self._gram
        used = [index for index, row in enumerate(gram) if row[index] > 1e-100]
        found: dict[int, float] = {}
        while used:
            found = dict(zip(used, self._solve_for(used), strict=True))
            worst = min(used, key=lambda index: found[index] * math.sqrt(gram[index][index]))
            if found[worst] >= 0:
                break
            used.remove(worst)
            found = {}
        self.weights = [found.get(index, 0.0) for index in range(len(gram))]

    def _solve_for(self, used: list[int]) -> list[float]:
        """Solves by Gauss-Jordan elimination, which needs no pivoting thanks to the ridge."""
        rows = [[self._gram[i][j] for j in used] + [self._moments[i]] for i in used]
        for place, index in enumerate(used):
            rows[place][place] *= 1 + self._doubts[index] / min(self.num_samples, _MEMORY_SAMPLES)
        for place in range(len(used)):
            pivot = [cell / rows[place][place] for cell in rows[place]]
            rows = [[a - row[place] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
            rows[place] = pivot
        return [row[-1] for row in rows]


def _importance(value: float, predicted: float) -> float:
    return _OUTLIER / max(abs(math.log(value / predicted)), _OUTLIER) / max(value, predicted) ** 2
