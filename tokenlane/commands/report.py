"""The `report` and `compare` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from proxy.config.reader import ConfigError
from tokenlane.commands import options
from tokenlane.commands.output import check_output, show
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.clock_time import TimeRange, parse_time
from tokenlane.lab.history import all_files, reload_times
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import describe_damage

_REGRESSION_STATUS = 3

WarmUp = Annotated[
    float | None,
    Option(
        min=0,
        help="Seconds at the start to leave out.",
        show_default="a tenth of the run, at most 60",
    ),
]
Replay = Annotated[bool, Option(help="Test each cause by replaying the run without it.")]


def report(
    run: Annotated[
        list[Path], Argument(help="A file of records, or the path that `serve` was given.")
    ],
    since: options.Since = None,
    until: options.Until = None,
    warm_up_s: WarmUp = None,
    html: options.Html = None,
    as_json: options.AsJson = False,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the usage tables, for a spreadsheet.")
    ] = None,
    replay: Replay = True,
    changes: Annotated[
        list[str] | None,
        Option(
            "--try",
            metavar="KEY=VALUE",
            help="Only replay the run with this change; repeat for more.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Config for replays.", show_default="the recorded one"),
    ] = None,
    profile: Annotated[
        Path | None,
        Option(metavar="FILE", help="Profile for replays.", show_default="the recorded ones"),
    ] = None,
) -> None:
    """Say how a run went, and why it was slow."""
    from tokenlane.report.columns import read_columns
    from tokenlane.report.findings import analyse, steady_state
    from tokenlane.report.page.verdict import tried_section
    from tokenlane.report.replay.recorded import ReplayOptions
    from tokenlane.report.sections import run_sections
    from tokenlane.report.trial import try_changes
    from tokenlane.report.usage import find_usage, write_usage

    if changes and not replay:
        fail("--try is a replay, so it cannot go with --no-replay")
    given = {"--warm-up-s": warm_up_s, "--config": config, "--profile": profile}
    flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    with reporting(ConfigError, config), reporting(LabError):
        inputs = [*all_files(run), *run, config, profile]
        check_output("--html", html, inputs)
        check_output("--csv", csv, [*inputs, html])
        if config:
            options.read_setup(config)
        speed = options.read_profile(profile) if profile else None
        replays = ReplayOptions(replay, config, speed, flags)
        columns = read_columns(run, None, TimeRange.parse(since, until), is_detailed=bool(changes))
        steady = steady_state(columns, warm_up_s)
        title = f"Report on {', '.join(path.name for path in run)}"
        if csv:
            write_usage(csv, find_usage(columns))
        if changes:
            tried = try_changes(columns, steady, replays, tuple(changes))
            show(title, [tried_section(tried)], html, tried if as_json else None)
        else:
            findings = analyse(columns, steady, replays)
            sections = run_sections(columns, steady, findings)
            show(title, sections, html, findings if as_json else None)


def compare(
    base: Annotated[Path, Argument(help="The records from before a change.")],
    new: Annotated[Path | None, Argument(help="The records from after it.")] = None,
    models: Annotated[
        list[str] | None,
        Option("--model", help="Give it twice, in place of NEW, to compare two models in one run."),
    ] = None,
    split: Annotated[
        str | None,
        Option(
            metavar="T|reload",
            help="In place of NEW, split one run at a time or at its last reload.",
        ),
    ] = None,
    since: options.Since = None,
    until: options.Until = None,
    expect: Annotated[str | None, Option(help="A note of the effect that you expect.")] = None,
    max_good_drop_pct: Annotated[
        float,
        Option(min=0, metavar="POINTS", help="Allowed drop in the good share, or rise in errors."),
    ] = 1.0,
    max_slowdown_pct: Annotated[
        float | None,
        Option(min=0, metavar="PCT", help="Allowed rise in any median or p95.", show_default="any"),
    ] = None,
    same_answers: Annotated[
        bool, Option("--same-answers", help="Count a changed answer as a regression.")
    ] = False,
    warm_up_s: WarmUp = None,
    html: options.Html = None,
    as_json: options.AsJson = False,
    replay: Replay = True,
) -> None:
    """Say whether a change helped. A regression exits with status 3."""
    from tokenlane.report.columns import read_columns
    from tokenlane.report.comparison import Gate, compare_runs
    from tokenlane.report.findings import steady_state
    from tokenlane.report.replay.recorded import ReplayOptions
    from tokenlane.report.sections import comparison_sections

    if (bool(new), len(models or ()), bool(split)) not in [(1, 0, 0), (0, 2, 0), (0, 0, 1)]:
        fail("give two files of records, or one file with --split or with --model twice")
    with reporting(ConfigError), reporting(LabError):
        check_output("--html", html, [base, new, *all_files([base, new or base])])
        period = TimeRange.parse(since, until)
        periods = _halves(base, period, split) if split else (period, period)
        sides = list(zip((base, new or base), models or (None, None), periods, strict=True))
        before, after = (read_columns([path], model, half) for path, model, half in sides)
        for sentence in describe_damage(list(dict.fromkeys(before.torn_lines + after.torn_lines))):
            typer.echo(sentence, err=True)
        runs = {"base": before, "new": after}
        gate = Gate(max_good_drop_pct, max_slowdown_pct, same_answers)
        comparison = compare_runs(before, after, warm_up_s, gate, expect, ReplayOptions(replay))
        steady = {name: (run, steady_state(run, warm_up_s)) for name, run in runs.items()}
        sections = comparison_sections(comparison, steady)
        title = " against ".join(
            f"{model or path.name} {half.in_words()}".strip() for path, model, half in sides
        )
        show(title, sections, html, comparison if as_json else None)
    if comparison.regressions:
        raise typer.Exit(_REGRESSION_STATUS)


def _halves(path: Path, period: TimeRange, split: str) -> tuple[TimeRange, TimeRange]:
    """The period before and after a time. Before a reload, it is what the last config served."""
    if split != "reload":
        at_s = parse_time("--split", split)
        return period._replace(until_s=at_s), period._replace(since_s=at_s)
    reloads_s = [
        at_s for at_s in reload_times(all_files([path])) if period.since_s < at_s < period.until_s
    ]
    if not reloads_s:
        raise LabError(f"{path}: its records show no reload that changed a policy or a class")
    *earlier_s, at_s = reloads_s
    return TimeRange(max([period.since_s, *earlier_s]), at_s), period._replace(since_s=at_s)
