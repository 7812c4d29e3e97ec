"""The `bench` command."""

import contextlib
import math
import random
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer
import uvloop
from typer import Option

from backends.address import Address
from proxy.config.reader import ConfigError
from proxy.server.serve import raise_open_file_limit
from tokenlane.commands import options
from tokenlane.commands.output import check_output, new_progress, show
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.jobs import LabError
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.record_files import write_records
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.summary import AnySummary, ClosedLoopSummary, RunSummary
from tokenlane.lab.sweep import Dimension, Sweep, Sweeper
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Workload
from tracing.records import Record, new_header
from tracing.timeline import Outcome

T = TypeVar("T")

_NOTABLY_LATE_S = 0.25


def bench(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server, or a proxy.")],
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Config whose classes give the latency targets.")
    ] = None,
    workload: options.WorkloadName = None,
    requests: options.Requests = None,
    rate: options.Rate = None,
    scale: options.Scale = 1.0,
    unstreamed: options.Unstreamed = 0.0,
    seed: options.Seed = 0,
    salt: Annotated[
        int | None,
        Option(
            help="Runs with the same salt send the same text.", show_default="new, for a cold cache"
        ),
    ] = None,
    model: options.Model = None,
    api_key: options.ApiKey = None,
    ignore_eos: options.IgnoreEos = True,
    timeout_s: Annotated[
        float, Option(callback=options.positive, help="Time limit for one request.")
    ] = 600,
    out: options.Records = None,
    sweep: Annotated[
        Dimension | None, Option(help="Vary this, with and without load, in place of a workload.")
    ] = None,
    values: Annotated[
        list[int] | None, Option("--value", min=1, help="A point of the sweep; repeat for more.")
    ] = None,
    load: Annotated[
        int, Option(min=0, help="Background requests while a sweep is under load.")
    ] = 8,
    html: options.Html = None,
    as_json: options.AsJson = False,
    users: Annotated[
        int | None, options.session_option("Number of agents that replay sessions.", min=1)
    ] = None,
    duration_s: options.Duration = options.DEFAULT_USERS.duration_s,
    warm_up_s: options.WarmUp = options.DEFAULT_USERS.warm_up_s,
    max_pause_s: options.MaxPause = options.DEFAULT_USERS.max_pause_s,
    anonymous: options.Anonymous = False,
    chat_rate: options.ChatRate = 0.0,
) -> None:
    """Put load on a server, and say how much of it was within target."""
    if not sweep and (values or html or as_json):
        fail(
            "--value, --html and --json go with --sweep; for a workload, use --records and `report`"
        )
    if sweep and users:
        fail("use only one of --sweep and --users")
    name = workload or (BUILT_IN_SESSIONS if users else "chat")
    work = options.with_users(
        Workload(name, requests, rate, scale, unstreamed, seed),
        Users(users or 0, duration_s, warm_up_s, max_pause_s, anonymous, chat_rate),
    )
    with reporting(ValueError):
        address = Address.parse(url)
    with reporting(ConfigError, config), reporting(LabError):
        classes = options.read_setup(config).rules.classes
        salt = random.getrandbits(32) if salt is None else salt
        target = Target(address, model, api_key, classes, ignore_eos, timeout_s, salt)
        check_output("--records", out, [config, workload])
        check_output("--html", html, [config, out])
        options.find_replay(name)  # for its warnings
        if sweep:
            _run_sweep(target, Sweep(sweep, values or (), load, scale), out, html, as_json)
        elif users:
            _run_users(target, work, out)
        else:
            _run_requests(target, work, out)


def _run_requests(target: Target, workload: Workload, out: Path | None) -> None:
    for line in workload.recognised():
        typer.echo(line, err=True)
    jobs, load = workload.jobs(), Load(target, run := Run())
    with contextlib.suppress(KeyboardInterrupt):  # the finished requests are still reported
        _with_progress(load, len(jobs), partial(load.send, jobs))
    if not (records := _save_records(target, run, workload.described, out)):
        fail("no request had ended")
    is_complete = len(records) == len(jobs)
    title = f"{len(records)} requests of {workload.source} {workload.pace}"
    _print_result(
        title, target, run, RunSummary.of(jobs if is_complete else (), records), is_complete
    )


def _run_users(target: Target, workload: Workload, out: Path | None) -> None:
    closed_loop, load = workload.closed_loop(), Load(target, run := Run())
    stopped_s = math.inf
    try:
        _with_progress(load, None, partial(load.play, closed_loop))
    except KeyboardInterrupt:
        stopped_s = load.elapsed_s if run.records else 0
    if not _save_records(target, run, workload.described, out):
        fail("no request had ended")
    title = (
        f"Sessions of {workload.source} for {min(stopped_s, closed_loop.users.duration_s):.0f} s"
    )
    _print_result(
        title, target, run, ClosedLoopSummary.of(closed_loop, stopped_s), stopped_s == math.inf
    )


def _print_result(
    title: str, target: Target, run: Run, summary: AnySummary, is_complete: bool
) -> None:
    """Prints the figures, and exits with status 1 if the run was cut short or nothing succeeded."""
    print_runs(title, {target.address.authority: summary}, "server")
    if run.max_late_s > _NOTABLY_LATE_S:
        typer.echo(f"This client fell {run.max_late_s:.2f} s behind, so the figures include it.")
    if run.first_error:
        typer.echo(f"The first error: {run.first_error}")
    if not (is_complete and any(record.outcome is Outcome.OK for record in run.records.values())):
        raise typer.Exit(1)


def _run_sweep(
    target: Target, sweep: Sweep, out: Path | None, html: Path | None, as_json: bool
) -> None:
    from tokenlane.report.sections import sweep_sections

    load, num_points = Load(target, run := Run()), len(sweep.values) * len(sweep.loads)
    try:
        result = _with_progress(load, num_points, lambda tick: Sweeper(sweep, load, tick).run())
    finally:
        _save_records(target, run, {"source": f"sweep of {sweep.dimension}"}, out)
    title = f"Sweep of {sweep.dimension} on {run.model_card['id']}"
    show(title, sweep_sections(result), html, result if as_json else None)


def _with_progress(
    load: Load, total: int | None, work: Callable[[Callable[[], None]], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with load.connected():
            return await work(lambda: progress.advance(bar))

    raise_open_file_limit()
    with new_progress() as progress:
        bar = progress.add_task("Sending", total=total)
        return uvloop.run(run())


def _save_records(
    target: Target, run: Run, workload: dict[str, Any], out: Path | None
) -> list[Record]:
    """Writes the run's records to `out`, if it is given, and returns them in order."""
    records = [run.records[index] for index in sorted(run.records)]
    if out and records:
        setup = {"url": target.address.root, "model": run.model_card, "salt": target.salt}
        setup["preemptions"] = run.preemptions
        setup["classes"] = msgspec.to_builtins(target.classes)
        write_records(out, new_header("bench", workload, setup, run.started_unix_s), records)
    return records
