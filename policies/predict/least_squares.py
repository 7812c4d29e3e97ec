"""Least squares with weights that cannot be negative, for the few costs of a step-time model.

It is plain Python, because importing NumPy would add 15 MB and its threads to every worker.
"""

import math
from collections.abc import Sequence

Matrix = Sequence[Sequence[float]]


def solve_non_negative(
    gram: Matrix, moments: Sequence[float], ridges: Sequence[float]
) -> list[float]:
    """Solves the normal equations, and drops the most negative feature until none is negative.

    Each of `ridges` is a positive share of its feature's entry on the diagonal.
    """
    used = [index for index, row in enumerate(gram) if row[index] > 1e-100]
    while used:
        found = dict(zip(used, _solve(gram, moments, ridges, used), strict=True))
        worst = min(used, key=lambda index: found[index] * math.sqrt(gram[index][index]))
        if found[worst] >= 0:
            return [found.get(index, 0.0) for index in range(len(gram))]
        used.remove(worst)
    return [0.0] * len(gram)


def _solve(
    gram: Matrix, moments: Sequence[float], ridges: Sequence[float], used: list[int]
) -> list[float]:
    """Solves by Gauss-Jordan elimination, which needs no pivoting thanks to the ridge."""
    rows = [[gram[i][j] for j in used] + [moments[i]] for i in used]
    for place, index in enumerate(used):
        rows[place][place] *= 1 + ridges[index]
    for place in range(len(used)):
        pivot = [cell / rows[place][place] for cell in rows[place]]
        rows = [[a - row[place] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[place] = pivot
    return [row[-1] for row in rows]
