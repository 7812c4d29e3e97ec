"""The command line."""

import inspect
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup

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

_PLACEHOLDERS = {bool: "", int: "N", float: "X", Path: "FILE", str: "TEXT"}


class _Command(TyperCommand):
    """Names each value in `--help` by a short word, in place of its Python type."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        hints = get_type_hints(inspect.unwrap(settings["callback"]))
        for parameter in self.params:
            _name_value(parameter, hints[parameter.name or ""])

    def get_help_option(self, ctx: Any) -> Any:
        _name_value(option := super().get_help_option(ctx), bool)
        return option


def _name_value(parameter: Any, kind: Any) -> None:
    while get_args(kind) and get_origin(kind) is not Literal:  # optional, or repeated
        kind = get_args(kind)[0]
    if parameter.param_type_name == "argument":  # its name says what it is
        parameter.display_type_rich = lambda ctx: None
    elif parameter.metavar is None:
        parameter.metavar = _PLACEHOLDERS.get(kind)


class _Group(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        _name_value(option := super().get_help_option(ctx), bool)
        return option


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (
    *(proxy.serve, proxy.check, policies.policies, engine.engine, engine.demo),
    *(bench.bench, calibrate.calibrate, simulate.simulate, report.report, report.compare),
    *(usage.usage, batch.batch),
):
    app.command(cls=_Command)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tokenlane {version('tokenlane')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, metavar="", help="Print the version."),
    ] = False,
) -> None:
    """A scheduling proxy for LLM servers that traces every token."""
