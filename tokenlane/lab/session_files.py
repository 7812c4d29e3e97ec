"""Reads sessions from kv-cache-tester's traces, from a compact form, and from records."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from tokenlane.lab.clock_time import ALL_TIME, TimeRange
from tokenlane.lab.files import read_lines
from tokenlane.lab.history import all_files
from tokenlane.lab.jobs import LabError, TokenCount, ended_at_s
from tokenlane.lab.record_files import RecordReader, holds_records
from tokenlane.lab.sessions import Session, SessionSet, Turn
from tracing.records import Record
from tracing.timeline import Outcome

T = TypeVar("T")

_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class _Compact(Struct):
    """One line of the compact form."""

    turns: list[tuple[_Seconds, TokenCount, TokenCount, TokenCount]]


class _Entry(Struct, gc=False):
    """A request in a kv-cache-tester trace or, if it has `requests`, a subagent."""

    t: float
    prompt_tokens: TokenCount | None = field(name="in", default=None)
    output_tokens: TokenCount = field(name="out", default=1)
    hash_ids: list[int] = []
    api_time: float | None = None
    think_time: float | None = None
    duration_ms: float | None = None
    requests: "list[_Entry] | None" = None


class _Trace(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1)] = 64


def holds_sessions(first_line: str) -> bool:
    """Whether a file starts like sessions: with their keys, or with a JSON object left open."""
    return bool(re.match(r'\s*\{(\s*$|.*"(turns|requests)"\s*:\s*\[)', first_line))


def read_sessions(path: Path, period: TimeRange = ALL_TIME) -> SessionSet:
    """Reads the sessions of one file, or of all the JSON files in a folder."""
    if holds_records(path):
        found = _recorded_sessions(path, period)
    else:
        paths = sorted(path.glob("*.[jJ][sS][oO][nN]*")) if path.is_dir() else [path]
        found = SessionSet([session for each in paths for session in _read_file(each) if session])
    if not found.sessions:
        raise LabError(f"{path}: it holds no sessions")
    return found


def _read_file(path: Path) -> list[Session]:
    try:
        lines = list(read_lines(path))
        if not holds_sessions(lines[0][1]):
            raise LabError("it holds neither sessions nor records, so --users cannot replay it")
        if '"turns"' in lines[0][1]:
            return [
                tuple(Turn(*turn) for turn in _decode(line, _Compact, f"line {number}").turns)
                for number, line in lines
            ]
        trace = _decode("".join(line for _, line in lines), _Trace, "it")
        return [_traced_session(trace.requests, trace.block_size)]
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


def _decode(text: str, kind: type[T], place: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise LabError(f"{place} is not a session: {error}") from None


class _Prefixes:
    """Remembers which prompt last held each block. Equal hashes mean equal prefixes."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}

    def add(self, number: int, hashes: Sequence[int]) -> tuple[int, int | None]:
        """Adds a prompt. Returns the number of its known blocks, and their last holder."""
        depth = bisect_left(hashes, True, key=lambda each: each not in self._holders)
        holder = self._holders[hashes[depth - 1]] if depth else None
        self._holders.update(dict.fromkeys(hashes, number))
        return depth, holder


def _traced_session(entries: list[_Entry], block_tokens: int) -> Session:
    """Converts the requests of a kv-cache-tester trace to a session."""
    turns: list[Turn] = []
    subagents: list[_Entry] = []
    prefixes, ended_s = _Prefixes(), entries[0].t if entries else 0.0
    for entry in entries:
        if entry.requests is not None:
            subagents.append(entry)
            continue
        if entry.prompt_tokens is None:
            raise LabError(f"its request at t = {entry.t:g} has no `in`")
        depth, holder = prefixes.add(len(turns), entry.hash_ids)
        # The recorded pause includes the subagents' time, which the replay spends for itself.
        pause_s = entry.t - ended_s if entry.think_time is None else entry.think_time
        pause_s -= max((each.duration_ms or 0 for each in subagents), default=0) / 1000
        nested = [_traced_session(each.requests or [], block_tokens) for each in subagents]
        turns.append(
            Turn(
                max(0, pause_s),
                entry.prompt_tokens,
                depth * block_tokens,
                entry.output_tokens,
                turns_back=1 if holder is None else len(turns) - holder,
                subagents=tuple(filter(None, nested)),
            )
        )
        subagents, ended_s = [], entry.t + (entry.api_time or 0)
    return tuple(turns)


def _recorded_sessions(path: Path, period: TimeRange) -> SessionSet:
    """Groups the served requests into sessions. The others were retried or given up."""
    records = [
        record
        for record in RecordReader(all_files([path]), period)
        if isinstance(record, Record) and record.generates and record.outcome is Outcome.OK
    ]
    records.sort(key=lambda record: record.arrived_s)
    groups: dict[object, list[Record]] = {}
    keys: list[object] = []
    prefixes, shared_tokens = _Prefixes(), []
    for number, record in enumerate(records):
        depth, holder = prefixes.add(number, record.prefix_hashes)
        key: object = record.session or number
        if not record.session and holder is not None and _continues(record, records[holder], depth):
            key = keys[holder]
        if key not in groups:
            shared_tokens.append(sum(record.prefix_tokens[:depth]))
        keys.append(key)
        groups.setdefault(key, []).append(record)
    sessions = [_recorded_session(group) for group in groups.values()]
    # The first session had no other to share its opening with.
    return SessionSet(sessions, median_low(shared_tokens[1:] or [0]))


def _continues(record: Record, earlier: Record, depth: int) -> bool:
    """Whether the prompt repeats the earlier one, whose last piece may have grown since."""
    return record.tenant == earlier.tenant and depth >= len(earlier.prefix_hashes) - 1


def _recorded_session(records: list[Record]) -> Session:
    turns: list[Turn] = []
    prefixes, ended_s = _Prefixes(), records[0].arrived_s
    for number, record in enumerate(records):
        depth, holder = prefixes.add(number, record.prefix_hashes)
        turns.append(
            Turn(
                max(0, record.arrived_s - ended_s),
                record.prompt_tokens or 1,
                sum(record.prefix_tokens[:depth]),
                record.output_tokens or 1,
                turns_back=1 if holder is None else number - holder,
                streamed=record.streamed,
                tenant=record.tenant or "",
            )
        )
        ended_s = ended_at_s(record)
    return tuple(turns)
