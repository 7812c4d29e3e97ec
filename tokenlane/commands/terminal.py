"""Ends a command with an error message of one line."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def reporting(kind: type[Exception], subject: object = None) -> Iterator[None]:
    """Fails the command on this kind of error. The message starts with `subject`, if given."""
    try:
        yield
    except kind as error:
        fail(f"{subject}: {error}" if subject else str(error))
