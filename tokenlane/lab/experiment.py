"""Simulates one workload on one fleet, or searches for the most that the fleet can take."""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.config.setup import Setup, Source
from tokenlane.lab.autoscaler import Autoscaler, FleetSize
from tokenlane.lab.record_files import write_records
from tokenlane.lab.search import fewest_backends, highest_rate, most_users
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tokenlane.lab.summary import AnySummary, ClosedLoopSummary, RunSummary
from tokenlane.lab.workload import Workload
from tracing.records import new_header


class Limit(NamedTuple):
    """The result of a search: a rate, a number of backends or a number of users."""

    value: float | None
    summary: AnySummary | None
    """The figures of the run at that value."""


class Autoscaled(NamedTuple):
    summary: AnySummary
    history: list[FleetSize]
    gpu_hours: float


class Experiment(NamedTuple):
    """A config, a workload and a fleet. It holds plain values, so it can go to another process."""

    source: Source
    config: bytes
    """The config as JSON, with its variables already filled in."""
    workload: Workload
    fleet: SimulatedFleet
    hardware: str = ""
    """Where the fleet's profiles came from."""

    def with_policy(self, name: str) -> "Experiment":
        """A copy with this routing policy. If the config names the same one, its options stay."""
        routing = json.loads(self.config).get("routing") or {}
        if routing.get("policy") == name:
            return self
        # A path on the command line counts from the working folder, not from the config's.
        policy = str(Path.cwd() / name) if ".py:" in name else name
        return self._with_sections(routing={"policy": policy})

    def with_pools(self, num_prefill: int, mode: str) -> "Experiment":
        section = json.loads(self.config).get("disaggregation") or {}
        fleet = self.fleet._replace(num_prefill=num_prefill)
        return self._with_sections(disaggregation=section | {"mode": mode})._replace(fleet=fleet)

    def _with_sections(self, **sections: object) -> "Experiment":
        return self._replace(config=json.dumps(json.loads(self.config) | sections).encode())

    def with_users(self, count: int) -> "Experiment":
        assert self.workload.users
        users = replace(self.workload.users, count=count)
        return self._replace(workload=replace(self.workload, users=users))

    def load(self) -> Setup:
        return self.source.load_tree(json.loads(self.config), needs_backends=False)

    def run(self, out: Path | None = None) -> AnySummary:
        setup = self.load()
        return self._run(Simulation(setup, self.fleet, self.workload.seed), setup, out)

    def autoscale(self, start_s: float, out: Path | None = None) -> Autoscaled:
        """Runs with an autoscaler, whose backends take that long to start."""
        setup = self.load()
        autoscaler = Autoscaler(
            simulation := Simulation(setup, self.fleet, self.workload.seed), start_s
        )
        return Autoscaled(
            self._run(simulation, setup, out), autoscaler.history, autoscaler.gpu_hours
        )

    def _run(self, simulation: Simulation, setup: Setup, out: Path | None) -> AnySummary:
        summary: AnySummary
        if self.workload.users:
            records = simulation.play(closed_loop := self.workload.closed_loop())
            summary = ClosedLoopSummary.of(closed_loop)
        else:
            records = simulation.run(jobs := self.workload.jobs())
            summary = RunSummary.of(jobs, records)
        if out:
            described = msgspec.to_builtins(self.fleet._asdict()) | setup.described
            described |= {
                "hardware": self.hardware,
                "preemptions": sum(
                    s.scheduler.totals.preemptions for s in simulation.servers.values()
                ),
                "labels": [backend.labels for backend in simulation.servers],
                "roles": [backend.role for backend in simulation.servers],
            }
            header = new_header("simulate", self.workload.described, described)
            write_records(out, header, records)
        return summary

    def find_rate(self, good_pct: float) -> Limit:
        @cache
        def run_at(rate: float) -> AnySummary:
            return self._replace(workload=replace(self.workload, rate=rate)).run()

        start = self.workload.mean_rate()
        rate = highest_rate(lambda rate: run_at(rate).good_pct >= good_pct, start)
        return Limit(rate, run_at(rate) if rate and rate < math.inf else None)

    def find_backends(self, good_pct: float) -> Limit:
        @cache
        def run_on(count: int) -> AnySummary:
            return self._replace(fleet=self.fleet._replace(num_backends=count)).run()

        start = self.fleet.num_backends
        count = fewest_backends(lambda count: run_on(count).good_pct >= good_pct, start)
        return Limit(count, run_on(count) if count else None)

    def find_users(self, good_pct: float) -> Limit:
        @cache
        def run_with(count: int) -> AnySummary:
            return self.with_users(count).run()

        assert self.workload.users
        start = self.workload.users.count
        count = most_users(lambda count: run_with(count).good_pct >= good_pct, start)
        return Limit(count, run_with(count) if count else None)
