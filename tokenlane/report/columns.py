"""A run's records as one array for each figure, so that a million of them stay small.

A figure that a request does not define is NaN, and so is `good` for one that the good share leaves
out. A name, such as a backend's, is kept as a number. A `Mask` selects requests.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import cast

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from policies.scheduler.waits import WAIT_FOR_ROOM
from tokenlane.lab.clock_time import ALL_TIME, TimeRange, iso
from tokenlane.lab.history import all_files
from tokenlane.lab.jobs import LabError, ended_at_s
from tokenlane.lab.record_files import RecordReader
from tokenlane.lab.recorded_fleet import RecordedFleet, fleet_of
from tokenlane.report.bursts import batches_among
from tokenlane.report.gaps import GapHistogram
from tracing.judge import Grade, grade_of, place_of_rank, tokens_of
from tracing.records import AttemptRecord, Brief, Header, Record
from tracing.timeline import Outcome

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]

NONE = "none"
"""Stands for a name that a record lacks."""

_BATCH_RECORDS = 2000
# After this many records, the gaps are read from an ever thinner sample.
_WHOLE_RECORDS, _THINNING = 20_000, 4
_FLEET_STRIDE = 8
MAX_DETAILED_RECORDS = 300_000
"""A longer run keeps only what its totals need, and its details are read for one stretch."""
_MAX_ANSWER_HASHES = 200_000
_TARGET_KEYS = "ttft_ms", "ttft_ms_per_1k_tokens", "tpot_ms", "total_ms"

_FIGURES = (
    *("arrived_s", "streamed", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("ttft_ms", "tpot_ms", "last_token_ms", "ended_ms", "num_gaps", "median_gap_ms"),
    *("ttft_target_ms", "tpot_target_ms", "total_target_ms", "transfer_ms", "decode_admission_ms"),
    *("client_wait_ms", "loop_lag_ms", "turn", "room_wait_ms", "tokens_estimated", "hosted"),
)
_DERIVED = (
    *("good", "used_prompt_tokens", "used_cached_tokens", "used_output_tokens"),
    *("grade", "class", "outcome", "error", "tenant", "model", "session", "held_by"),
    *("backend", "prefill_backend", "dispatched_ms", "handed_over_ms", "fell_back"),
    *("predicted_cached_tokens", "engine_queue_ms", "engine_prefill_ms"),
)
_FOR_TOTALS = (
    *("good", "grade", "class", "outcome", "error", "tenant", "model", "held_by"),
    *("backend", "prefill_backend", "streamed", "dispatched_ms"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "tokens_estimated", "handed_over_ms"),
    *("used_prompt_tokens", "used_cached_tokens", "used_output_tokens"),
    *("ttft_ms", "tpot_ms", "last_token_ms", "ended_ms"),
    *("ttft_target_ms", "tpot_target_ms", "total_target_ms"),
)


class Names(dict[str | None, float]):
    """Numbers each name when it is first looked up. None is NaN."""

    def __init__(self) -> None:
        super().__init__({None: math.nan})
        self.in_order: list[str] = []

    def __missing__(self, name: str) -> float:
        self[name] = number = float(len(self.in_order))
        self.in_order.append(name)
        return number

    def of(self, number: float) -> str:
        return NONE if math.isnan(number) else self.in_order[int(number)]


@dataclass
class Columns:
    """The records of one run. `run[name]` is an array with a value for each request."""

    paths: Sequence[Path]
    """The paths as they were given, each of which may stand for many `files`."""
    files: Sequence[Path]
    headers: list[Header]
    torn_lines: list[str]
    only_model: str | None = None
    """The model whose requests were read, if the others were left out."""
    period: TimeRange = ALL_TIME
    origin_unix_s: float | None = None
    """The clock time of the first arrival, from which `arrived_s` counts. None in a simulation."""
    is_detailed: bool = True
    fleets: list[tuple[float, frozenset[str]]] = field(default_factory=list)
    """The backends in service, at some moments."""
    preemptions: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The readings of each engine's counter, in the order of the records."""
    fleet: RecordedFleet = field(default_factory=lambda: RecordedFleet([]))
    figures: dict[str, Floats] = field(default_factory=dict)
    names: defaultdict[str, Names] = field(default_factory=lambda: defaultdict(Names))
    """The numbering of the names in each column."""
    num_records: int = 0
    ids: list[str] = field(default_factory=list)
    fingerprints: Counter[str] = field(default_factory=Counter)
    gaps: defaultdict[str, GapHistogram] = field(default_factory=lambda: defaultdict(GapHistogram))
    stalls: "array[float]" = field(default_factory=lambda: array("d"))
    """Four values for each stall: its record's row, its start, its length and its cause."""
    failed_calls: "array[float]" = field(default_factory=lambda: array("d"))
    """Three values for each failed upstream call: its record's row, its backend and its error."""
    prefixes: list[tuple[Sequence[int], Sequence[int]]] = field(default_factory=list)
    """The prefix hashes and their token counts, for the first records only."""
    answer_hashes: dict[str, str] = field(default_factory=dict)
    batches: list[Rows] = field(default_factory=list)

    def __getitem__(self, name: str) -> Floats:
        return self.figures[name]

    def __len__(self) -> int:
        return self.num_records

    @property
    def name(self) -> str:
        files = ", ".join(map(str, self.paths))
        return f"{files} ({self.only_model})" if self.only_model else files

    @property
    def backends(self) -> dict[str, float]:
        """The number of each backend that was sent a request."""
        return {name: self.names["backend"][name] for name in self.names["backend"].in_order}

    def has(self, column: str, *names: str) -> Mask:
        return np.isin(self[column], [self.names[column].get(name, -1) for name in names])

    def has_outcome(self, *outcomes: Outcome) -> Mask:
        return self.has("outcome", *outcomes)

    def has_grade(self, *grades: Grade) -> Mask:
        return self.has("grade", *grades)

    def counts(self, column: str, among: Mask) -> Counter[str]:
        """How many of these requests have each name."""
        numbers, counts = np.unique(self[column][among], return_counts=True)
        pairs = zip(numbers.tolist(), counts.tolist(), strict=True)
        return Counter({self.names[column].of(n): count for n, count in pairs if n >= 0})

    def by(self, column: str, among: Mask) -> dict[str, Mask]:
        return {name: among & self.has(column, name) for name in sorted(self.counts(column, among))}

    def good_pct(self, among: Mask) -> float | None:
        """The good share, or None if none of these requests counts toward it."""
        good = self["good"][among & (self["good"] >= 0)]
        return float(100 * good.mean(dtype=np.float64)) if len(good) else None

    def cached_pct(self, among: Mask) -> float | None:
        """The cached share of these requests' prompts, or None if no backend reported it."""
        known = among & (self["cached_tokens"] >= 0) & (self["prompt_tokens"] > 0)
        cached, prompt = (
            self[name][known].sum(dtype=np.float64) for name in ("cached_tokens", "prompt_tokens")
        )
        return float(100 * cached / prompt) if prompt else None

    def failures(self) -> tuple[Rows, Floats, Floats]:
        """The rows, backends and errors of the failed upstream calls."""
        rows, backends, errors = np.frombuffer(self.failed_calls).reshape(-1, 3).T
        return rows.astype(np.intp), backends, errors

    def clock_time(self, at_s: float) -> str | None:
        return None if self.origin_unix_s is None else iso(self.origin_unix_s + at_s)

    @property
    def can_be_read_again(self) -> bool:
        """Whether a stretch can be selected from its files, which a pipe rules out."""
        return self.origin_unix_s is not None and all(path.is_file() for path in self.files)

    def stretch(self, start_s: float, end_s: float) -> "Columns":
        """The records that arrived between those moments, read again with all their details."""
        assert self.origin_unix_s is not None
        since_s, until_s = self.origin_unix_s + start_s, self.origin_unix_s + end_s + 0.001
        period = TimeRange(max(since_s, self.period.since_s), min(until_s, self.period.until_s))
        return read_columns(self.paths, self.only_model, period, is_detailed=True)

    @property
    def num_preemptions(self) -> int | None:
        """How many requests the engines pre-empted, or None if that was not recorded."""
        if self.preemptions:
            return sum(max(each) - min(each) for each in self.preemptions.values())
        count = self.headers[-1].setup.get("preemptions")
        return count if isinstance(count, int) else None

    def moment_s(self, after_ms: Floats) -> Floats:
        """Converts a time since each request's arrival to seconds on the run's clock."""
        return self["arrived_s"] + after_ms / 1000


