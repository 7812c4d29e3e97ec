"""A run's records as one array for each figure, so that a million of them stay small.

A figure that a request does not define is NaN.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from policies.scheduler.verdicts import WAIT_FOR_DECODE_ROOM
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader
from tokenlane.report.gaps import GapHistogram
from tracing.records import Brief, Header, Record
from tracing.timeline import Outcome

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

OUTCOMES = list(Outcome)
_OUTCOME_NUMBERS = {outcome: number for number, outcome in enumerate(OUTCOMES)}
_BATCH_RECORDS = 2000
# After this many, the gaps are read from an ever thinner sample.
_WHOLE_RECORDS = 20_000
_MAX_ANSWERS = 200_000

_FIGURES = (
    *("arrived_s", "streamed", "good", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("queue_ms", "ttft_ms", "tpot_ms", "last_token_ms", "ended_ms"),
    *("ttft_target_ms", "tpot_target_ms", "num_gaps", "median_gap_ms"),
    *("transfer_ms", "decode_admission_ms"),
)
_DERIVED = (
    *("class", "backend", "outcome", "dispatched_ms", "predicted_cached_tokens"),
    *("engine_queue_ms", "engine_prefill_ms"),
    *("prefill_backend", "handed_over_ms", "waited_for_decode", "fell_back"),
)


@dataclass
class Columns:
    name: str
    headers: list[Header]
    torn_lines: list[str]
    figures: dict[str, Floats] = field(default_factory=dict)
    class_names: dict[str, int] = field(default_factory=dict)
    backend_names: dict[str, int] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)
    models: Counter[str] = field(default_factory=Counter)
    fingerprints: Counter[str] = field(default_factory=Counter)
    errors: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By class and code."""
    held_by: Counter[str] = field(default_factory=Counter)
    gaps: defaultdict[str, GapHistogram] = field(default_factory=lambda: defaultdict(GapHistogram))
    stalls: "array[float]" = field(default_factory=lambda: array("d"))
    """For each: its record's number, its start and its length."""
    prefixes: list[tuple[Sequence[int], Sequence[int]]] = field(default_factory=list)
    """Of the first records only."""
    answer_hashes: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Floats:
        return self.figures[name]

    def __len__(self) -> int:
        return len(self.ids)

    def has_outcome(self, *outcomes: Outcome) -> Mask:
        return np.isin(self["outcome"], [_OUTCOME_NUMBERS[outcome] for outcome in outcomes])

    def by_class(self, among: Mask) -> dict[str, Mask]:
        masks = {name: among & (self["class"] == n) for name, n in sorted(self.class_names.items())}
        return {name: mask for name, mask in masks.items() if mask.any()}


def read_columns(paths: Sequence[Path]) -> Columns:
    reader = RecordReader(paths)
    columns = Columns(", ".join(map(str, paths)), reader.headers, reader.torn_lines)
    tables, rows, stride, rng = [], [], 1, Random(0)
    for record in reader:
        rows.append(_row(record, columns))
        if isinstance(record, Record):
            columns.gaps[record.class_name or "none"].add(record.gaps_us, weight=stride)
            if stride == 1:
                columns.prefixes.append((record.prefix_hashes, record.prefix_tokens))
        if len(rows) == _BATCH_RECORDS:
            tables.append(np.array(rows, dtype=np.float64).T)
            rows, stride = [], 1 + len(columns) // _WHOLE_RECORDS
        reader.is_brief = rng.random() * stride >= 1
    if not columns:
        raise LabError(f"{columns.name}: it holds no records")
    tables += [np.array(rows, dtype=np.float64).T] * bool(rows)
    columns.figures = dict(zip((*_FIGURES, *_DERIVED), np.hstack(tables), strict=True))
    columns.figures["arrived_s"] -= columns["arrived_s"].min()
    return columns


_figures_of = attrgetter(*_FIGURES)


def _row(record: Brief, columns: Columns) -> tuple[float | None, ...]:
    class_name, attempt = record.class_name or "none", record.attempts[-1:] or None
    leg = attempt[0].legs[-1] if attempt and attempt[0].legs else None
    for stall in record.stalls:
        columns.stalls.extend((len(columns.ids), stall.start_ms, stall.gap_ms))
    columns.ids.append(record.id)
    if record.error:
        columns.errors[class_name, record.error] += 1
    elif record.model:
        columns.models[record.model] += 1
    if record.fingerprint:
        columns.fingerprints[record.fingerprint] += 1
    if attempt and attempt[0].held_by:
        columns.held_by[attempt[0].held_by] += 1
    if record.answer_hash and len(columns.answer_hashes) < _MAX_ANSWERS:
        columns.answer_hashes[record.id] = record.answer_hash
    # A server that was benchmarked directly names no backend, yet it is one.
    backend = leg.backend if leg else None if attempt or record.error else "server"
    classes, backends = columns.class_names, columns.backend_names
    # The figures of a prompt are those of the backend that computed it.
    first = attempt[0].legs[0] if attempt and leg else None
    is_split = first is not leg
    engine_ms = first.engine_ms if first and is_split else record.engine_ms
    prefill_backend = first.backend if first else backend
    return (
        *_figures_of(record),
        classes.setdefault(class_name, len(classes)),
        backends.setdefault(backend, len(backends)) if backend else math.nan,
        _OUTCOME_NUMBERS[record.outcome],
        first.dispatched_ms if first else 0.0,
        first.predicted_cached_tokens if first and first.routing_reason else None,
        engine_ms.get("queue"),
        engine_ms.get("prefill"),
        backends.setdefault(prefill_backend, len(backends)) if prefill_backend else math.nan,
        leg.dispatched_ms if leg and is_split else None,
        bool(attempt and attempt[0].held_by == WAIT_FOR_DECODE_ROOM.held_by),
        len(record.attempts) > 1 and any(e.stage != "whole" for e in record.attempts[0].legs),
    )
