"""Writes a run's records, and reads them back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from tokenlane.lab.clock_time import ALL_TIME, TimeRange
from tokenlane.lab.files import read_lines, write_file
from tokenlane.lab.history import all_files, lines_near
from tokenlane.lab.jobs import Job, LabError, Piece, ended_at_s
from tracing.records import FORMAT, VERSION, Brief, Header, Record, new_header

_MAX_PLACES_SHOWN = 3
_NOT_RECORDS = (
    "line 1 is not the header of a file of Tokenlane's records; "
    "if the file is gzipped, its name must end in .gz"
)
_decode_record = msgspec.json.Decoder(Record).decode
_decode_brief = msgspec.json.Decoder(Brief).decode


class _Version(msgspec.Struct):
    format: str
    version: int


def write_records(path: Path, header: Header, records: Iterable[Record]) -> None:
    write_file(path, msgspec.json.Encoder().encode_lines([header, *records]))


def is_header(line: str) -> bool:
    return f'"{FORMAT}"' in line


def _is_of_records(line: str) -> bool:
    return is_header(line) or ('"arrived_s"' in line and '"outcome"' in line)


def _lines_of(path: Path) -> Iterator[tuple[int, str]]:
    return read_lines(path, errors="replace")  # so that a damaged byte costs one line at most


def describe_damage(places: Sequence[str]) -> list[str]:
    """A sentence on the damaged lines that were left out, if there are any."""
    count = "1 damaged line was" if len(places) == 1 else f"{len(places):,} damaged lines were"
    shown = "; ".join(places[:_MAX_PLACES_SHOWN]) + "; and more" * (len(places) > _MAX_PLACES_SHOWN)
    return [f"{count} left out: {shown}."] if places else []


def holds_records(path: Path) -> bool:
    first = all_files([path])[0]
    try:
        return first.is_file() and any(
            _is_of_records(line) for _, line in islice(_lines_of(first), 2)
        )
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


class RecordReader:
    """Reads record files as one run, with times that count from `started_unix_s`."""

    def __init__(self, paths: Sequence[Path], period: TimeRange = ALL_TIME) -> None:
        self._paths, self._period = paths, period
        self.headers: list[Header] = []
        """The headers under which the records so far were written."""
        self.started_unix_s = 0.0
        self.torn_lines: list[str] = []
        """The places of the lines that were left out, as a crash or a disk had damaged them."""
        self.is_brief = False
        """Whether to skip the long lists of each record. It may change between records."""
        self._first: tuple[Path, Header] | None = None

    def __iter__(self) -> Iterator[Brief]:
        for path in self._paths:
            try:
                yield from self._read(path)
            except LabError as error:
                raise LabError(f"{path}: {error}") from None
        # The newest is taken for the run's, and workers' files are not in the order of time.
        self.headers.sort(key=lambda each: each.reloaded_unix_s or each.started_unix_s)

    def _read(self, path: Path) -> Iterator[Brief]:
        since_s, until_s = self._period
        header, is_header_kept, has_damage = None, False, False
        lines: Iterable[tuple[int | str, str | bytes]] | None
        lines = lines_near(path, self._period) if self._period.is_bounded else None
        for place, line in lines or _lines_of(path):
            try:
                record = _decode_brief(line) if self.is_brief else _decode_record(line)
            except (ValueError, RecursionError):
                if found := _header_in(line):
                    header, is_header_kept = self._checked(path, found), False
                elif header is None and has_damage:
                    raise LabError(_NOT_RECORDS) from None
                else:
                    has_damage = True
                    self.torn_lines.append(f"{path}, {'line ' * isinstance(place, int)}{place}")
                continue
            if header is None:
                if not has_damage:
                    raise LabError(_NOT_RECORDS)
                # The header was the damaged line, so only the run's settings and start are lost.
                header = self.headers[-1] if self.headers else new_header("serve", {}, {})
            if since_s <= header.started_unix_s + record.arrived_s < until_s:
                if not is_header_kept:
                    self.headers.append(header)
                    self.started_unix_s = self.started_unix_s or header.started_unix_s
                    is_header_kept = True
                if header.started_unix_s:
                    record.arrived_s += header.started_unix_s - self.started_unix_s
                yield record
        if header is None:
            raise LabError(_NOT_RECORDS)

    def _checked(self, path: Path, header: Header) -> Header:
        """Refuses a header that does not belong with the first, or that has no clock to go by."""
        if self._period.is_bounded and not header.started_unix_s:
            raise LabError("a simulated run has no clock times for --since and --until to select")
        first_path, first = self._first = self._first or (path, header)
        if header != first and (first.source, header.source) != ("serve", "serve"):
            raise LabError(
                f"it has a run of `{header.source}` that is not the run of `{first.source}` in "
                f"{first_path}; give one run at a time, or both to `compare`"
            )
        return header


def _header_in(line: str | bytes) -> Header | None:
    try:
        found = msgspec.json.decode(line, type=_Version)
        if found.format == FORMAT and found.version > VERSION:
            raise LabError(f"its records are of version {found.version}; upgrade Tokenlane")
        return msgspec.json.decode(line, type=Header) if found.format == FORMAT else None
    except (ValueError, RecursionError):
        return None


def replay_jobs(path: Path, is_closed_loop: bool, period: TimeRange) -> list[Job]:
    """Reads a record file as a workload."""
    records = [
        record for record in RecordReader(all_files([path]), period) if isinstance(record, Record)
    ]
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