def percentile(values: Floats, rank: float) -> float:
    """The same figure as the judge's `percentiles`, for an array that is not empty."""
    place = place_of_rank(len(values), rank)
    return float(np.partition(values, place)[place])


def read_columns(
    paths: Sequence[Path],
    only_model: str | None = None,
    period: TimeRange = ALL_TIME,
    is_detailed: bool = False,
) -> Columns:
    """Reads a run. With `is_detailed`, it keeps the details however long the run is."""
    reader = RecordReader(files := all_files(paths), period)
    run = Columns(paths, files, reader.headers, reader.torn_lines, only_model, period)
    run.fleet = fleet_of(reader.headers, _tabulate(reader, run, is_detailed))
    _set_batches_apart(run)
    return run


def _set_batches_apart(run: Columns) -> None:
    """Finds the batches, and takes the default targets off their requests, as nobody set those."""
    classes = [each for header in run.headers for each in header.setup.get("classes") or ()]
    with_targets = [each["name"] for each in classes if any(map(each.get, _TARGET_KEYS))]
    candidates = (run["streamed"] == 0) & ~run.has("class", *with_targets)
    times_s = run["arrived_s"], run.moment_s(run["ended_ms"])
    waited = run.has("held_by", WAIT_FOR_ROOM.held_by)
    run.batches = list(batches_among(candidates, run["tenant"], *times_s, waited))
    is_only_slow = run.has_grade(Grade.SLOW) & run.has_outcome(Outcome.OK)
    for rows in run.batches:
        slow = rows[is_only_slow[rows]]
        run["good"][slow], run["grade"][slow] = 1, run.names["grade"][Grade.GOOD]
        run["ttft_target_ms"][rows] = run["tpot_target_ms"][rows] = math.nan


