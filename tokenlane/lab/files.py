"""Reads the lab's input files."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from tokenlane.lab.jobs import LabError


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    is_empty = True
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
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
