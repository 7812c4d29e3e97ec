"""Least squares with weights that cannot be negative, for the few costs of a step-time model.

It is plain Python, because importing NumPy would add 15 MB and its threads to every worker.
"""

import math
from collections.abc import Sequence
from operator import mul

Matrix = Sequence[Sequence[float]]

_TOLERANCE = 1e-9


def solve_non_negative(
    gram: Matrix, moments: Sequence[float], ridges: Sequence[float], guess: Sequence[float] = ()
) -> list[float]:
    """Solves the normal equations by the active-set method of Lawson and Hanson.

    Each of `ridges` is a positive share of its feature's entry on the diagonal. With an earlier
    solution as the `guess`, it usually takes one round.
    """
    scales = {i: math.sqrt(row[i]) for i, row in enumerate(gram) if row[i] > 1e-100}
    weights = [guess[i] if guess and i in scales else 0.0 for i in range(len(gram))]
    used = [i for i in scales if weights[i]]
    least_gain = _TOLERANCE * max((abs(moments[i]) / scales[i] for i in scales), default=0.0)
    for _ in range(4 * len(gram)):  # rounding could make it go in circles
        found = dict(zip(used, _solve(gram, moments, ridges, used), strict=True))
        if blocking := [(weights[i] / (weights[i] - w), i) for i, w in found.items() if w < 0]:
            share, first = min(blocking)
            for i in used:
                weights[i] = max(0.0, weights[i] + share * (found[i] - weights[i]))
            weights[first] = 0.0
            used.remove(first)
            continue
        weights = [found.get(i, 0.0) for i in range(len(gram))]
        gains = [
            ((moments[i] - sum(map(mul, gram[i], weights))) / scales[i], i)
            for i in scales.keys() - found
        ]
        if not gains or max(gains)[0] <= least_gain:
            break
        used.append(max(gains)[1])
    return weights


def _solve(
    gram: Matrix, moments: Sequence[float], ridges: Sequence[float], used: list[int]
) -> list[float]:
    """Solves by Gaussian elimination, which needs no pivoting thanks to the ridge."""
    rows = [[gram[i][j] for j in used] + [moments[i]] for i in used]
    for place, index in enumerate(used):
        rows[place][place] *= 1 + ridges[index]
    pivots = []
    while rows:
        (scale, *cells), *rest = rows
        pivots.append(pivot := [cell / scale for cell in cells])
        rows = [[a - row[0] * b for a, b in zip(row[1:], pivot, strict=True)] for row in rest]
    solution: list[float] = []
    for pivot in reversed(pivots):
        solution.insert(0, pivot[-1] - sum(map(mul, pivot, solution)))
    return solution
