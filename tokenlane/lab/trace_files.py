"""Reads public request traces: Mooncake's JSON Lines and Azure's CSV."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from tokenlane.lab.files import read_lines
from tokenlane.lab.jobs import Job, LabError, Piece, TokenCount
from tokenlane.lab.spreadsheets import plain_name, read_columns, timestamps_s, without_separators

_MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")

_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]


class _Row(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path, rng: Random) -> list[Job]:
    lines = list(read_lines(path))
    is_json = re.match(r"\s*(\{|\[\s*(\{|$))", lines[0][1])
    rows = sorted(_mooncake_rows(lines) if is_json else _azure_rows(lines))
    if not rows:
        raise LabError("it holds no requests")
    # A coarse clock gives many rows one time stamp, so those are spread out up to the next.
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
            reason = getattr(error, "msg", error)
            raise LabError(f"line {number} is not one JSON object: {reason}") from None
        if not isinstance(fields, dict):
            raise LabError(f"line {number} is not a JSON object; write one for each request")
        row = _Fields(number, fields)
        yield _Row(
            row.get("timestamp", _Milliseconds, "a number of milliseconds") / 1000,
            row.get("input_length", TokenCount, "a number of tokens"),
            row.get("output_length", TokenCount, "a number of tokens"),
            row.get("hash_ids", tuple[int, ...] | None, "a list of whole numbers", None) or (),
        )


def _azure_rows(lines: list[tuple[int, str]]) -> Iterator[_Row]:
    times, *counts = read_columns(lines, _AZURE_COLUMNS)
    time_name, *count_names = _AZURE_COLUMNS
    prompts, outputs = (
        [
            _Fields(number, {name: cell}).get(name, TokenCount, "a number of tokens")
            for number, cell in without_separators(column, name)
        ]
        for name, column in zip(count_names, counts, strict=True)
    )
    return map(_Row, timestamps_s(times, time_name), prompts, outputs)


class _Fields:
    """The values of one line, by names in any letter case."""

    def __init__(self, line_number: int, fields: dict[str, object]) -> None:
        self._place = f"line {line_number}"
        self._fields = {plain_name(name): value for name, value in fields.items()}

    def get(self, name: str, kind: Any, wanted: str, default: object = msgspec.UNSET) -> Any:
        if (value := self._fields.get(plain_name(name), default)) is msgspec.UNSET:
            raise LabError(f"{self._place} has no {name}")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise LabError(f"{self._place}: {name} must be {wanted}, not {value!r:.60}") from None


def _pieces(row: _Row, number: int) -> tuple[Piece, ...]:
    pieces, left = [], max(1, row.prompt_tokens)
    for hash_id in row.hash_ids:
        if left:
            pieces.append(Piece(hash_id, min(left, _MOONCAKE_BLOCK_TOKENS)))
            left -= pieces[-1].num_tokens
    return (*pieces, Piece.unique(number, left)) if left else tuple(pieces)
