"""The sections that make up a run's report, a comparison and a sweep."""

from tokenlane.lab.sweep import SweepResult
from tokenlane.lab.tables import figure
from tokenlane.report.columns import Columns, Mask
from tokenlane.report.comparison import Comparison
from tokenlane.report.findings import Findings
from tokenlane.report.page import figures, plots
from tokenlane.report.page.batches import batches_section
from tokenlane.report.page.document import Plot, Section, Table
from tokenlane.report.page.timeline import incident_sections, timeline_section
from tokenlane.report.page.verdict import trials_sections, verdict_section


def run_sections(run: Columns, steady: Mask, findings: Findings) -> list[Section]:
    by_class = {name: (run, among) for name, among in run.by("class", steady).items()}
    workload = [*figures.workload_parts(findings), Plot(lambda: plots.over_time(run, steady))]
    latency = [
        *figures.latency_parts(findings),
        Plot(lambda: plots.latencies(by_class)),
    ]
    if run.is_detailed:
        latency.append(Plot(lambda: plots.by_length(run, steady)))
    has_timeline = findings.source == "serve" or any(
        each.verdict is not findings.verdict for each in findings.incidents
    )
    sections = [
        *([timeline_section(run, findings)] if has_timeline or findings.notes else []),
        *(
            [batches_section(findings.batches, findings.setup.get("routing"))]
            if findings.batches
            else []
        ),
        verdict_section("Verdict", findings.verdict),
        *incident_sections(findings),
        *trials_sections(findings.verdict),
        Section("Workload", workload),
        Section("Latency by class, in steady state", latency),
    ]
    if len(findings.by_model) > 1:
        sections.append(figures.models_section(findings))
    if findings.sessions:
        sections.append(figures.sessions_section(findings.sessions))
    if findings.pools:
        sections.append(figures.pools_section(findings.pools))
    if findings.time_spent:
        sections += [
            figures.time_spent_section(findings),
            figures.stalls_section(findings.stalls),
            figures.what_if_section(findings),
        ]
    return [*sections, figures.usage_section(findings.usage)]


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
            _side(name, findings)
            for name, findings in (("Base", comparison.base), ("New", comparison.new))
        ),
    ]


def _side(name: str, findings: Findings) -> Section:
    title, parts, _ = verdict_section(f"{name}, {findings.run}", findings.verdict)
    more = [*figures.error_lines(findings), *figures.workload_parts(findings)]
    return Section(title, [*parts, *more])


def sweep_sections(result: SweepResult) -> list[Section]:
    rows = [
        [
            str(p.load),
            str(p.value),
            figure(p.ttft_ms),
            figure(p.tpot_ms, 1),
            figure(p.last_token_ms),
        ]
        for p in sorted(result.points, key=lambda p: (p.load, p.value))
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
    else:
        lines = [
            "These points do not tell, as the batch varied too little. Use `--sweep concurrency`, "
            "or a larger `--load`."
        ]
    return [*sections, Section("What bounds decode", lines)]
