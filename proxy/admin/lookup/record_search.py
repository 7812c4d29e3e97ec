"""Finds requests in the record files, without parsing the lines that cannot match."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from tracing.recent import SeenRequest
from tracing.record_file import files_of
from tracing.records import Header, Record
from tracing.settings import RecordSettings

MAX_SEARCH_S = 5.0
# The search holds the GIL for one block at a time, so a small one keeps streams flowing.
_BLOCK_BYTES = 256 * 1024
# The first key also matches `trace_id`. A pattern that starts with plain text is found quickly.
_KEYS = b'id":', b'session":'


class Found(NamedTuple):
    requests: list[SeenRequest]
    is_complete: bool
    """False if time ran out before the oldest file was read."""


def search(
    settings: RecordSettings,
    values: Collection[str],
    admits: Callable[[SeenRequest], bool],
    limit: int,
) -> Found:
    """The newest records with one of `values` as their id, trace id or session. It blocks."""
    found: list[SeenRequest] = []
    any_value = b"|".join(re.escape(msgspec.json.encode(value)) for value in values)
    patterns = [re.compile(b"%b(?:%b)" % (key, any_value)) for key in _KEYS]
    deadline = time.monotonic() + MAX_SEARCH_S
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = files_of(Path(settings.path or ""))
    for path in paths:
        newest: deque[SeenRequest] = deque(maxlen=limit - len(found))
        with (
            contextlib.suppress(OSError, ValueError),
            path.open("rb") as file,
        ):
            # A run never appends to another's file, so the first header dates every record.
            started_unix_s = msgspec.json.decode(file.readline(), type=Header).started_unix_s
            for record in _records_with(patterns, file, deadline):
                seen = SeenRequest(record, 0, int((started_unix_s + record.arrived_s) * 1000))
                if admits(seen):
                    newest.append(seen)
        found += newest
        if time.monotonic() > deadline:
            return Found(found, False)
        if len(found) == limit:
            break
    return Found(found, True)


def _records_with(
    patterns: list[re.Pattern[bytes]], file: BinaryIO, deadline: float
) -> Iterator[Record]:
    while time.monotonic() <= deadline and (block := file.read(_BLOCK_BYTES) + file.readline()):
        places = [match.start() for pattern in patterns for match in pattern.finditer(block)]
        for start in sorted({block.rfind(b"\n", 0, place) + 1 for place in places}):
            with contextlib.suppress(ValueError):  # the line is damaged
                yield msgspec.json.decode(block[start : block.find(b"\n", start)], type=Record)