def _tabulate(reader: RecordReader, run: Columns, is_detailed: bool) -> Iterator[Brief]:
    """Fills in the columns, and yields the records that are needed to rebuild the fleet."""
    rows: list[tuple[float | None, ...]] = []
    tables: list[dict[str, Floats]] = []
    stride, rng = 1, Random(0)
    may_drop_details = not is_detailed and all(path.is_file() for path in run.files)
    for record in reader:
        if record.fleet:
            _note_fleet(record, run)
        if stride == 1 or record.fleet or (run.is_detailed and not len(rows) % _FLEET_STRIDE):
            yield record
        if run.only_model and record.model != run.only_model:
            continue
        rows.append(_row(record, run))
        if isinstance(record, Record):
            run.gaps[record.class_name or NONE].add(record.gaps_us, weight=stride)
            if stride == 1:
                run.prefixes.append((record.prefix_hashes, record.prefix_tokens))
        if len(rows) == _BATCH_RECORDS:
            tables.append(_table(rows) if run.is_detailed else _for_totals(_table(rows)))
            rows, stride = [], 1 + len(run) // _WHOLE_RECORDS * _THINNING
            is_long = run.is_detailed and len(run) > MAX_DETAILED_RECORDS
            if is_long and may_drop_details and reader.started_unix_s:
                run.is_detailed, tables = False, list(map(_for_totals, tables))
        reader.is_brief = rng.random() * stride >= 1
    if not run:
        when = run.period.in_words()
        raise LabError(
            f"{run.name}: {f'no request arrived {when}' if when else 'it holds no records'}"
        )
    if rows:
        tables.append(_table(rows) if run.is_detailed else _for_totals(_table(rows)))
    for name in list(tables[0]):
        run.figures[name] = np.concatenate([table.pop(name) for table in tables])
    first_s = float(run["arrived_s"].min())
    run.figures["arrived_s"] -= first_s
    run.fleets = [(at_s - first_s, names) for at_s, names in run.fleets]
    run.origin_unix_s = reader.started_unix_s + first_s if reader.started_unix_s else None
    run.names["prefill_backend"] = run.names["backend"]


