"""Words and tables for a run's findings, a comparison and a sweep."""

from tokenlane.lab.sweep import SweepResult
from tokenlane.lab.tables import figure
from tokenlane.report import plots
from tokenlane.report.columns import Columns, Mask
from tokenlane.report.comparison import Comparison
from tokenlane.report.document import Plot, Section, Table
from tokenlane.report.findings import Findings, Spread, phases_in
from tokenlane.report.pools import Pools
from tokenlane.report.stalls import Stalls


def run_sections(run: Columns, steady: Mask, findings: Findings) -> list[Section]:
    by_class = {name: (run, among) for name, among in run.by_class(steady).items()}
    latency = Section(
        "Latency by class, in steady state",
        [
            *_latency_parts(findings),
            Plot(lambda: plots.latencies(by_class)),
            Plot(lambda: plots.by_length(run, steady)),
        ],
    )
    workload = Section(
        "Workload", [*_workload_parts(findings), Plot(lambda: plots.over_time(run, steady))]
    )
    sections = [_verdict("Verdict", findings), workload, latency]
    if findings.time_spent:
        pools = [_pools(findings.pools)] if findings.pools else []
        sections += [_time_spent(findings), *pools, _stalls(findings.stalls), _what_if(findings)]
    return sections


def comparison_sections(
    comparison: Comparison, runs: dict[str, tuple[Columns, Mask]]
) -> list[Section]:
    base_cost, new_cost = (figure(cost, 2) for cost in comparison.backend_seconds_per_good_request)
    lines = [*comparison.regressions, *(f"Warning: {each}" for each in comparison.warnings)]
    lines += [f"Expected: {comparison.note}"] * bool(comparison.note)
    lines.append(f"A good request cost {base_cost} backend-seconds, and now costs {new_cost}.")
    if answers := comparison.answers:
        lines.append(f"{answers.changed} of {answers.compared} greedy answers changed.")
    rows = [
        [
            *("" if number else class_name, name, each.change),
            *(f"{each.base:,.1f}", f"{each.new:,.1f}", f"{each.new - each.base:+z,.1f}"),
            f"{each.low:+z,.1f} to {each.high:+z,.1f}",
        ]
        for class_name, differences in comparison.classes.items()
        for number, (name, each) in enumerate(differences.items())
    ]
    table = Table(["class", "figure", "is", "base", "new", "difference", "95% interval"], rows, 3)
    title, tone = ("A regression", "bad") if comparison.regressions else ("No regression", "good")
    return [
        Section(title, lines, tone),
        Section("By class, in steady state", [table, Plot(lambda: plots.latencies(runs))]),
        *(
            section._replace(parts=[*section.parts, *_errors(findings), *_workload_parts(findings)])
            for name, findings in (("Base", comparison.base), ("New", comparison.new))
            for section in [_verdict(f"{name}, {findings.run}", findings)._replace(tone="")]
        ),
    ]


def sweep_sections(result: SweepResult) -> list[Section]:
    rows = [
        [
            str(p.load),
            str(p.value),
            figure(p.ttft_ms),
            figure(p.tpot_ms, 1),
            figure(p.last_token_ms),
        ]
        for p in result.points
    ]
    headings = ["other answers", result.dimension, "TTFT ms", "TPOT ms", "last token ms"]
    table, plot = Table(headings, rows, num_labels=0), Plot(lambda: plots.sweep(result))
    sections = [Section(f"Medians by {result.dimension}", [table, plot])]
    if decode := result.decode:
        lines = [
            f"A step takes {decode.step_ms:.3g} ms whatever the batch, mostly for the reading "
            f"of weights, plus {decode.answer_ms:.3g} ms for each answer with "
            f"{decode.context_tokens} tokens of context."
        ]
        if (crossover := decode.crossover_answers) is not None:
            lines.append(
                f"Decode is bound by the weights up to about {crossover:,.0f} such answers, "
                "and by batch and context beyond that."
            )
        sections.append(Section("What bounds decode", lines))
    return sections


def _verdict(title: str, findings: Findings) -> Section:
    verdict, is_healthy = findings.verdict, findings.verdict.cause == "healthy"
    slow_to = f" Answers are slow to {verdict.slow_to}." if verdict.slow_to else ""
    lines = [verdict.summary + slow_to, " ".join(verdict.evidence)]
    lines += [] if is_healthy else [f"Try next: {verdict.try_next}"]
    return Section(f"{title}: {verdict.cause}", lines, "good" if is_healthy else "bad")


def _spread(spread: Spread, decimals: int = 0) -> str:
    return " / ".join(figure(value, decimals) for value in (spread.p50, spread.p95, spread.p99))


