"""Cuts a long run into periods, and finds the fewest backends that each needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tokenlane.lab.experiment import Experiment
from tokenlane.lab.jobs import Job
from tokenlane.lab.search import fewest_backends
from tokenlane.lab.simulation import Simulation

HOUR_S = 3600
PERIOD_S = 600
# A period begins with empty caches and queues, so this much before it is run and not scored.
_LEAD_IN_S = 60
# To compare the loads of periods, a token of an answer counts as this many of a prompt.
_OUTPUT_WEIGHT = 10


class Period(NamedTuple):
    start_s: float
    jobs: list[Job]
    """Its jobs and those of its lead-in, with times from the start of the lead-in."""
    num_lead_in: int

    @property
    def num_requests(self) -> int:
        return len(self.jobs) - self.num_lead_in


def all_periods(jobs: list[Job]) -> list[Period]:
    """Every period of the run. The jobs must be in order of time, with none following another."""
    return [_period(jobs, start_s) for start_s in range(0, math.ceil(jobs[-1].at_s), PERIOD_S)]


def busiest_periods(jobs: list[Job]) -> list[Period]:
    """The busiest period of each hour that has requests."""
    times_s = [job.at_s for job in jobs]
    totals = list(accumulate(map(_work_of, jobs), initial=0))

    def work_from(start_s: int) -> int:
        first, last = (bisect_left(times_s, at_s) for at_s in (start_s, start_s + PERIOD_S))
        return totals[last] - totals[first]

    hours_s = sorted({int(at_s // HOUR_S) * HOUR_S for at_s in times_s})
    starts_s = [range(hour_s, hour_s + HOUR_S - PERIOD_S + 1, 60) for hour_s in hours_s]
    return [_period(jobs, max(each, key=work_from)) for each in starts_s]


def size_each(experiment: Experiment, periods: Sequence[Period], pct: float) -> list[int | None]:
    """The fewest backends that keep `pct` of each period good. It ends at one that none can."""

    def is_good(period: Period, count: int) -> bool:
        fleet = experiment.fleet._replace(num_backends=count)
        simulation = Simulation(experiment.load(), fleet, experiment.workload.seed)
        return simulation.keeps_good(period.jobs, period.num_lead_in, pct)

    counts: list[int | None] = []
    guess, guess_work = experiment.fleet.num_backends, 0
    for period in periods:
        if not period.num_requests:
            counts.append(1)
            continue
        work = sum(map(_work_of, period.jobs))
        start = max(1, round(guess * work / (guess_work or work)))
        if (count := fewest_backends(partial(is_good, period), min(start, 4 * guess))) is None:
            return [*counts, None]
        counts.append(count)
        guess, guess_work = count, work
    return counts


def _period(jobs: list[Job], start_s: float) -> Period:
    first, scored, last = (
        bisect_left(jobs, at_s, key=lambda job: job.at_s)
        for at_s in (start_s - _LEAD_IN_S, start_s, start_s + PERIOD_S)
    )
    own = [job._replace(at_s=job.at_s - jobs[first].at_s) for job in jobs[first:last]]
    return Period(start_s, own, scored - first)


def _work_of(job: Job) -> int:
    return job.prompt_tokens + _OUTPUT_WEIGHT * job.output_tokens
