"""The sections that say why a run missed its targets, and what would help."""

from tokenlane.lab.summary import Summary
from tokenlane.lab.tables import figure
from tokenlane.report.diagnosis.verdict import Finding, Verdict
from tokenlane.report.page.document import Paragraph, Part, Section, Table
from tokenlane.report.trial import Tried
from tokenlane.report.wording import listed

_WARNINGS = {"one slow backend": "a backend is slow"}


def verdict_section(title: str, verdict: Verdict) -> Section:
    causes: list[str] = [each.cause for each in verdict.causes]
    parts: list[Part] = []
    if verdict.cause == "healthy":
        warnings = ["some traffic is failing"] * bool(verdict.failing)
        warnings += [_WARNINGS.get(cause, cause) for cause in causes]
        headline = f"healthy, but {listed(warnings)}" if warnings else "healthy"
        tone = "warning" if warnings else "good"
        parts.append(verdict.summary if not verdict.failing else "Most requests are good.")
    else:
        headline, tone = "; ".join(causes), "bad"
    slow_to = f" Answers are slow to {verdict.slow_to}." if verdict.slow_to else ""
    total, *ways = verdict.misses
    parts += [total + slow_to, *(Paragraph("point", way) for way in ways)]
    parts += [Paragraph("step", line) for line in verdict.failing]
    for number, finding in enumerate(verdict.causes, 1):
        parts += _cause_parts(f"{number}. " * (len(causes) > 1), finding)
    return Section(
        f"{title}: {headline}", [*parts, Paragraph("note", verdict.basis_in_words)], tone
    )


def _cause_parts(number: str, finding: Finding) -> list[Part]:
    step, name = finding.step, finding.cause.capitalize()
    share = f": about {finding.misses:,} of the misses" if finding.misses else ""
    return [
        Paragraph("heading", f"{number}{name}{share}"),
        finding.summary,
        *(Paragraph("point", line) for line in finding.evidence),
        Paragraph("step", f"Try next: {step.advice} {step.gain}"),
        *([Paragraph("command", step.command)] if step.command else []),
    ]


def trials_sections(verdict: Verdict) -> list[Section]:
    """The table of replayed changes. Only the JSON has every combination that was tried."""
    if not (replay := verdict.replay):
        return []
    advised = [each.step.changes for each in verdict.causes]
    rows = [
        [" ".join(each.changes), figure(each.good_pct, 1), f"{each.misses_saved:+,}"]
        for each in replay.trials
        if len(each.changes) == 1 or each.changes in advised
    ]
    note = (
        f"Each row is a replay of the same {replay.requests:,} requests. To try another change, "
        "give `tokenlane report` its `--try KEY=VALUE`."
    )
    unchanged = ["none", figure(replay.good_pct, 1), "0"]
    table = Table(["change", "good %", "misses saved"], [*rows, unchanged])
    return (
        [Section("What each change would gain", [Paragraph("note", note), table])] if rows else []
    )


def tried_section(tried: Tried) -> Section:
    runs = {"recorded": tried.recorded, "replayed": tried.replayed, "changed": tried.changed}
    rows = [
        [
            *(label, name, f"{each.requests:,}", figure(each.good_pct, 1), f"{each.unserved:,}"),
            f"{figure(each.ttft_p50_ms)} / {figure(each.ttft_p99_ms)}",
            f"{figure(each.tpot_p50_ms, 1)} / {figure(each.tpot_p99_ms, 1)}",
        ]
        for label, classes in runs.items()
        for name, fields in classes.items()
        for each in [Summary(**fields)]
    ]
    headings = ["run", "class", "requests", "good %", "unserved", "TTFT ms", "TPOT ms"]
    parts: list[Part] = [
        Paragraph(
            "note", "Times are p50 / p99. Both replays are simulated, and leave out the warm-up."
        ),
        Table(headings, rows, 2),
    ]
    if tried.doubt:
        parts.insert(
            0, Paragraph("step", f"These replays are only a guess, because {tried.doubt}.")
        )
    return Section(f"Replay with {' '.join(tried.changes)}", parts, "warning" * bool(tried.doubt))
