"""Runs the command line."""

import asyncio
import sys

from typer.testing import CliRunner

from tokenlane.cli import app


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


async def run_apart(*arguments):
    """As a process, for a command that talks to servers on the test's own event loop."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tokenlane", *map(str, arguments)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()
