"""A run's records as one array for each figure, so that a million of them stay small.

A figure that a request does not define is NaN.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader
from tokenlane.report.gaps import GapScanner
from tracing.records import Header, Record
from tracing.timeline import Outcome

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

OUTCOMES = list(Outcome)
_OUTCOME_NUMBERS = {outcome: number for number, outcome in enumerate(OUTCOMES)}
_BATCH_RECORDS = 2000
_MAX_PREFIX_RECORDS = 20_000
_MAX_ANSWERS = 200_000

_FIGURES = (
    *("arrived_s", "streamed", "good", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("queue_ms", "ttft_ms", "tpot_ms", "last_token_ms", "ended_ms"),
    *("ttft_target_ms", "tpot_target_ms"),
)
_DERIVED = (
    *("class", "backend", "outcome", "dispatched_ms", "predicted_cached_tokens"),
    *("engine_queue_ms", "engine_prefill_ms"),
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
    servers: Counter[str] = field(default_factory=Counter)
    errors: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By class and code."""
    held_by: Counter[str] = field(default_factory=Counter)
    gaps: GapScanner = field(default_factory=GapScanner)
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
    tables = []
    for batch in _batches(iter(reader)):
        tables.append(np.array([_row(record, columns) for record in batch], dtype=np.float64).T)
        columns.gaps.scan(batch, first_row=len(columns) - len(batch))
    if not tables:
        raise LabError(f"{columns.name}: it holds no records")
    columns.figures = dict(zip((*_FIGURES, *_DERIVED), np.hstack(tables), strict=True))
    columns.figures["arrived_s"] -= columns["arrived_s"].min()
    columns.figures |= columns.gaps.per_request()
    return columns


def _batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    while batch := list(islice(records, _BATCH_RECORDS)):
        yield batch


_figures_of = attrgetter(*_FIGURES)


def _row(record: Record, columns: Columns) -> tuple[float | None, ...]:
    class_name, attempt = record.class_name or "none", record.attempts[-1:] or None
    leg = attempt[0].legs[-1] if attempt and attempt[0].legs else None
    columns.ids.append(record.id)
    if record.error:
        columns.errors[class_name, record.error] += 1
    elif record.model:
        columns.models[record.model] += 1
    if record.server:
        columns.servers[record.server] += 1
    if attempt and attempt[0].held_by:
        columns.held_by[attempt[0].held_by.partition(": ")[0]] += 1
    if len(columns.prefixes) < _MAX_PREFIX_RECORDS:
        columns.prefixes.append((record.prefix_hashes, record.prefix_tokens))
    if record.answer_hash and len(columns.answer_hashes) < _MAX_ANSWERS:
        columns.answer_hashes[record.id] = record.answer_hash
    # A server that was benchmarked directly names no backend, yet it is one.
    backend = leg.backend if leg else None if attempt or record.error else "server"
    classes, backends = columns.class_names, columns.backend_names
    return (
        *_figures_of(record),
        classes.setdefault(class_name, len(classes)),
        backends.setdefault(backend, len(backends)) if backend else math.nan,
        _OUTCOME_NUMBERS[record.outcome],
        leg.dispatched_ms if leg else 0.0,
        leg.predicted_cached_tokens if leg and leg.reason else None,
        record.engine_ms.get("queue"),
        record.engine_ms.get("prefill"),
    )
