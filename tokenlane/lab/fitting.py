"""Fits unit costs to measured durations, and estimates how certain they are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from policies.predict.least_squares import solve_non_negative

# However well the points agree, a timing is not trusted to be better than this.
_MIN_NOISE = 0.005
# A cost is kept if it removes this many times the variance of the noise: two standard errors.
_NOTABLE_GAIN = 4
_RIDGE = 1e-12
# Live traffic is noisy, and its kinds of work often rise and fall together.
_NOISY_RIDGE = 1e-6


class Timing(NamedTuple):
    """One measured duration, and the work that was done in it."""

    work: Sequence[float]
    """The amount of each kind of work."""
    duration_s: float


def fit_relative(work: NDArray[np.float64], durations: NDArray[np.float64]) -> list[float]:
    """The cost of each column of `work` that leaves the least relative error in the durations."""
    return _fit(work / durations[:, None], _NOISY_RIDGE)


def _fit(work: NDArray[np.float64], ridge: float) -> list[float]:
    """Fits rows of work that have each been divided by their duration."""
    ridges = [ridge] * work.shape[1]
    return solve_non_negative((work.T @ work).tolist(), work.sum(axis=0).tolist(), ridges)


class CostFit:
    """A least-squares fit of a cost to each kind of work, on relative error and never below 0."""

    def __init__(self, samples: Sequence[Timing], kinds: Sequence[int] | None = None) -> None:
        """Fits the costs of `kinds`, which are indexes into `work`, and leaves the others at 0."""
        self.samples = samples
        self.kinds = list(range(len(samples[0].work)) if kinds is None else kinds)
        self._work = np.array([np.divide(each.work, each.duration_s) for each in samples])
        self._units = np.linalg.norm(self._work, axis=0).clip(min=1e-300)
        is_fitted = np.isin(range(len(self._units)), self.kinds)
        self.costs = _fit(self._work * is_fitted, _RIDGE)

    def predict_s(self, work: Sequence[float]) -> float:
        return float(np.dot(self.costs, work))

    def relative_error(self, work: Sequence[float]) -> float:
        """The standard error of `predict_s`, divided by the prediction.

        It is huge for a kind of work that never varied independently of the others.
        """
        degrees_of_freedom = len(self.samples) - len(self.kinds)
        if degrees_of_freedom < 1 or not (predicted_s := self.predict_s(work)):
            return math.inf
        noise = max(_MIN_NOISE, math.sqrt(self._squared_error(self.costs) / degrees_of_freedom))
        seen, asked = (self._work / self._units)[:, self.kinds], (work / self._units)[self.kinds]
        gram = seen.T @ seen + _RIDGE * np.eye(len(self.kinds))
        return noise * math.sqrt(asked @ np.linalg.solve(gram, asked)) / predicted_s

    def without_needless(self, optional: Sequence[int]) -> "CostFit":
        """Fits again without those `optional` costs that explain no more than noise would."""
        error = self._squared_error(self.costs)
        noise = max(_MIN_NOISE**2, error / max(1, len(self.samples) - sum(map(bool, self.costs))))
        simpler = [
            CostFit(self.samples, [each for each in self.kinds if each != kind])
            for kind in optional
            if kind in self.kinds
        ]
        best = min(simpler, key=lambda fit: fit._squared_error(fit.costs), default=None)
        if best is None or best._squared_error(best.costs) - error > _NOTABLE_GAIN * noise:
            return self
        return best.without_needless(optional)

    def held_out_errors(self) -> list[float]:
        """Each point's relative error in a fit to all the others."""
        errors = []
        for index, held in enumerate(self.samples if len(self.samples) > 1 else ()):
            rest = CostFit([*self.samples[:index], *self.samples[index + 1 :]], self.kinds)
            errors.append(abs(rest.predict_s(held.work) / held.duration_s - 1))
        return errors

    def _squared_error(self, costs: list[float]) -> float:
        return float(np.sum((self._work @ costs - 1) ** 2))