def _workload_parts(findings: Findings) -> list[str | Table]:
    origin = "Simulated" if findings.source == "simulate" else f"Recorded by `{findings.source}`"
    facts = {
        "Workload": findings.workload.get("source"),
        "Models": ", ".join(findings.models),
        "Servers": ", ".join(findings.fingerprints),
        "Routing": findings.setup.get("routing"),
    }
    line = f"{origin} with Tokenlane {findings.tokenlane_version}."
    lines = [line + "".join(f" {name}: {value}." for name, value in facts.items() if value)]
    lines += [f"A torn line was left out: {place}." for place in findings.torn_lines]
    if use := findings.cache_use:
        lines.append(use.in_words)
    headings = ["period", "requests", "seconds", "rate/s", "concurrency", "good %", "cached %"]
    headings += ["prompt tokens", "output tokens"]
    rows = [
        [
            *(name, str(each.requests), figure(each.duration_s), figure(each.requests_per_s, 1)),
            *(
                figure(each.mean_concurrency, 1),
                figure(each.good_pct, 1),
                figure(each.cached_pct, 1),
            ),
            *(_spread(each.prompt_tokens), _spread(each.output_tokens)),
        ]
        for name, each in findings.periods.items()
    ]
    return [*lines, "Lengths are median / p95 / p99.", Table(headings, rows)]


def _latency_parts(findings: Findings) -> list[str | Table]:
    rows = [
        [
            *(name, str(each.requests), figure(each.good_pct, 1), str(sum(each.errors.values()))),
            *(_spread(each.ttft_ms), _spread(each.tpot_ms, 1), _spread(each.gap_ms, 1)),
            _spread(each.last_token_ms),
        ]
        for name, each in findings.classes.items()
    ]
    headings = ["class", "requests", "good %", "errors", "TTFT", "TPOT", "gap", "last token"]
    whole = next(iter(findings.classes.values()))
    left_out = (
        f"{whole.without_ttft} requests showed no token and are left out of TTFT; "
        f"{whole.without_tpot} showed fewer than two and are left out of TPOT."
    )
    return [
        "Median / p95 / p99, in ms. Gaps and errors include the warm-up.",
        Table(headings, rows),
        *([left_out] if whole.without_tpot else []),
        *_errors(findings),
    ]


def _errors(findings: Findings) -> list[str]:
    errors = next(iter(findings.classes.values())).errors
    listed = ", ".join(f"{count} × `{code}`" for code, count in errors.items())
    return [f"Errors: {listed}."] if errors else []


def _time_spent(findings: Findings) -> Section:
    rows, phases = [], phases_in(findings.time_spent)
    for name, spent in findings.time_spent.items():
        source = f"inferred for {spent.inferred_pct:.0f}%" if spent.inferred_pct else "the engines'"
        rows.append([name, source, *(figure(getattr(spent, phase)) for phase in phases)])
    headings = ["class", "figures", *(phase.replace("_", " ") for phase in phases)]
    note = "Mean ms of a served request."
    if any(spent.inferred_pct for spent in findings.time_spent.values()):
        note += (
            " Where an engine gave no times, prefill is inferred from the quickest prompts of that "
            "size and includes transport, and the rest of the wait counts as engine queue."
        )
    plot = Plot(lambda: plots.time_spent(findings.time_spent))
    return Section("Where the time went", [note, Table(headings, rows, 2), plot])


def _pools(pools: Pools) -> Section:
    has_paid = pools.stall_avoided_ms > pools.handover_ms
    lines = [
        f"{pools.split_pct:.0f}% of served requests were split; {pools.fallbacks} more ran whole "
        "after a split had failed.",
        pools.balance_in_words,
        f"On average a split added {pools.handover_ms:,.0f} ms of hand-over to its own request, "
        f"and spared the answers on its decode backend {pools.stall_avoided_ms:,.0f} ms of stall "
        f"in all. By that sum, splitting {'paid' if has_paid else 'did not pay'}. For the same "
        "fleet with no pools, run "
        "`tokenlane simulate --config CONFIG --workload RUN --backends N --prefill-backends P`.",
    ]
    rows = [
        [name, str(each.requests), figure(each.good_pct, 1), figure(each.ttft_p50_ms)]
        for name, each in {"split": pools.split, "whole": pools.whole}.items()
        if each
    ]
    table = Table(["prompts of like size", "requests", "good %", "median TTFT ms"], rows)
    return Section("Prefill and decode pools", [*lines, table])


def _stalls(stalls: Stalls) -> Section:
    meaning = (
        "A stall is one of an answer's five longest gaps, if over 100 ms and 3 times its median."
    )
    if not stalls.count:
        return Section("Stalls", [f"{meaning} There were none."])
    rows = [
        [
            *(each.request, each.backend, each.prefill_request or "none"),
            *(figure(each.prefill_tokens), str(each.answers_stalled)),
            *(figure(each.gap_ms), figure(each.at_s, 1)),
        ]
        for each in stalls.worst
    ]
    headings = ["request", "backend", "during the prefill of", "its tokens", "answers it stalled"]
    line = (
        f"{meaning} There were {stalls.count} in {stalls.requests} answers, "
        f"{stalls.during_a_prefill} of them during another request's prefill. The worst:"
    )
    return Section("Stalls", [line, Table([*headings, "gap ms", "at s"], rows, 3)])


def _what_if(findings: Findings) -> Section:
    rows = [
        [
            "" if number else f"{name} (mean {group.typical.output_tokens:.0f} tokens)",
            each.change,
            *(figure(each.ttft_ms), figure(each.total_ms), figure(each.saved_ms)),
        ]
        for name, group in findings.what_if.items()
        for number, each in enumerate(group.scenarios)
    ]
    headings = ["for", "with", "TTFT ms", "last token ms", "saved ms"]
    note = "Arithmetic on the mean request. It leaves out that a faster fleet also queues less."
    return Section("What if", [note, Table(headings, rows, 2)])
