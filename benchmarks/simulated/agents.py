"""Plots simulated throughput and waits against the number of agents, for `slo` and baselines."""

import argparse
import json
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

from backends.simulated.profile import Profile
from proxy.config.setup import Source
from tokenlane.commands.options import read_profile
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.lab.summary import ClosedLoopSummary
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Workload

_CONFIGS: dict[str, dict[str, object]] = {
    "slo": {},
    "slo, max_wait_s 280": {"sessions": {"max_wait_s": 280}},
    "prefix_load": {"routing": {"policy": "prefix_load"}},
    "cache_aware": {"routing": {"policy": "cache_aware"}},
    "llm-d, sticky": {"routing": {"policy": "benchmarks.baselines:LlmdSticky"}},
}
_PANELS = {
    "turns_per_s": "turns a second",
    "good_pct": "good turns, %",
    "ttft_p90_s": "TTFT p90, s",
    "longest_wait_s": "longest wait, s",
}


def measure(experiment: Experiment) -> ClosedLoopSummary:
    summary = experiment.run()
    assert isinstance(summary, ClosedLoopSummary)
    return summary


def plot(curves: Mapping[str, list[ClosedLoopSummary]], title: str, out: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    figure.suptitle(title)
    for panel, (field, label) in zip(figure.subplots(1, 4), _PANELS.items(), strict=True):
        for name, runs in curves.items():
            users = [run.users for run in runs]
            panel.plot(users, [getattr(run, field) for run in runs], marker=".", label=name)
        panel.set(xlabel="users", ylabel=label, xticks=users, ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default=BUILT_IN_SESSIONS, help="or a file of sessions")
    parser.add_argument("--users", type=int, nargs="+", default=[48, 64, 96, 128, 160, 192])
    parser.add_argument("--only", nargs="+", choices=_CONFIGS, default=list(_CONFIGS))
    parser.add_argument("--backends", type=int, default=8)
    parser.add_argument("--profile", type=Path)
    parser.add_argument("--duration-s", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("agents.png"))
    options = parser.parse_args()

    workload = Workload(options.workload, seed=options.seed, users=Users(1, options.duration_s))
    fleet = SimulatedFleet(
        options.backends, [read_profile(options.profile) if options.profile else Profile()]
    )
    with ProcessPoolExecutor() as pool:
        pending = {}
        for name in options.only:
            base = Experiment(Source(), json.dumps(_CONFIGS[name]).encode(), workload, fleet)
            pending[name] = pool.map(measure, [base.with_users(each) for each in options.users])
        curves = {name: list(runs) for name, runs in pending.items()}
    title = f"Simulated: agents on {options.backends} servers for {options.duration_s:g} s"
    rows = {f"{name} x{run.users}": run for name, runs in curves.items() for run in runs}
    print_runs(title, rows, "policy")
    plot(curves, title, options.out)
