"""How every command fails."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def reporting(kind: type[Exception], subject: object = None) -> Iterator[None]:
    """Turns this kind of error into one line that starts with what it is about."""
    try:
        yield
    except kind as error:
        fail(f"{subject}: {error}" if subject else str(error))
