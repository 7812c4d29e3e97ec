"""`bench`."""

import contextlib
import random
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Option

from backends.address import Address
from proxy.config_reader import ConfigError
from proxy.serve import raise_open_file_limit
from proxy.setup import Source
from tokenlane.commands import options
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.jobs import Job, LabError
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.record_files import check_writable, write_records
from tokenlane.lab.summary import RunSummary
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Workload
from tracing.timeline import Outcome

_NOTABLY_LATE_S = 0.25


def bench(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server, or a proxy.")],
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The classes and targets to judge by.")
    ] = None,
    workload: options.WorkloadName = "chat",
    requests: options.Requests = None,
    rate: options.Rate = None,
    scale: options.Scale = 1.0,
    unstreamed: options.Unstreamed = 0.0,
    seed: options.Seed = 0,
    salt: Annotated[
        int | None,
        Option(help="Runs with one salt send the same text.", show_default="new, for a cold cache"),
    ] = None,
    model: Annotated[str | None, Option(show_default="the first that it lists")] = None,
    api_key: Annotated[str | None, Option(envvar="TOKENLANE_API_KEY")] = None,
    ignore_eos: Annotated[bool, Option(help="Makes answers as long as the workload says.")] = True,
    timeout_s: Annotated[float, Option(callback=options.positive, help="For one request.")] = 600,
    out: options.Out = None,
) -> None:
    """Put open-loop load on a server, and say how much of it was within target."""
    with reporting(ValueError):
        address = Address.parse(url)
    with reporting(ConfigError, config), reporting(LabError):
        source = Source(config)
        classes = source.load(source.read(), needs_backends=False).rules.classes
        work = Workload(workload, requests, rate, scale, unstreamed, seed)
        jobs = work.jobs()
        if out:
            check_writable(out)
        salt = random.getrandbits(32) if salt is None else salt
        run = _send(Target(address, model, api_key, classes, ignore_eos, timeout_s, salt), jobs)
    if not (records := [run.records[index] for index in sorted(run.records)]):
        fail("no request had ended")
    if out:
        setup = {"url": address.root, "model": run.model_card, "salt": salt}
        write_records(
            out, "bench", work, setup | {"classes": msgspec.to_builtins(classes)}, records
        )
    title = f"{len(records)} requests of {workload} at {work.mean_rate():.3g} a second"
    is_whole = len(records) == len(jobs)
    print_runs(
        title, {address.authority: RunSummary.of(jobs if is_whole else (), records)}, "server"
    )
    if run.max_late_s > _NOTABLY_LATE_S:
        typer.echo(f"This client fell {run.max_late_s:.2f} s behind, so the figures include it.")
    if run.first_error:
        typer.echo(f"The first error: {run.first_error}")
    if not (is_whole and any(record.outcome is Outcome.OK for record in records)):
        raise typer.Exit(1)


def _send(target: Target, jobs: list[Job]) -> Run:
    """Ctrl-C ends the run early, and keeps the requests that have ended."""
    raise_open_file_limit()
    run, columns = Run(), (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=Console(stderr=True), transient=True) as progress,
        contextlib.suppress(KeyboardInterrupt),
    ):
        bar = progress.add_task("Requests", total=len(jobs))
        uvloop.run(Load(target, run, lambda _: progress.advance(bar)).send(jobs))
    return run
