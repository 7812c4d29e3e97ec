"""The command line."""

from importlib.metadata import version
from typing import Annotated

import typer

from tokenlane.commands import (
    batch,
    bench,
    calibrate,
    engine,
    policies,
    proxy,
    report,
    simulate,
    usage,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    *(proxy.serve, proxy.check, policies.policies, engine.engine, engine.demo),
    *(bench.bench, calibrate.calibrate, simulate.simulate, report.report, report.compare),
    *(usage.usage, batch.batch),
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tokenlane {version('tokenlane')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A scheduling proxy for LLM servers that traces every token."""
