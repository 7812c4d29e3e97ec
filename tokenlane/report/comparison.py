"""Compares two runs, and gives the uncertainty of each difference."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from tokenlane.lab.summary import ALL
from tokenlane.report.columns import Columns, Floats, Mask, percentile
from tokenlane.report.findings import Findings, analyse, steady_state
from tokenlane.report.replay.recorded import ReplayOptions
from tracing.judge import Grade

# Requests that are close in time are correlated, so the bootstrap resamples stretches of them.
_NUM_STRETCHES = 20
_NUM_RESAMPLES = 400
_MAX_CANDIDATES = 2000
_NOTABLE_DIFFERENCE = 0.1


class Difference(Struct):
    base: float
    new: float
    low: float
    high: float
    """With `low`, it bounds the 95% confidence interval of new minus base."""
    change: Literal["better", "worse", "unclear"]


class Answers(Struct):
    compared: int
    changed: int


class Comparison(Struct):
    note: str | None
    warnings: list[str]
    regressions: list[str]
    classes: dict[str, dict[str, Difference]]
    backend_seconds_per_good_request: tuple[float | None, float | None]
    answers: Answers | None
    base: Findings
    new: Findings


class Gate(NamedTuple):
    max_good_drop_pct: float
    max_slowdown_pct: float | None
    needs_same_answers: bool


def compare_runs(
    base: Columns,
    new: Columns,
    warm_up_s: float | None,
    gate: Gate,
    note: str | None,
    options: ReplayOptions,
) -> Comparison:
    steady = [steady_state(run, warm_up_s) for run in (base, new)]
    before, after = analyse(base, steady[0], options), analyse(new, steady[1], options)
    in_base, in_new = base.by("class", steady[0]), new.by("class", steady[1])
    classes = {ALL: _differences(base, steady[0], new, steady[1])}
    if len(in_base | in_new) > 1:
        classes |= {
            name: _differences(base, mask, new, in_new[name])
            for name, mask in in_base.items()
            if name in in_new
        }
    warnings = _unlike_workloads(before, after, is_one_run=base.only_model is not None)
    if lone := sorted(in_base.keys() ^ in_new.keys()):
        warnings.append(f"Only one of the runs has the classes {', '.join(lone)}.")
    answers = _answers(base, new)
    if answers is None and base.answer_hashes and new.answer_hashes:
        warnings.append("Answers are compared only between runs of one workload with one --salt.")
    costs = _cost(base, steady[0]), _cost(new, steady[1])
    regressions = _regressions(classes, answers, gate)
    return Comparison(note, warnings, regressions, classes, costs, answers, before, after)


def _differences(base: Columns, in_base: Mask, new: Columns, in_new: Mask) -> dict[str, Difference]:
    # Each figure is a percentile of that rank, or else a mean.
    figures: dict[str, tuple[Callable[[Columns], Floats], float | None]] = {
        "good_pct": (lambda run: 100 * run["good"], None),
        "error_pct": (lambda run: np.where(run.has_grade(Grade.FAILED), 100.0, 0.0), None),
        "refusal_pct": (lambda run: np.where(run.has_grade(Grade.REFUSED), 100.0, 0.0), None),
    }
    for column in ("ttft_ms", "tpot_ms", "last_token_ms"):
        for rank in (50, 95):
            name = column.replace("_ms", f"_p{rank}_ms")
            figures[name] = (partial(_column, column), rank)
    differences, rng = {}, np.random.default_rng(0)
    for name, (read, of_rank) in figures.items():
        before, after = _in_order(base, read(base), in_base), _in_order(new, read(new), in_new)
        if len(before) and len(after):
            (old, olds), (now, nows) = (_resample(each, of_rank, rng) for each in (before, after))
            low, high = np.percentile(nows - olds, [2.5, 97.5]).tolist()
            is_higher_better = name == "good_pct"
            change: Literal["better", "worse", "unclear"] = "unclear"
            if low > 0 or high < 0:
                change = "better" if (low > 0) == is_higher_better else "worse"
            differences[name] = Difference(old, now, low, high, change)
    return differences


def _column(name: str, run: Columns) -> Floats:
    return run[name]


def _in_order(run: Columns, values: Floats, among: Mask) -> Floats:
    known = among & ~np.isnan(values)
    return values[known][np.argsort(run["arrived_s"][known], kind="stable")]


def _resample(values: Floats, rank: float | None, rng: np.random.Generator) -> tuple[float, Floats]:
    """A figure, and its value in each resample. A resample is how often it draws each stretch."""
    stretches = np.array_split(values, size := min(_NUM_STRETCHES, len(values)))
    draws = rng.multinomial(size, [1 / size] * size, _NUM_RESAMPLES)
    counts = draws @ [len(each) for each in stretches]
    if rank is None:
        return float(values.mean()), draws @ [each.sum() for each in stretches] / counts
    places = np.linspace(0, len(values) - 1, min(len(values), _MAX_CANDIDATES)).round()
    candidates = np.sort(values)[places.astype(int)]
    at_most = draws @ [np.sort(each).searchsorted(candidates, "right") for each in stretches]
    reached = at_most >= counts[:, None] * rank / 100
    return percentile(values, rank), candidates[reached.argmax(axis=1)]


def _unlike_workloads(base: Findings, new: Findings, is_one_run: bool) -> list[str]:
    """Warnings about workloads that differ. Two models of one run may differ in name and rate."""

    def traits(findings: Findings) -> dict[str, float | None]:
        period = findings.periods["steady"]
        return {
            "arrival rate": None if is_one_run else period.requests_per_s,
            "median prompt": period.prompt_tokens.p50,
            "p95 prompt": period.prompt_tokens.p95,
            "median answer": period.output_tokens.p50,
        }

    warnings = [
        f"The workloads differ: the {name} goes from {before:.4g} to {after:.4g}."
        for (name, before), after in zip(traits(base).items(), traits(new).values(), strict=True)
        if before and after and abs(after / before - 1) > _NOTABLE_DIFFERENCE
    ]
    for name, before_value, after_value in (
        ("workload", base.workload.get("source"), new.workload.get("source")),
        ("models", base.models, new.models),
        ("command that made the records", base.source, new.source),
    ):
        if before_value != after_value and not is_one_run:
            warnings.append(f"The runs differ in the {name}: {before_value}, then {after_value}.")
    return warnings


def _answers(base: Columns, new: Columns) -> Answers | None:
    def identity(run: Columns) -> list[object]:
        header = run.headers[0]
        return [header.setup.get("salt"), *map(header.workload.get, ("source", "seed", "scale"))]

    shared = base.answer_hashes.keys() & new.answer_hashes.keys()
    if not shared or identity(base) != identity(new):
        return None
    return Answers(len(shared), sum(base.answer_hashes[n] != new.answer_hashes[n] for n in shared))


def _cost(run: Columns, among: Mask) -> float | None:
    named = None if run.only_model else run.headers[-1].setup.get("num_backends")
    num_backends = named or len(run.backends)
    arrived_s = run["arrived_s"][among]
    duration_s = (arrived_s + run["ended_ms"][among] / 1000).max() - arrived_s.min()
    num_good = (among & run.has_grade(Grade.GOOD)).sum()
    return float(num_backends * duration_s / num_good) if num_good else None


def _regressions(
    classes: dict[str, dict[str, Difference]], answers: Answers | None, gate: Gate
) -> list[str]:
    found = []
    for class_name, differences in classes.items():
        for name, difference in differences.items():
            worsening = abs(difference.new - difference.base)
            if name.endswith("_pct"):
                is_too_much = worsening > gate.max_good_drop_pct
            else:
                limit_pct = gate.max_slowdown_pct
                is_too_much = (
                    limit_pct is not None and worsening > difference.base * limit_pct / 100
                )
            if is_too_much and difference.change == "worse":
                found.append(
                    f"{class_name}: {name} went from {difference.base:.4g} to {difference.new:.4g}."
                )
    if gate.needs_same_answers and (answers is None or answers.changed):
        found.append(
            f"{answers.changed} answers changed." if answers else "No answers were comparable."
        )
    return found
