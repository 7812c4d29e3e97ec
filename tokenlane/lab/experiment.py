"""One set-up to simulate. It holds only plain values, so that it can go to another process."""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.config_reader import parse_yaml
from proxy.setup import Setup, Source
from tokenlane.lab.record_files import write_records
from tokenlane.lab.search import fewest_backends, highest_rate
from tokenlane.lab.simulation import Fleet, Simulation
from tokenlane.lab.summary import ALL, RunSummary
from tokenlane.lab.workload import Workload
from tracing.records import new_header


class Finding(NamedTuple):
    value: float | None
    summary: RunSummary | None
    """Of the run at that value."""


class Experiment(NamedTuple):
    source: Source
    config: bytes
    workload: Workload
    fleet: Fleet

    def with_policy(self, name: str) -> "Experiment":
        """The config's options stay if it names that policy itself."""
        tree = parse_yaml(self.config)
        routing = tree.get("routing")
        if not (isinstance(routing, dict) and routing.get("policy") == name):
            # A path on the command line counts from the working folder, not from the config's.
            tree["routing"] = {"policy": str(Path.cwd() / name) if ".py:" in name else name}
        return self._replace(config=json.dumps(tree, default=str).encode())

    def with_pools(self, num_prefill: int, mode: str) -> "Experiment":
        tree = parse_yaml(self.config)
        tree["disaggregation"] = {**(tree.get("disaggregation") or {}), "mode": mode}
        fleet = self.fleet._replace(num_prefill=num_prefill)
        return self._replace(config=json.dumps(tree, default=str).encode(), fleet=fleet)

    def load(self) -> Setup:
        return self.source.load(self.config, needs_backends=False)

    def run(self, out: Path | None = None) -> RunSummary:
        setup, jobs = self.load(), self.workload.jobs()
        records = Simulation(setup, self.fleet, self.workload.seed).run(jobs)
        if out:
            described = msgspec.to_builtins(self.fleet._asdict()) | setup.described
            header = new_header("simulate", msgspec.to_builtins(self.workload), described)
            write_records(out, header, records)
        return RunSummary.of(jobs, records)

    def find_rate(self, good_pct: float) -> Finding:
        @cache
        def run_at(rate: float) -> RunSummary:
            return self._replace(workload=replace(self.workload, rate=rate)).run()

        start = self.workload.mean_rate()
        rate = highest_rate(lambda rate: run_at(rate).classes[ALL].good_pct >= good_pct, start)
        return Finding(rate, run_at(rate) if rate and rate < math.inf else None)

    def find_backends(self, good_pct: float) -> Finding:
        @cache
        def run_on(count: int) -> RunSummary:
            return self._replace(fleet=self.fleet._replace(num_backends=count)).run()

        start = self.fleet.num_backends
        count = fewest_backends(
            lambda count: run_on(count).classes[ALL].good_pct >= good_pct, start
        )
        return Finding(count, run_on(count) if count else None)
