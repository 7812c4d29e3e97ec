"""Plots the simulated share of requests within target against the load, for several routers."""

import argparse
import json
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

from proxy.config.reader import parse_yaml
from proxy.config.setup import Source
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.lab.summary import RunSummary
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Workload

_CONFIG = Path(__file__).parents[1] / "mooncake.yaml"
_NUM_BACKENDS = 8
_OURS = "Tokenlane, slo"
_RULES = {
    _OURS: "slo",
    "vllm-router, kv_aware": "prefix_load",
    "SMG and vllm-router, cache_aware": "cache_aware",
    "llm-d, scorers": "benchmarks.baselines:LlmdScores",
    "llm-d, sticky": "benchmarks.baselines:LlmdSticky",
    "Dynamo": "benchmarks.baselines:Dynamo",
}


def measure(experiment: Experiment) -> RunSummary:
    summary = experiment.run()
    assert isinstance(summary, RunSummary)
    return summary


def plot(rates: list[float], curves: Mapping[str, list[float]], out: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panel = figure.subplots()
    for name, shares in curves.items():
        panel.plot(rates, shares, marker=".", label=name, linewidth=3 if name == _OURS else 1.2)
    panel.set_title(f"Simulated: {_NUM_BACKENDS} H100s, with each router's rule reimplemented")
    panel.set(xlabel="requests a second", ylabel="requests within their targets, %", xticks=rates)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(axis="y", alpha=0.3)
    panel.legend(loc="lower left", frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="Mooncake's conversation trace")
    parser.add_argument("--rates", type=float, nargs="+", default=[8, 9, 10, 11, 12])
    parser.add_argument("--requests", type=int, help="the whole trace by default")
    parser.add_argument("--out", type=Path, default=Path("docs/goodput.png"))
    options = parser.parse_args()

    config = json.dumps(parse_yaml(_CONFIG.read_bytes())).encode()
    experiments = [
        Experiment(
            Source(),
            config,
            Workload(options.trace, options.requests, rate),
            SimulatedFleet(_NUM_BACKENDS),
        )
        for rate in options.rates
    ]
    with ProcessPoolExecutor() as pool:
        pending = {
            name: pool.map(measure, [each.with_policy(policy) for each in experiments])
            for name, policy in _RULES.items()
        }
        runs = {name: list(summaries) for name, summaries in pending.items()}
    for place, rate in enumerate(options.rates):
        rows = {name: summaries[place] for name, summaries in runs.items()}
        print_runs(f"Simulated: {rate:g} requests a second", rows, "rule")
    curves = {name: [each.good_pct for each in summaries] for name, summaries in runs.items()}
    plot(options.rates, curves, options.out)
