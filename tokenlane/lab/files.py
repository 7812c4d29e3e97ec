"""Reads and writes the lab's files, with errors that name the cause."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from tokenlane.lab.jobs import LabError


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_lines(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Reads the lines that are not blank, with their numbers. A .gz file is decompressed."""
    is_empty = True
    try:
        opener = gzip.open if _is_gzipped(path) else open
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    is_empty = False
                    yield number, line
    except UnicodeDecodeError:
        raise LabError("it is not UTF-8 text; if it is gzipped, its name must end in .gz") from None
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if is_empty:
        raise LabError("it is empty")


def check_writable(path: Path) -> None:
    """Tries a file before a run, so that the results are not lost after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        path.open("ab").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise LabError(f"{path} cannot be written: {error.strerror}") from None


def write_file(path: Path, content: bytes) -> None:
    """Writes a whole file. If that fails, as on a full disk, no part of it is left behind."""
    try:
        path.write_bytes(gzip.compress(content) if _is_gzipped(path) else content)
    except OSError as error:
        if path.is_file():
            path.unlink()
        raise LabError(f"{path} cannot be written: {error.strerror}") from None
