"""The `serve` and `check` commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from proxy.server import serve as server
from proxy.server.logs import start_logging
from tokenlane.commands import options
from tokenlane.commands.terminal import reporting

Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend", metavar="URL", help="A backend; repeat for more. Replaces the config's."
    ),
]
Host = Annotated[str | None, typer.Option(help="Address to listen on.", show_default="127.0.0.1")]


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
    records: options.Records = None,
    log_format: Annotated[
        Literal["text", "json"] | None, typer.Option(help="Format of the log.", show_default="text")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=1, max=1024, help="Number of processes. Several need Redis.")
    ] = 1,
) -> None:
    """Run the proxy."""
    start_logging()
    with reporting(ConfigError, config):
        urls = tuple(backends or ())
        server.serve(Source(config, urls, host, port, records, log_format, workers))


def check(
    file: Annotated[Path, typer.Argument(help="YAML config.")],
    backends: Backends = None,
    host: Host = None,
) -> None:
    """Say what is wrong with a config file, without serving."""
    source = Source(file, tuple(backends or ()), host)
    with reporting(ConfigError, file):
        setup = source.load(source.read(), needs_backends=False)
    typer.echo(f"{file} is valid ({setup.summary})")
    if not (setup.config.backends or setup.config.discovery.sources):
        typer.echo("It lists no backends, so `serve` will need --backend.")
