"""Simulates the default policies on every kind of traffic, to show whether a change helps.

Save the figures before a change with --out, and pass that file as --against after it. A figure
has moved if it differs by more than its standard deviation between seeds.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

from backends.simulated.profile import Profile
from proxy.config.setup import Source
from tokenlane.commands.options import read_profile
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.lab.summary import ClosedLoopSummary
from tokenlane.lab.workload import Sender, Workload

Figures = dict[str, list[float]]
"""Each figure's value for each seed."""

_TARGETS = {"name": "all", "ttft_ms": 1000, "ttft_ms_per_1k_tokens": 100, "tpot_ms": 50}
_HALF_SPEED = Path(__file__).parents[2] / "configs/profiles/half_speed.yaml"


def scenarios(trace: str, sessions: str, seed: int) -> dict[str, Experiment]:
    def run(workload: Workload, fleet: SimulatedFleet, **sections: object) -> Experiment:
        config = json.dumps({"classes": [_TARGETS]} | sections).encode()
        return Experiment(Source(), config, workload, fleet)

    def chats(rate: float, unstreamed_share: float = 0.0) -> Workload:
        return Workload(trace, 1200, rate, unstreamed_share=unstreamed_share, seed=seed)

    def agents(count: int, chat_rate: float = 0.0) -> Workload:
        return Workload(sessions, seed=seed, users=Users(count, 420, chat_rate=chat_rate))

    tight, tiered = [_TARGETS | {"tpot_ms": 10}], [Profile(offload_tokens=750_000)]
    documents, slow_link = Workload("documents", 600, 3, seed=seed), [Profile(link_gb_per_s=2)]
    flood = Sender("chat", workload="chat"), Sender("batch", workload="long_answers", share=3)
    return {
        "chat": run(chats(4.7), SimulatedFleet(4)),
        "unstreamed, no usage": run(chats(4.8, 0.7), SimulatedFleet(4, gives_usage=False)),
        "overload": run(chats(7.5), SimulatedFleet(4), admission=[{"policy": "slo"}]),
        "mixed fleet": run(chats(3.3), SimulatedFleet(4, [Profile(), read_profile(_HALF_SPEED)])),
        "large fleet": run(chats(24), SimulatedFleet(16)),
        "short prompts": run(
            Workload("mix", 1500, 18, seed=seed), SimulatedFleet(4, tokens_per_event=2)
        ),
        "tight TPOT": run(chats(2.2), SimulatedFleet(4), classes=tight),
        "tight TPOT, long answers": run(
            Workload("mix", 1500, 9, seed=seed), SimulatedFleet(4), classes=tight
        ),
        "pools": run(documents, SimulatedFleet(4, num_prefill=2), classes=tight),
        "pools, slow link": run(
            documents, SimulatedFleet(4, slow_link, num_prefill=2), classes=tight
        ),
        "pools, long answers": run(
            Workload("long_answers", 600, 9, seed=seed),
            SimulatedFleet(4, num_prefill=2),
            classes=tight,
        ),
        "priorities": run(
            Workload("chat", 1200, 8, seed=seed, senders=flood),
            SimulatedFleet(2, [Profile(max_running=24)]),
            tenants=[{"name": "chat", "priority": 1}, {"name": "batch"}],
            auth={"trust_gateway": True},
        ),
        "agents and chat": run(agents(48, chat_rate=1), SimulatedFleet(4)),
        "agents, no usage": run(agents(48), SimulatedFleet(4, gives_usage=False)),
        "agents, small caches": run(agents(12), SimulatedFleet(4, [Profile(cache_tokens=150_000)])),
        "agents, CPU tier": run(agents(56), SimulatedFleet(4, tiered)),
        "agents, CPU tier, no usage": run(agents(56), SimulatedFleet(4, tiered, gives_usage=False)),
    }


def measure(experiment: Experiment) -> dict[str, float | None]:
    summary = experiment.run()
    if isinstance(summary, ClosedLoopSummary):
        names = "turns_per_s", "good_pct", "chat_good_pct"
        return {name: getattr(summary, name) for name in names}
    return {"good_pct": summary.classes.get("tenant chat", summary).good_pct}


def measure_all(trace: str, sessions: str, num_seeds: int, only: list[str]) -> Figures:
    runs = [
        (name, experiment)
        for seed in range(num_seeds)
        for name, experiment in scenarios(trace, sessions, seed).items()
        if not only or any(word in name for word in only)
    ]
    figures: Figures = {}
    with ProcessPoolExecutor() as pool:
        results = pool.map(measure, [experiment for _, experiment in runs])
        for (name, _), found in zip(runs, results, strict=True):
            for figure, value in found.items():
                if value is not None:
                    figures.setdefault(f"{name}: {figure}", []).append(value)
    return figures


def print_figures(figures: Figures, before: Figures) -> None:
    for name, values in figures.items():
        line = f"{name:44} {fmean(values):7.2f} ± {stdev(values):5.2f}"
        if earlier := before.get(name):
            change = fmean(values) - fmean(earlier)
            line += f"   {change:+6.2f}{'   moved' * (abs(change) > stdev(earlier))}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="Mooncake's conversation trace")
    parser.add_argument("--sessions", default=BUILT_IN_SESSIONS, help="or a file of sessions")
    parser.add_argument("--seeds", type=int, default=4, choices=range(2, 101), metavar="N")
    parser.add_argument("--only", nargs="+", default=[], help="words of the scenarios' names")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    before = json.loads(options.against.read_text()) if options.against else {}
    figures = measure_all(options.trace, options.sessions, options.seeds, options.only)
    print_figures(figures, before)
    if options.out:
        options.out.write_text(json.dumps(figures))
