"""Plots a simulated fleet that an autoscaler sizes over a day, beside the least that would do."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from proxy.config.setup import Source
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.experiment_plan import run_in_processes
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.lab.sizing import HOUR_S, PERIOD_S, all_periods, size_each
from tokenlane.lab.workload import Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start-s", type=float, default=180)
    parser.add_argument("--out", type=Path, default=Path("docs/autoscaling.png"))
    options = parser.parse_args()

    day = Experiment(Source(), b"{}", Workload("day", seed=options.seed), SimulatedFleet(2))
    periods = all_periods(day.workload.timed_jobs())
    results: dict[str, Any] = run_in_processes(
        {
            "scaled": partial(day.autoscale, options.start_s),
            "least": partial(size_each, day, periods, 99),
        }
    )
    (summary, history, gpu_hours), least = results["scaled"], results["least"]
    ratio = gpu_hours / (sum(least) * PERIOD_S / HOUR_S)
    result = f"{summary.good_pct:.2f}% good, at {ratio:.2f} times the least GPU-hours"
    print(f"Simulated: {result}; {gpu_hours:.2f} hours, and the least was {least}")

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panel, minutes = figure.subplots(), [each.at_s / 60 for each in history]
    edges = [number * PERIOD_S / 60 for number in range(len(least) + 1)]
    panel.stairs(least, edges, fill=True, color="0.87", label="the least that keeps 99% good")
    panel.plot(minutes, [each.needed for each in history], linewidth=0.8, label="backends_needed")
    panel.step(minutes, [each.serving for each in history], where="post", label="in service")
    panel.set_title(f"Simulated, with a start of {options.start_s:g} s: {result}", fontsize=10)
    panel.set(xlabel="minutes", ylabel="backends", xlim=(0, edges[-1]), ylim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower center", framealpha=1)
    figure.savefig(options.out, dpi=110)
