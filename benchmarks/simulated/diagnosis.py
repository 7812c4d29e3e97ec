"""How often `report` names the faults that were planted, and how often its first advice helps.

python -m benchmarks.simulated diagnosis [--first-seed 2000] [--faulty 100] [--healthy 20]
    [--slow 15]
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.simulated.faults import FAULTS, Planted, Run, planted
from tokenlane.report.columns import read_columns
from tokenlane.report.diagnosis.verdict import Verdict
from tokenlane.report.findings import analyse, steady_state
from tokenlane.report.replay.recorded import ReplayOptions

# Of the requests: less than this could be chance.
_REAL_GAIN = 0.01


class Score(NamedTuple):
    leads: bool
    """The planted causes come before any other."""
    helps: bool
    line: str


def verdict_on(run: Run, is_replayed: bool = True) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        run.write(path := Path(folder, "run.jsonl"))
        columns = read_columns([path])
        return analyse(columns, steady_state(columns, None), ReplayOptions(is_replayed)).verdict


def score(case: Planted, is_replayed: bool = True) -> Score:
    """The advice is taken on the planted run itself, not on the report's replay of it."""
    verdict = verdict_on(case.run, is_replayed)
    first = {each.cause for each in verdict.causes[: len(case.faults)]}
    leads = all(first.intersection(FAULTS[name].names) for name in case.faults)
    changes = verdict.causes[0].step.changes if verdict.causes else []
    before, after = case.run.missed_share(), case.run.changed(*changes).missed_share()
    named = ", ".join(f"{each.cause} {each.misses}" for each in verdict.causes)
    line = (
        f"{' + '.join(case.faults)} ({case.run}): {named}, by {verdict.basis}; "
        f"{' '.join(changes)} takes misses from {before:.0%} to {after:.0%}"
    )
    return Score(leads, after <= before - _REAL_GAIN, line)


def is_blamed(seed: int) -> bool:
    verdict = verdict_on(planted(seed, 0).run)
    return verdict.cause != "healthy" or bool(verdict.causes)


def names_half_speed(seed: int) -> bool:
    """Whether or not the run stays healthy."""
    run = planted(seed, 0).run.with_server(seed, lambda server: server.slowed(2))
    wanted = [f"replace=backend-{seed % len(run.scenario.servers)}"]
    return any(each.step.changes[:1] == wanted for each in verdict_on(run).causes)


def _count(what: str, seeds: range, test: Callable[[int], bool]) -> None:
    if seeds:
        passed = [seed for seed in seeds if test(seed)]
        print(f"{what} in {len(passed)} of {len(seeds)}: {passed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"first-seed": 2000, "faulty": 100, "healthy": 20, "slow": 15}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--no-replay", action="store_true")
    given, scores = parser.parse_args(), []
    first = given.first_seed
    for seed in range(first, first + given.faulty):
        scores.append(each := score(planted(seed, 1 + (seed % 3 == 0)), not given.no_replay))
        marks = ("" if each.leads else " WRONG") + ("" if each.helps else " USELESS")
        print(f"{seed}{marks} {each.line}", flush=True)
    if scores:
        print(f"The planted causes lead in {sum(each.leads for each in scores)} of {len(scores)}")
        print(f"The first advice helps in {sum(each.helps for each in scores)} of {len(scores)}")
    _count("A healthy run is blamed", range(first, first + given.healthy), is_blamed)
    _count("A half-speed backend is named", range(first, first + given.slow), names_half_speed)
