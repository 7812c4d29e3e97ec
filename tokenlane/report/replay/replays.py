"""Replays one sample with many sets of changes, and remembers each result."""

import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from tokenlane.lab.jobs import Job
from tokenlane.lab.simulation import Simulation
from tokenlane.lab.summary import Summary, by_class, summarise
from tokenlane.report.columns import Mask
from tokenlane.report.replay.sample import Sample
from tokenlane.report.replay.scenario import Scenario
from tracing.records import Record

Changes = tuple[str, ...]

# Near a fleet's limit, a small error in a learnt profile moves the misses a lot.
_SLOWDOWNS = 1.1, 1.25
_AGREEING_RATIO = 2.0
_FEW_MISSES = 3


class ReplayResult(NamedTuple):
    """The results of a replay's scored requests."""

    good: Mask
    classes: dict[str, Summary]

    @classmethod
    def of(cls, records: Iterable[Record], scored: Mask) -> "ReplayResult":
        kept = list(compress(records, scored))
        classes = {name: summarise(each) for name, each in by_class(kept).items()}
        return cls(np.array([record.good for record in kept]), classes)


def replay(jobs: list[Job], scored: Mask, scenario: Scenario) -> ReplayResult:
    return ReplayResult.of(Simulation(scenario.setup(), scenario.fleet()).run(jobs), scored)


class Replays:
    """The replays of one sample, each of which is run once and named by its changes."""

    def __init__(self, scenario: Scenario, sample: Sample, counted: Mask) -> None:
        """`counted` marks the run's requests whose misses a replay is expected to explain."""
        self.sample = sample
        self.recorded = ReplayResult.of(sample.records, sample.scored)
        self._counted = counted[sample.rows][sample.scored]
        self.num_counted = int(self._counted.sum())
        self._num_recorded_misses = int((self._counted & ~self.recorded.good).sum())
        self._as_recorded = scenario
        self._results: dict[Changes, ReplayResult] = {}
        self._match_speed()

    @property
    def doubt(self) -> str:
        """Why the replay cannot be trusted. It is empty if it misses about as often as the run."""
        fewer, more = sorted([self.misses(()), self._num_recorded_misses])
        if more <= _AGREEING_RATIO * fewer + _FEW_MISSES:
            return ""
        return (
            f"the replay does not reproduce the run ({self.misses(()):,} misses where it had "
            f"{self._num_recorded_misses:,}), so the records lack something, such as load from "
            "other clients or a limit of the engines"
        )

    @property
    def tried(self) -> list[Changes]:
        return [changes for changes in self._results if changes]

    def result(self, changes: Changes) -> ReplayResult:
        self.run_all([changes])
        return self._results[changes]

    def misses(self, changes: Changes) -> int:
        return int((self._counted & ~self.result(changes).good).sum())

    def good_pct(self, changes: Changes) -> float:
        return float(100 * self.result(changes).good.mean())

    def run_all(self, wanted: Iterable[Changes]) -> None:
        """Runs the replays that are not yet known, in parallel on all cores."""
        new = {each: self.scenario.changed(each) for each in wanted if each not in self._results}
        run = partial(replay, self.sample.jobs, self.sample.scored)
        if (num_processes := min(len(new), os.cpu_count() or 1)) > 1:
            with ProcessPoolExecutor(num_processes) as pool:
                self._results.update(zip(new, pool.map(run, new.values()), strict=True))
        else:
            self._results.update(zip(new, map(run, new.values()), strict=True))

    def _match_speed(self) -> None:
        """Stretches or shrinks the servers' times a little, if that makes the replay faithful."""
        self._set_slowdown(1.0)
        unchanged, power = self._results, 1 if self.misses(()) < self._num_recorded_misses else -1
        for slowdown in _SLOWDOWNS:
            if self.doubt:
                self._set_slowdown(slowdown**power)
        if self.doubt:
            self._set_slowdown(1.0)
            self._results = unchanged

    def _set_slowdown(self, slowdown: float) -> None:
        self.slowdown = slowdown
        self.scenario = self._as_recorded.with_each(lambda server: server.slowed(slowdown))
        self._results = {}
