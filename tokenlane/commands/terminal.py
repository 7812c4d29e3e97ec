"""How every command logs and fails."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

import typer


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tokenlane").setLevel(logging.INFO)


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
