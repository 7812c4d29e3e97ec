"""Writes a run's records."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tokenlane.lab.jobs import LabError
from tokenlane.lab.workload import Workload
from tracing.records import Record, new_header


def check_writable(path: Path) -> None:
    """Before a run, so that its results are not lost after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise LabError(f"{path} cannot be written: {error.strerror}") from None


def write_records(
    path: Path, source: str, workload: Workload, setup: dict[str, Any], records: Iterable[Record]
) -> None:
    header = new_header(source, msgspec.to_builtins(workload), setup)
    path.write_bytes(msgspec.json.Encoder().encode_lines([header, *records]))
