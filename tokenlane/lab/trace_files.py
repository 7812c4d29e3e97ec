"""Reads the request traces that others publish, through one table of formats."""

import json
import re
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from tokenlane.lab.files import read_lines
from tokenlane.lab.jobs import Job, LabError, Piece, TokenCount
from tokenlane.lab.spreadsheets import plain_name, read_columns, timestamps_s, without_separators

_Time = Annotated[float, Meta(ge=0, le=1e15)]


class _Format(NamedTuple):
    name: str
    time: str
    prompt: str
    output: str
    """These three name its fields."""
    units_per_s: int = 1
    hash_tokens: int = 0
    """The tokens for each of its `hash_ids`. A CSV has none."""
    mark: str | None = None
    """A field that sets it apart from another format with the same three."""


_JSON_FIELDS = "timestamp", "input_length", "output_length"
_JSON_FORMATS = (
    _Format("Bailian", *_JSON_FIELDS, hash_tokens=16, mark="chat_id"),
    _Format("Mooncake", *_JSON_FIELDS, units_per_s=1000, hash_tokens=512),
)
_CSV_FORMATS = (
    _Format("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    _Format("BurstGPT", "Timestamp", "Request tokens", "Response tokens"),
    _Format("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens"),
    _Format("Splitwise", "arrival_timestamp", "prompt_size", "token_size"),
)


class RequestTrace(NamedTuple):
    format_name: str
    jobs: list[Job]

    def in_words(self) -> str:
        span_s = self.jobs[-1].at_s
        pace = (
            f"over {span_s:,.1f} s, {len(self.jobs) / span_s:.3g} a second" if span_s else "at once"
        )
        return f"{self.format_name}'s format, with {len(self.jobs):,} requests {pace}"


class _Row(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path, rng: Random) -> RequestTrace:
    lines = list(read_lines(path))
    is_json = re.match(r"\s*(\{|\[\s*(\{|$))", lines[0][1])
    found, rows = _json_rows(lines) if is_json else _csv_rows(lines)
    if not (rows := sorted(rows)):
        raise LabError("it holds no requests")
    # A coarse clock gives many rows one time stamp, so those are spread out up to the next.
    ticks = [(at_s, list(alike)) for at_s, alike in groupby(rows, key=lambda row: row.at_s)]
    ends_s = [at_s for at_s, _ in ticks[1:] + ticks[-1:]]
    jobs: list[Job] = []
    for (at_s, alike), end_s in zip(ticks, ends_s, strict=True):
        for row in alike:
            offset_s = rng.uniform(0, end_s - at_s) if len(alike) > 1 else 0
            pieces = _pieces(row, len(jobs), found.hash_tokens)
            jobs.append(Job(at_s - rows[0].at_s + offset_s, pieces, max(1, row.output_tokens)))
    return RequestTrace(found.name, sorted(jobs, key=lambda job: job.at_s))


def _json_rows(lines: list[tuple[int, str]]) -> tuple[_Format, list[_Row]]:
    first = _json_fields(*lines[0])
    found = next(each for each in _JSON_FORMATS if not each.mark or first.has(each.mark))
    unit, rows = "milliseconds" if found.units_per_s > 1 else "seconds", []
    for number, line in lines:
        fields = _json_fields(number, line)
        row = _Row(
            fields.get(found.time, _Time, f"a number of {unit}") / found.units_per_s,
            fields.get(found.prompt, TokenCount, "a number of tokens"),
            fields.get(found.output, TokenCount, "a number of tokens"),
            fields.get("hash_ids", tuple[int, ...] | None, "a list of whole numbers", None) or (),
        )
        if len(row.hash_ids) > 2 * (row.prompt_tokens // found.hash_tokens + 2):
            raise LabError(
                f"line {number} has {len(row.hash_ids)} hash_ids for {row.prompt_tokens} tokens, "
                f"but {found.name}'s format has one for every {found.hash_tokens}. Bailian's has "
                "one for every 16, counts seconds, and is known by its key chat_id"
            )
        rows.append(row)
    return found, rows


def _json_fields(number: int, line: str) -> "_Fields":
    try:
        fields = json.loads(line)
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise LabError(f"line {number} is not one JSON object: {reason}") from None
    if not isinstance(fields, dict):
        raise LabError(f"line {number} is not a JSON object; write one for each request")
    return _Fields(number, fields)


def _csv_rows(lines: list[tuple[int, str]]) -> tuple[_Format, list[_Row]]:
    by_columns = {(each.time, each.prompt, each.output): each for each in _CSV_FORMATS}
    names, (times, *counts) = read_columns(lines, list(by_columns))
    prompts, outputs = (
        [
            _Fields(number, {name: cell}).get(name, TokenCount, "a number of tokens")
            for number, cell in without_separators(column, name)
        ]
        for name, column in zip(names[1:], counts, strict=True)
    )
    found = by_columns[names]
    times_s = timestamps_s(times, found.time, usually_dates=found.name == "Azure")
    return found, list(map(_Row, times_s, prompts, outputs))


class _Fields:
    """The values of one line, by names in any letter case."""

    def __init__(self, line_number: int, fields: dict[str, object]) -> None:
        self._place = f"line {line_number}"
        self._fields = {plain_name(name): value for name, value in fields.items()}

    def has(self, name: str) -> bool:
        return plain_name(name) in self._fields

    def get(self, name: str, kind: Any, wanted: str, default: object = msgspec.UNSET) -> Any:
        if (value := self._fields.get(plain_name(name), default)) is msgspec.UNSET:
            raise LabError(f"{self._place} has no {name}")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise LabError(f"{self._place}: {name} must be {wanted}, not {value!r:.60}") from None


def _pieces(row: _Row, number: int, hash_tokens: int) -> tuple[Piece, ...]:
    pieces, left = [], max(1, row.prompt_tokens)
    for hash_id in row.hash_ids:
        if left:
            pieces.append(Piece(hash_id, min(left, hash_tokens)))
            left -= pieces[-1].num_tokens
    return (*pieces, Piece.unique(number, left)) if left else tuple(pieces)
