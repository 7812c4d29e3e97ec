"""The parts of `simulate` that size a fleet over time: by the hour, and under an autoscaler."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

from tokenlane.commands.simulate_output import describe_backends, print_line
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.experiment_plan import run_in_processes
from tokenlane.lab.jobs import LabError
from tokenlane.lab.sizing import HOUR_S, PERIOD_S, Period, all_periods, busiest_periods, size_each
from tokenlane.lab.tables import figure, print_table

_GOOD_PCT = 99


class _Fleet(NamedTuple):
    sizes: list[int]
    good_pct: str
    gpu_hours: float


def is_long(experiment: Experiment) -> bool:
    workload = experiment.workload
    return not workload.users and workload.timed_jobs()[-1].at_s > HOUR_S


def size_by_hour(title: str, experiments: dict[str, Experiment], good_pct: float) -> None:
    """Prints the backends that each hour needs, and that the peak does."""
    periods = busiest_periods(next(iter(experiments.values())).workload.timed_jobs())
    sizes = {
        name: _joined(run_in_processes(_sizing_tasks(experiment, periods, good_pct)))
        for name, experiment in experiments.items()
    }
    rows = [
        [
            _after_start(period.start_s // HOUR_S * HOUR_S),
            _after_start(period.start_s),
            f"{period.num_requests / PERIOD_S:.2f}",
            *(figure(each[number] if number < len(each) else None) for each in sizes.values()),
        ]
        for number, period in enumerate(periods)
    ]
    headings = ["hour", "busiest from", "requests a second", *(f"backends, {n}" for n in sizes)]
    print_table(f"{title}, by the busiest ten minutes of each hour", headings, rows)
    for name, counts in sizes.items():
        peak = None if None in counts else max(filter(None, counts))
        print_line(f"{name} keeps {good_pct:g}% good {describe_backends(peak)}")


def autoscale(
    title: str, experiments: dict[str, Experiment], start_s: float, paths: dict[str, Path]
) -> None:
    """Prints an autoscaled fleet beside a fixed one, and beside the least that could serve."""
    rows = []
    for name, experiment in experiments.items():
        fleets = _compare_fleets(experiment, start_s, paths.get(name))
        least_hours = fleets["least"].gpu_hours if "least" in fleets else None
        for kind, (counts, good, hours) in fleets.items():
            sizes = " to ".join(map(str, sorted({min(counts), max(counts)})))
            ratio = figure(least_hours and hours / least_hours, 2)
            rows.append([name, kind, sizes, good, figure(hours, 2), ratio])
    headings = ["policy", "fleet", "backends", "good %", "GPU-hours", "times the least"]
    print_table(f"{title}, with backends that take {start_s:g} s to start", headings, rows)
    print_line(
        f"The least is the smallest fleet that keeps {_GOOD_PCT}% of each ten minutes good, were"
        " it to start and stop in no time. It is left out if no fleet does."
    )


def _compare_fleets(experiment: Experiment, start_s: float, out: Path | None) -> dict[str, _Fleet]:
    _check_one_pool(experiment)
    jobs = experiment.workload.timed_jobs()
    periods, duration_s = all_periods(jobs), jobs[-1].at_s
    tasks: dict[str, Callable[[], Any]] = {"scaled": partial(experiment.autoscale, start_s, out)}
    results = run_in_processes(tasks | _sizing_tasks(experiment, periods, _GOOD_PCT))
    summary, history, gpu_hours = results.pop("scaled")
    serving = [each.serving for each in history]
    fleets = {"autoscaled": _Fleet(serving, figure(summary.good_pct, 2), gpu_hours)}
    if (least := _joined(results)) and None not in least:
        peak = max(counts := list(filter(None, least)))
        fixed = experiment._replace(fleet=experiment.fleet._replace(num_backends=peak))
        good = figure(run_in_processes({"fixed": fixed.run})["fixed"].good_pct, 2)
        fleets["fixed for the peak"] = _Fleet([peak], good, peak * duration_s / HOUR_S)
        hours = [min(PERIOD_S, duration_s - period.start_s) / HOUR_S for period in periods]
        fleets["least"] = _Fleet(counts, f"{_GOOD_PCT} or more", sum(map(mul, hours, counts)))
    return fleets


def _sizing_tasks(
    experiment: Experiment, periods: Sequence[Period], good_pct: float
) -> dict[str, Callable[[], Any]]:
    """A task for each core. A task sizes periods in a row, as each gives a guess for the next."""
    size = math.ceil(len(periods) / (os.cpu_count() or 1)) or 1
    return {
        f"from period {first}": partial(
            size_each, experiment, periods[first : first + size], good_pct
        )
        for first in range(0, len(periods), size)
    }


def _joined(results: dict[str, list[int | None]]) -> list[int | None]:
    counts = [count for each in results.values() for count in each]
    return counts[: counts.index(None) + 1] if None in counts else counts


def _check_one_pool(experiment: Experiment) -> None:
    kinds = {(each.role, each.models) for each in experiment.load().config.backends}
    if experiment.fleet.num_prefill or len(kinds) > 1:
        raise LabError("--autoscale scales one pool, so all backends need the same role and models")


def _after_start(at_s: float) -> str:
    return f"+{at_s // HOUR_S:.0f}:{at_s % HOUR_S // 60:02.0f}"