def _note_fleet(record: Brief, run: Columns) -> None:
    run.fleets.append((ended_at_s(record), frozenset(each.name for each in record.fleet)))
    for each in record.fleet:
        if each.preemptions is not None:
            run.preemptions[each.name].append(each.preemptions)


def _for_totals(table: dict[str, Floats]) -> dict[str, Floats]:
    """The columns that totals need, at half the size. Only the arrivals need every digit."""
    small = {name: cast(Floats, table[name].astype(np.float32)) for name in _FOR_TOTALS}
    return small | {"arrived_s": table["arrived_s"]}


def _table(rows: list[tuple[float | None, ...]]) -> dict[str, Floats]:
    """Turns rows into columns. Each is a copy, so that it can be freed once it has been joined."""
    names = *_FIGURES, *_DERIVED
    cells = np.fromiter(chain.from_iterable(rows), np.float64, len(rows) * len(names))
    return {name: cells[place :: len(names)].copy() for place, name in enumerate(names)}


_figures_of = attrgetter(*_FIGURES)


def _row(record: Brief, run: Columns) -> tuple[float | None, ...]:
    names, attempts, row = run.names, record.attempts, run.num_records
    backends, legs = names["backend"], attempts[-1].legs if attempts else ()
    grade, used = grade_of(record), tokens_of(record)
    run.num_records += 1
    if run.is_detailed:
        run.ids.append(record.id)
        for stall in record.stalls:
            run.stalls.extend((row, stall.start_ms, stall.gap_ms, names["stall"][stall.cause]))
    if record.error or len(attempts) > 1:
        _note_failed_calls(attempts if grade is Grade.FAILED else attempts[:-1], row, run)
    if record.fingerprint:
        run.fingerprints[record.fingerprint] += 1
    if record.answer_hash and len(run.answer_hashes) < _MAX_ANSWER_HASHES:
        run.answer_hashes[record.id] = record.answer_hash
    labels = (
        names["grade"][grade],
        names["class"][record.class_name or NONE],
        names["outcome"][record.outcome],
        names["error"][record.error],
        names["tenant"][record.tenant],
        names["model"][record.model],
        names["session"][record.session if run.is_detailed else None],
        names["held_by"][attempts[-1].held_by if attempts else None],
    )
    fell_back = len(attempts) > 1 and any(leg.stage != "whole" for leg in attempts[0].legs)
    if legs:
        # The figures of a prompt are those of the backend that computed it.
        first, last = legs[0], legs[-1]
        engine_ms = record.engine_ms if first is last else first.engine_ms
        placement = (
            backends[last.backend],
            backends[first.backend],
            first.dispatched_ms,
            math.nan if first is last else last.dispatched_ms,
            fell_back,
            first.predicted_cached_tokens if first.routing_reason else math.nan,
        )
    else:
        # Records of a server that was benchmarked directly name no backend, so it gets a name.
        backend = backends[None if attempts or record.error else "server"]
        engine_ms, placement = (
            record.engine_ms,
            (backend, backend, 0.0, math.nan, fell_back, math.nan),
        )
    return (
        *_figures_of(record),
        None if grade is Grade.CLIENT else record.good,
        *astuple(used),
        *labels,
        *placement,
        engine_ms.get("queue"),
        engine_ms.get("prefill"),
    )


def _note_failed_calls(attempts: list[AttemptRecord], row: int, run: Columns) -> None:
    for leg in [leg for attempt in attempts for leg in attempt.legs if leg.error]:
        run.failed_calls.extend(
            (row, run.names["backend"][leg.backend], run.names["error"][leg.error])
        )
