"""The `batch` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from typer import Argument, Option

from backends.address import Address
from proxy.server.serve import raise_open_file_limit
from tokenlane.batch.files import open_batch
from tokenlane.batch.runner import BatchRunner
from tokenlane.commands import options
from tokenlane.commands.output import check_output, new_progress
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.jobs import LabError


def batch(
    source: Annotated[
        Path, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")
    ],
    url: Annotated[str, Argument(help="An OpenAI-compatible server, or a proxy.")],
    out: Annotated[
        Path, Option(metavar="OUT.jsonl", help="The results. Those that it has are not sent again.")
    ],
    api_key: options.ApiKey = None,
) -> None:
    """Run a file of requests. After any stop, the same command carries on."""
    with reporting(ValueError):
        address = Address.parse(url)
    if out.suffix.lower() == ".gz":
        fail("--out cannot be compressed, because results are appended as they come")
    raise_open_file_limit()
    with reporting(LabError):
        check_output("--out", out, [source])
        progress = new_progress()
        with open_batch(source, out) as files:
            bar = progress.add_task(
                "Running", total=files.num_lines, completed=files.counts.total()
            )
            try:
                with progress:
                    runner = BatchRunner(files, address, api_key, partial(progress.advance, bar))
                    uvloop.run(runner.run())
            finally:
                left = files.num_lines - files.counts.total()
                typer.echo(
                    f"Of {files.num_lines:,} lines, {files.counts['answered']:,} are answered and "
                    f"{files.counts['failed']:,} have failed, in {out}."
                    + f" Run the command again for the other {left:,}."
                    * bool(left),
                    err=True,
                )
