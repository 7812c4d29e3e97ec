"""Measures a subject and its peers in turns, so that a noisy machine treats them alike."""

import sys
from collections.abc import Callable
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table


def print_rounds(
    names: list[str],
    num_rounds: int,
    measure: Callable[[str, int], Any],
    better: Callable[..., list[float]],
) -> None:
    """`measure(name, round)` gives a named tuple, and `better` is `min` or `max`."""
    runs: dict[str, list[Any]] = {name: [] for name in names}
    for number in range(num_rounds):
        print(f"round {number + 1} of {num_rounds}", file=sys.stderr)
        for name, figures in runs.items():
            figures.append(measure(name, number))

    table = Table("median of rounds", *names, "ratio to better peer (range)" if names[1:] else "")
    for index, field in enumerate(runs[names[0]][0]._fields):
        ours, *theirs = columns = [[run[index] for run in figures] for figures in runs.values()]
        cells = [f"{median(column):.2f}" for column in columns]
        if theirs:
            best = better(theirs, key=median)
            ratios = [own / other for own, other in zip(ours, best, strict=True)]
            cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        table.add_row(field, *cells)
    Console(width=110).print(table)
