"""`report` and `compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tokenlane.commands import options
from tokenlane.commands.output import check_html, show
from tokenlane.commands.terminal import reporting
from tokenlane.lab.jobs import LabError

_REGRESSION_STATUS = 3

WarmUp = Annotated[
    float | None,
    Option(min=0, help="Seconds to set apart.", show_default="a tenth of the run, at most 60"),
]


def report(
    run: Annotated[
        list[Path], Argument(help="A file of records, or the rotated files of one run.")
    ],
    warm_up_s: WarmUp = None,
    html: options.Html = None,
    as_json: options.AsJson = False,
) -> None:
    """Say how a run went, and why it was slow."""
    from tokenlane.report.columns import read_columns
    from tokenlane.report.findings import analyse, steady_state
    from tokenlane.report.sections import run_sections

    with reporting(LabError):
        check_html(html, run)
        columns = read_columns(run)
        steady = steady_state(columns, warm_up_s)
        findings = analyse(columns, steady)
        title = f"Report on {', '.join(path.name for path in run)}"
        show(title, run_sections(columns, steady, findings), html, findings if as_json else None)


def compare(
    base: Annotated[Path, Argument(help="The records from before a change.")],
    new: Annotated[Path, Argument(help="Those from after it.")],
    expect: Annotated[str | None, Option(help="A note of the effect that you expect.")] = None,
    max_good_drop_pct: Annotated[
        float, Option(min=0, metavar="POINTS", help="Of the good share, or a rise in errors.")
    ] = 1.0,
    max_slowdown_pct: Annotated[
        float | None, Option(min=0, metavar="PCT", help="Of any median or p95.", show_default="any")
    ] = None,
    same_answers: Annotated[
        bool, Option("--same-answers", help="Count a changed answer as a regression.")
    ] = False,
    warm_up_s: WarmUp = None,
    html: options.Html = None,
    as_json: options.AsJson = False,
) -> None:
    """Say whether a change helped. A regression exits with status 3."""
    from tokenlane.report.columns import read_columns
    from tokenlane.report.comparison import Gate, compare_runs
    from tokenlane.report.findings import steady_state
    from tokenlane.report.sections import comparison_sections

    with reporting(LabError):
        check_html(html, [base, new])
        runs = {"base": read_columns([base]), "new": read_columns([new])}
        gate = Gate(max_good_drop_pct, max_slowdown_pct, same_answers)
        comparison = compare_runs(runs["base"], runs["new"], warm_up_s, gate, expect)
        steady = {name: (run, steady_state(run, warm_up_s)) for name, run in runs.items()}
        sections = comparison_sections(comparison, steady)
        show(f"{base.name} against {new.name}", sections, html, comparison if as_json else None)
    if comparison.regressions:
        raise typer.Exit(_REGRESSION_STATUS)
