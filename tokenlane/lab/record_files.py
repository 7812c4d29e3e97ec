"""Writes a run's records, and reads them back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from tokenlane.lab.files import read_lines, write_file
from tokenlane.lab.jobs import Job, LabError, Piece, ended_at_s
from tracing.records import FORMAT, VERSION, Brief, Header, Record

_decode_record = msgspec.json.Decoder(Record).decode
_decode_brief = msgspec.json.Decoder(Brief).decode


class _Version(msgspec.Struct):
    format: str
    version: int


def write_records(path: Path, header: Header, records: Iterable[Record]) -> None:
    write_file(path, msgspec.json.Encoder().encode_lines([header, *records]))


def is_header(line: str) -> bool:
    return f'"{FORMAT}"' in line


def holds_records(path: Path) -> bool:
    try:
        return path.is_file() and is_header(next(read_lines(path))[1])
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


class RecordReader:
    """Reads record files as one run, with times that count from the first header's start."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.headers: list[Header] = []
        self.torn_lines: list[str] = []
        """The places of lines that a crash or a full disk cut short."""
        self.is_brief = False
        """Whether to skip the long lists of each record. It may change between records."""

    def __iter__(self) -> Iterator[Brief]:
        for path in self._paths:
            try:
                yield from self._read(path)
            except LabError as error:
                raise LabError(f"{path}: {error}") from None

    def _read(self, path: Path) -> Iterator[Brief]:
        offset_s = torn_number = None
        for number, line in read_lines(path):
            try:
                record = _decode_brief(line) if self.is_brief else _decode_record(line)
            except msgspec.DecodeError as error:
                record = None
                if header := _header_in(line, number):
                    self.headers.append(header)
                    offset_s = header.started_unix_s - self.headers[0].started_unix_s
                    torn_number = None
                    continue
                if offset_s is not None and isinstance(error, msgspec.ValidationError):
                    raise LabError(f"line {number} is not a record: {error}") from None
            if offset_s is None:
                raise LabError(f"line {number} is not the header of a file of Tokenlane's records")
            if torn_number:  # only the last line before a header, or before the end, can be torn
                raise LabError(f"line {torn_number} is not valid JSON")
            if record is None:
                torn_number = number
                self.torn_lines.append(f"{path}, line {number}")
            else:
                record.arrived_s += offset_s
                yield record


def _header_in(line: str, number: int) -> Header | None:
    try:
        found = msgspec.json.decode(line, type=_Version)
        if found.format == FORMAT and found.version > VERSION:
            raise LabError(f"its records are of version {found.version}; upgrade Tokenlane")
        return msgspec.json.decode(line, type=Header) if found.format == FORMAT else None
    except msgspec.DecodeError as error:
        if is_header(line) and isinstance(error, msgspec.ValidationError):
            raise LabError(f"line {number} is a damaged header: {error}") from None
        return None


def replay_jobs(path: Path, is_closed_loop: bool = True) -> list[Job]:
    """Reads a record file as a workload."""
    records = [record for record in RecordReader([path]) if isinstance(record, Record)]
    try:
        return jobs_of(records, is_closed_loop)
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


def is_replayed(record: Brief) -> bool:
    """Whether a replay sends the request again. It must have had a prompt, and generate text."""
    return bool(record.generates and record.prompt_tokens)


def jobs_of(records: Sequence[Record], is_closed_loop: bool = True) -> list[Job]:
    """Makes a job of each replayed record, in the order of arrival.

    A request that got no answer is given one of the median length. In a closed loop, a turn that
    was sent after its session's previous turn had ended waits for that turn again.
    """
    records = [record for record in records if is_replayed(record)]
    if not (lengths := sorted(record.output_tokens for record in records if record.output_tokens)):
        raise LabError("it holds no answered requests")
    sizes: dict[int, int] = {}
    prompts = [_pieces_of(record, number, sizes) for number, record in enumerate(records)]
    first_s, median_tokens = min(record.arrived_s for record in records), lengths[len(lengths) // 2]
    jobs: list[Job] = []
    last_turns: dict[str, tuple[int, float]] = {}
    for record, pieces in sorted(zip(records, prompts, strict=True), key=lambda p: p[0].arrived_s):
        job = Job(
            record.arrived_s - first_s,
            pieces,
            record.output_tokens or median_tokens,
            record.streamed,
            tenant=record.tenant or "",
            session=record.session or "",
            model=record.model,
        )
        if is_closed_loop and record.session:
            leader, ended_s = last_turns.get(record.session, (None, math.inf))
            if ended_s <= record.arrived_s:
                job = job._replace(at_s=record.arrived_s - ended_s, follows=leader)
            last_turns[record.session] = len(jobs), ended_at_s(record)
        jobs.append(job)
    return jobs


def _pieces_of(record: Record, number: int, sizes: dict[int, int]) -> tuple[Piece, ...]:
    """Splits a prompt into pieces.

    A shared piece keeps the size that it had first, because recorded sizes are estimates.
    """
    pieces, left = [], record.prompt_tokens or 0
    for digest, tokens in zip(record.prefix_hashes, record.prefix_tokens, strict=False):
        if size := min(left, sizes.setdefault(digest, tokens)):
            pieces.append(Piece(digest, size))
            left -= size
    return (*pieces, Piece.unique(number, left)) if left else tuple(pieces)
