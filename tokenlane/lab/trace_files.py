"""Reads public request traces: Mooncake's JSON Lines and Azure's CSV."""

import csv
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from tokenlane.lab.jobs import Job, LabError, Piece
from tokenlane.lab.text_files import read_lines

_MOONCAKE_BLOCK_TOKENS = 512

_Tokens = Annotated[int, Meta(ge=0, le=10_000_000)]
_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]


class _Row(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path, rng: Random) -> list[Job]:
    lines = list(read_lines(path))
    is_json = lines[0][1].lstrip().startswith(("{", "["))
    rows = sorted(_mooncake_rows(lines) if is_json else _azure_rows(lines))
    if not rows:
        raise LabError("it holds no requests")
    # Rows that share a time stamp are spread up to the next, as a coarse clock lumped them.
    ticks = [(at_s, list(alike)) for at_s, alike in groupby(rows, key=lambda row: row.at_s)]
    ends_s = [at_s for at_s, _ in ticks[1:] + ticks[-1:]]
    jobs: list[Job] = []
    for (at_s, alike), end_s in zip(ticks, ends_s, strict=True):
        for row in alike:
            offset_s = rng.uniform(0, end_s - at_s) if len(alike) > 1 else 0
            pieces = _pieces(row, len(jobs))
            jobs.append(Job(at_s - rows[0].at_s + offset_s, pieces, max(1, row.output_tokens)))
    return sorted(jobs, key=lambda job: job.at_s)


def _mooncake_rows(lines: list[tuple[int, str]]) -> Iterator[_Row]:
    for number, line in lines:
        try:
            fields = json.loads(line)
        except ValueError as error:
            problem = getattr(error, "msg", error)
            raise LabError(f"line {number} is not one JSON object: {problem}") from None
        if not isinstance(fields, dict):
            raise LabError(f"line {number} is not a JSON object; write one for each request")
        row = _Fields(number, fields)
        yield _Row(
            row.get("timestamp", _Milliseconds, "a number of milliseconds") / 1000,
            row.get("input_length", _Tokens, "a number of tokens"),
            row.get("output_length", _Tokens, "a number of tokens"),
            row.get("hash_ids", tuple[int, ...] | None, "a list of whole numbers", None) or (),
        )


def _azure_rows(lines: list[tuple[int, str]]) -> Iterator[_Row]:
    (header_number, header), *body = lines
    delimiter = max(",;\t", key=header.count)

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]

    names = cells(header)
    for name in ("TIMESTAMP", "ContextTokens", "GeneratedTokens"):
        if [_plain(given) for given in names].count(_plain(name)) != 1:
            wanted = f"a CSV header that names the column {name} once"
            raise LabError(f"line {header_number} is neither a JSON object nor {wanted}")
    for number, line in body:
        if not any(values := cells(line)):
            continue
        if any(values[len(names) :]):
            raise LabError(f"line {number} has more values than there are columns")
        row = _Fields(number, dict(zip(names, values, strict=False)))
        yield _Row(
            row.moment("TIMESTAMP"),
            row.get("ContextTokens", _Tokens, "a number of tokens"),
            row.get("GeneratedTokens", _Tokens, "a number of tokens"),
        )


class _Fields:
    def __init__(self, line_number: int, fields: dict[str, object]) -> None:
        self._place = f"line {line_number}"
        self._fields = {_plain(name): value for name, value in fields.items()}

    def get(self, name: str, kind: Any, wanted: str, default: object = msgspec.UNSET) -> Any:
        if (value := self._fields.get(_plain(name), default)) is msgspec.UNSET:
            raise LabError(f"{self._place} has no {name}")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise LabError(f"{self._place}: {name} must be {wanted}, not {value!r:.60}") from None

    def moment(self, name: str) -> float:
        text = self.get(name, str, "a time")
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            wanted = "a time such as 2023-11-16 18:15:46.680"
            raise LabError(f"{self._place}: {name} must be {wanted}, not {text!r:.60}") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _pieces(row: _Row, number: int) -> tuple[Piece, ...]:
    pieces, left = [], max(1, row.prompt_tokens)
    for hash_id in row.hash_ids:
        if left:
            pieces.append(Piece(hash_id, min(left, _MOONCAKE_BLOCK_TOKENS)))
            left -= pieces[-1].num_tokens
    return (*pieces, Piece.unique(number, left)) if left else tuple(pieces)
