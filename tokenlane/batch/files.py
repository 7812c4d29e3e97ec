"""Reads a batch's requests and appends its results. Neither file is held in memory."""

import contextlib
import fcntl
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tokenlane.lab.files import read_lines
from tokenlane.lab.jobs import LabError

_MAX_DUPLICATES_SHOWN = 10
_ROW_START = b'{"id":"batch_req_'


class _Named(Struct):
    custom_id: str | int


class BatchRequest(_Named):
    url: Annotated[str, Meta(pattern=r"^/[\w/.:-]*\Z")]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class BatchResponse(Struct):
    status_code: int
    request_id: str | None
    body: Any


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None


class ResultRow(Struct):
    id: str
    custom_id: str | int | None
    response: BatchResponse | None
    error: BatchError | None


class InputLine(NamedTuple):
    number: int
    custom_id: str | int | None
    request: BatchRequest | str
    """The request, or what is wrong with the line."""


def _key(custom_id: str | int | None, number: int | None) -> str:
    """A line that is too bad to have an id goes by its number."""
    return f"line {number}" if custom_id is None else json.dumps(custom_id)


def _input_lines(path: Path) -> Iterator[InputLine]:
    try:
        for number, text in read_lines(path, errors="surrogateescape"):
            custom_id, data = None, text.encode(errors="surrogateescape")
            try:
                custom_id = msgspec.json.decode(data, type=_Named).custom_id
                request: BatchRequest | str = msgspec.json.decode(data, type=BatchRequest)
            except (ValueError, RecursionError) as error:
                request = str(error)
            yield InputLine(number, custom_id, request)
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


class BatchFiles:
    """The output is the only state, so a run that is started again carries on from it."""

    def __init__(self, source: Path, output: BinaryIO, index: sqlite3.Connection) -> None:
        self._source, self._output, self._index = source, output, index
        self.num_lines = self._index_input()
        self.counts: Counter[str] = Counter()
        """The rows of this input in the output, as `answered` or `failed`."""
        self._read_output()

    def unfinished(self) -> Iterator[InputLine]:
        for line in _input_lines(self._source):
            query = "SELECT 1 FROM lines WHERE number = ? AND key = ? AND NOT is_done"
            place = line.number, _key(line.custom_id, line.number)
            if self._index.execute(query, place).fetchone():
                yield line

    def write(self, line: InputLine, result: BatchResponse | BatchError) -> None:
        both = (result, None) if isinstance(result, BatchResponse) else (None, result)
        row = ResultRow(f"batch_req_{line.number}", line.custom_id, *both)
        self._output.write(msgspec.json.encode(row) + b"\n")
        self._output.flush()
        self._count(row)

    def _count(self, row: ResultRow) -> None:
        self.counts[
            "answered" if row.response and row.response.status_code < 300 else "failed"
        ] += 1

    def _index_input(self) -> int:
        first_fault, has_request = "", False

        def keys() -> Iterator[tuple[int, str]]:
            nonlocal first_fault, has_request
            for number, custom_id, request in _input_lines(self._source):
                has_request |= not isinstance(request, str)
                first_fault = first_fault or f"line {number}: {request}"
                yield number, _key(custom_id, number)

        index = self._index
        index.execute("CREATE TABLE lines (number INTEGER PRIMARY KEY, key, is_done DEFAULT 0)")
        count = index.executemany("INSERT INTO lines (number, key) VALUES (?, ?)", keys()).rowcount
        if not has_request:
            raise LabError(f"{self._source} holds no request in the batch format; {first_fault}")
        index.execute("CREATE INDEX by_key ON lines (key)")
        query = "SELECT key, group_concat(number, ', ') FROM lines GROUP BY key HAVING count() > 1"
        if found := index.execute(query).fetchmany(_MAX_DUPLICATES_SHOWN):
            places = "; ".join(f"{key} is on lines {numbers:.200}" for key, numbers in found)
            raise LabError(f"{self._source}: each custom_id must be unique, but {places}")
        return count

    def _read_output(self) -> None:
        output, text = self._output, b"\n"
        output.seek(0)
        for number, text in enumerate(output, 1):
            if not (content := text.decode("utf-8-sig", "replace").strip()):
                continue
            try:
                row = msgspec.json.decode(content, type=ResultRow)
            except ValueError as error:
                if text.endswith(b"\n") or not _ROW_START.startswith(text[: len(_ROW_START)]):
                    where = f"{output.name}: line {number}"
                    raise LabError(f"{where} is not a result of a batch: {error}") from None
                output.truncate(output.tell() - len(text))  # a kill cut it short
                return
            key = _key(row.custom_id, row.error.line if row.error else None)
            update = "UPDATE lines SET is_done = 1 WHERE key = ? AND NOT is_done"
            if self._index.execute(update, (key,)).rowcount:
                self._count(row)
        if not text.endswith(b"\n"):
            output.write(b"\n")


@contextlib.contextmanager
def open_batch(source: Path, out: Path) -> Iterator[BatchFiles]:
    if source.exists() and not source.is_file():
        raise LabError(f"{source} must be a file, because it is read twice")
    try:
        # A database without a name is a temporary file.
        with out.open("a+b") as output, contextlib.closing(sqlite3.connect("")) as index:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield BatchFiles(source, output, index)
            os.fsync(output)
    except BlockingIOError:
        raise LabError(f"another run is writing {out}") from None
    except OSError as error:
        raise LabError(f"{out} cannot be written: {error.strerror}") from None
