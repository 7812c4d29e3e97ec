"""The command line."""

import contextlib
import logging
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from proxy import serve as server
from proxy.config_reader import ConfigError
from proxy.setup import Source
from tokenlane.policy_list import print_policies

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend", metavar="URL", help="A server; repeat for more. Replaces the file's."
    ),
]
Host = Annotated[str | None, typer.Option(help="Address to listen on.", show_default="127.0.0.1")]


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


@app.command()
def serve(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="YAML config, applied again when it changes."),
    ] = None,
    backends: Backends = None,
    host: Host = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Port to listen on.", show_default="8080")
    ] = None,
) -> None:
    """Run the proxy."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with _reporting_errors(config):
        server.serve(Source(config, tuple(backends or ()), host, port))


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="YAML config.")],
    backends: Backends = None,
    host: Host = None,
) -> None:
    """Say what is wrong with a config file, without serving."""
    source = Source(file, tuple(backends or ()), host)
    with _reporting_errors(file):
        setup = source.load(source.read(), needs_backends=False)
    typer.echo(f"{file} is valid ({setup.summary})")
    if not setup.config.backends:
        typer.echo("It lists no backends, so `serve` will need --backend.")


@app.command()
def policies() -> None:
    """List the built-in and installed policies, with their options."""
    print_policies()


@contextlib.contextmanager
def _reporting_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        typer.echo(f"error: {path}: {error}" if path else f"error: {error}", err=True)
        raise typer.Exit(1) from None
