"""The findings of a report on one run, which is what `--json` prints."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from tokenlane.lab.history import numbers_in
from tokenlane.lab.jobs import LabError
from tokenlane.lab.summary import ALL
from tokenlane.report.batches import Batch, find_batches, in_batch
from tokenlane.report.cache_use import CacheUse
from tokenlane.report.columns import Columns, Floats, Mask, percentile
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.config_suspects import NO_POOLS
from tokenlane.report.diagnosis.diagnose import Diagnosis
from tokenlane.report.diagnosis.verdict import Verdict
from tokenlane.report.gaps import GapHistogram
from tokenlane.report.incidents import (
    Event,
    Incident,
    diagnose_incidents,
    find_events,
    find_spans,
    worst_stretch,
)
from tokenlane.report.phases import Phases
from tokenlane.report.pools import Pools
from tokenlane.report.replay.recorded import ReplayOptions
from tokenlane.report.sessions import SessionFindings
from tokenlane.report.stalls import Stalls, find_stalls
from tokenlane.report.usage import Usage, find_usage
from tokenlane.report.what_if import Projection, Typical, projections

_RANKS = (50, 95, 99)
_LONG_ANSWER_TOKENS = 512
_MAX_MODELS = 20
_WARM_UP_SHARE, _MAX_WARM_UP_S = 0.1, 60.0
_MIN_REQUESTS_FOR_WARM_UP = 50


class Spread(Struct):
    p50: float | None
    p95: float | None
    p99: float | None


class Period(Struct):
    requests: int
    duration_s: float
    requests_per_s: float | None
    mean_concurrency: float | None
    good_pct: float | None
    cached_pct: float | None
    prompt_tokens: Spread
    output_tokens: Spread


class TargetRanges(Struct):
    """The lowest and highest target of each kind, since one may grow with the prompt."""

    ttft_ms: tuple[float, float] | None
    tpot_ms: tuple[float, float] | None
    total_ms: tuple[float, float] | None


class ClassFigures(Struct):
    requests: int
    good_pct: float | None
    ttft_ms: Spread
    tpot_ms: Spread
    gap_ms: Spread
    last_token_ms: Spread
    without_ttft: int
    without_tpot: int
    errors: dict[str, int]
    steady_errors: dict[str, int]
    targets: TargetRanges


class ModelFigures(Struct):
    requests: int
    good_pct: float | None
    ttft_ms: Spread
    tpot_ms: Spread
    last_token_ms: Spread


class TimeSpent(Struct, rename=lambda name: name if name.endswith("_pct") else f"{name}_ms"):
    """The mean time that a served request spent in each phase, in milliseconds."""

    proxy_queue: float
    engine_queue: float
    prefill: float
    transport: float
    transfer: float
    decode_admission: float
    decode: float
    inferred_pct: float
    """The share of the requests whose engine gave no times, so that they were inferred."""


PHASES = TimeSpent.__struct_fields__[:-1]


def phases_in(time_spent: Mapping[str, TimeSpent]) -> list[str]:
    """The phases to show. Those of a hand-over are left out if no request was disaggregated."""
    is_split = any(each.transfer for each in time_spent.values())
    return [name for name in PHASES if is_split or name not in ("transfer", "decode_admission")]


class WhatIf(Struct):
    requests: int
    typical: Typical
    scenarios: list[Projection]


class Findings(Struct):
    run: str
    source: str
    tokenlane_version: str
    models: list[str]
    fingerprints: list[str]
    workload: dict[str, Any]
    setup: dict[str, Any]
    torn_lines: list[str]
    start: str | None
    end: str | None
    """The clock times of the first arrival and the last end. A simulated run has none."""
    notes: list[str]
    incidents: list[Incident]
    events: list[Event]
    batches: list[Batch]
    verdict: Verdict
    periods: dict[str, Period]
    cache_use: CacheUse | None
    classes: dict[str, ClassFigures]
    time_spent: dict[str, TimeSpent]
    stalls: Stalls
    pools: Pools | None
    what_if: dict[str, WhatIf]
    sessions: SessionFindings | None
    usage: dict[str, dict[str, Usage]]
    """The usage by `tenant`, `model` and `backend`, and then by name."""
    by_model: dict[str, ModelFigures]


def steady_state(run: Columns, warm_up_s: float | None) -> Mask:
    if warm_up_s is None:
        is_long = len(run) >= _MIN_REQUESTS_FOR_WARM_UP and not _starts_midway(run)
        warm_up_s = is_long * min(_MAX_WARM_UP_S, _WARM_UP_SHARE * run["arrived_s"].max())
    if not (steady := run["arrived_s"] >= warm_up_s).any():
        raise LabError(f"{run.name}: no request arrived after a warm-up of {warm_up_s:g} s")
    if not (batch := in_batch(run)).any():
        return steady
    # Beside other traffic a batch is only load, and alone it has no warm-up.
    return steady & ~batch if (steady & ~batch).any() else np.ones_like(steady)


def _starts_midway(run: Columns) -> bool:
    return run.period.since_s > run.headers[0].started_unix_s + _MAX_WARM_UP_S


def _groups_of(run: Columns, among: Mask) -> dict[str, Mask]:
    classes = run.by("class", among)
    return {ALL: among} | (classes if len(classes) > 1 else {})


def analyse(run: Columns, steady: Mask, options: ReplayOptions) -> Findings:
    header, spans, notes = run.headers[-1], find_spans(run, steady), _notes_on(run)
    detailed, its_steady = (run, steady) if run.is_detailed else worst_stretch(run, spans)
    if detailed is not run:
        notes.append(
            f"The run is long, so its verdict, phases, stalls and sessions are of the stretch "
            f"{detailed.period.in_words()}. --since and --until select another."
        )
    case = Case.of(detailed, its_steady, options)
    phases, pools, diagnosis = case.phases, case.pools, Diagnosis(case, options)
    verdict = diagnosis.verdict()
    incidents = diagnose_incidents(run, spans, verdict, options)
    if incidents and verdict.cause == "healthy":
        verdict = max(incidents, key=lambda each: each.misses).verdict
        notes.append("The rest of the run is healthy, so the verdict is on its worst incident.")
    if pools and (replays := diagnosis.faithful_replays()):
        pools.replayed_good_pct = replays.good_pct(())
        pools.good_pct_without_pools = replays.good_pct(NO_POOLS)
    served, is_long = its_steady & phases.served, detailed["output_tokens"] > _LONG_ANSWER_TOKENS
    periods = {"warm-up": ~steady, "steady": steady}
    answers = {"short answers": served & ~is_long, "long answers": served & is_long}
    models = [name for name, _ in run.counts("model", np.isnan(run["error"])).most_common()]
    return Findings(
        run.name,
        header.source,
        header.tokenlane_version,
        models[:5],
        [each for each, _ in run.fingerprints.most_common(5)],
        header.workload,
        header.setup,
        run.torn_lines,
        run.clock_time(0),
        run.clock_time(run.moment_s(run["ended_ms"]).max()),
        notes,
        incidents,
        find_events(run),
        find_batches(run),
        verdict,
        {name: _period(run, mask) for name, mask in periods.items() if mask.any()},
        case.repeats.use,
        {name: _class_figures(run, name, mask) for name, mask in _groups_of(run, steady).items()},
        {
            n: _time_spent(phases, mask)
            for n, mask in _groups_of(detailed, served).items()
            if mask.any()
        },
        find_stalls(detailed, phases, case.load, its_steady),
        pools,
        {name: _what_if(detailed, phases, mask) for name, mask in answers.items() if mask.any()},
        case.sessions,
        find_usage(run),
        {
            name: _model_figures(run, mask)
            for name in models[:_MAX_MODELS]
            if (mask := steady & (run["good"] >= 0) & run.has("model", name)).any()
        },
    )


def _notes_on(run: Columns) -> list[str]:
    notes = [f"These are the records of {len(run.files)} files."] * (len(run.files) > 1)
    others = [path for path in run.paths if not numbers_in(path.name, run.paths[0])]
    if others or len({path.parent for path in run.paths}) > 1:
        notes.append("Several paths were given, so they are read as replicas of one fleet.")
    return notes


def _spread(values: Floats) -> Spread:
    known = values[~np.isnan(values)]
    return Spread(*(percentile(known, rank) if len(known) else None for rank in _RANKS))


def _period(run: Columns, among: Mask) -> Period:
    arrived_s = run["arrived_s"][among]
    from_s, to_s = arrived_s.min(), arrived_s.max()
    ended_s, duration_s = run["arrived_s"] + run["ended_ms"] / 1000, float(to_s - from_s)
    open_s = (np.minimum(ended_s, to_s) - np.maximum(run["arrived_s"], from_s)).clip(0).sum()
    return Period(
        len(arrived_s),
        duration_s,
        (len(arrived_s) - 1) / duration_s if duration_s else None,
        float(open_s / duration_s) if duration_s else None,
        run.good_pct(among),
        run.cached_pct(among),
        _spread(run["prompt_tokens"][among]),
        _spread(run["output_tokens"][among]),
    )


def _class_figures(run: Columns, name: str, among: Mask) -> ClassFigures:
    """The figures of one class. Its gaps and `errors` include the warm-up."""
    histograms = [histogram for each, histogram in run.gaps.items() if name in (ALL, each)]
    ever = np.ones(len(run), dtype=bool) if name == ALL else run.has("class", name)
    return ClassFigures(
        int(among.sum()),
        run.good_pct(among),
        _spread(run["ttft_ms"][among]),
        _spread(run["tpot_ms"][among]),
        Spread(*(GapHistogram.percentile_ms(histograms, rank) for rank in _RANKS)),
        _spread(run["last_token_ms"][among]),
        int(np.isnan(run["ttft_ms"][among]).sum()),
        int(np.isnan(run["tpot_ms"][among]).sum()),
        dict(run.counts("error", ever).most_common()),
        dict(run.counts("error", among).most_common()),
        TargetRanges(
            *(_range(run[f"{each}_target_ms"][among]) for each in ("ttft", "tpot", "total"))
        ),
    )


def _range(values: Floats) -> tuple[float, float] | None:
    known = values[~np.isnan(values)]
    return (float(known.min()), float(known.max())) if len(known) else None


def _model_figures(run: Columns, among: Mask) -> ModelFigures:
    spreads = (_spread(run[name][among]) for name in ("ttft_ms", "tpot_ms", "last_token_ms"))
    return ModelFigures(int(among.sum()), run.good_pct(among), *spreads)


def _time_spent(phases: Phases, among: Mask) -> TimeSpent:
    inferred_pct = float(100 * (~phases.from_engine[among]).mean())
    means = {name: float(getattr(phases, name)[among].mean()) for name in PHASES}
    return TimeSpent(**means, inferred_pct=inferred_pct)


def _what_if(run: Columns, phases: Phases, among: Mask) -> WhatIf:
    spent, tokens = (
        _time_spent(phases, among),
        float(np.nan_to_num(run["output_tokens"][among]).mean()),
    )
    tpot_ms = spent.decode / (tokens - 1) if tokens > 1 else 0.0
    queue_ms = spent.proxy_queue + spent.engine_queue + spent.decode_admission
    transport_ms = spent.transport + spent.transfer
    typical = Typical(queue_ms, spent.prefill, transport_ms, max(1, tokens), tpot_ms)
    return WhatIf(int(among.sum()), typical, projections(typical))
