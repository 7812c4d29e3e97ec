"""The details of one request: how it did against its targets, and where its time went."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from proxy.admin.lookup.rows import Row, row_of
from proxy.admin.wording import TARGET_NAMES, counted, duration, explain_error
from tracing.judge import TargetName, overdue_target, target_checks
from tracing.phases import Phase, Waterfall, counted_span_ms
from tracing.recent import SeenRequest
from tracing.records import Record
from tracing.timeline import Outcome

_MAX_PLOTTED_GAPS = 1000


class TargetRow(Struct):
    name: TargetName
    ms: float | None
    target_ms: float | None
    is_missed: bool


class Detail(Struct, kw_only=True):
    request: Row
    source: Literal["memory", "records"]
    summary: str
    targets: list[TargetRow]
    phases: list[Phase]
    record: Record
    """The record. Its `gaps_us` keeps only the longest of every `gaps_per_point` gaps."""
    gaps_per_point: int
    trace_url: str | None = None


def detail_of(seen: SeenRequest, source: Literal["memory", "records"]) -> Detail:
    row, record, phases = row_of(seen), seen.record, Waterfall(seen.record, seen.is_running).phases
    is_whole = record.outcome is Outcome.OK and not seen.is_running
    overdue = overdue_target(record) if row.result in ("overdue", "slow") and not is_whole else None
    targets = []
    for name, ms, target_ms in target_checks(record):
        is_missed = is_whole and not record.good and (ms or 0) > (target_ms or math.inf)
        if name == "total" and not is_whole:
            is_open = not record.streamed and record.generates  # it depends on the answer's length
            ms, target_ms = record.ended_ms, record.total_target_ms if is_open else target_ms
        targets.append(TargetRow(name, ms, target_ms, is_missed or name == overdue))
    gaps_us, stride = record.gaps_us, 1 + len(record.gaps_us) // _MAX_PLOTTED_GAPS
    gaps_us = [max(gaps_us[n : n + stride]) for n in range(0, len(gaps_us), stride)]
    return Detail(
        request=row,
        source=source,
        summary=_summary(row, record, targets, phases),
        targets=targets,
        phases=phases,
        record=replace(record, gaps_us=gaps_us, prefix_hashes=[], prefix_tokens=[]),
        gaps_per_point=stride,
    )


def _summary(row: Row, record: Record, targets: list[TargetRow], phases: list[Phase]) -> str:
    total, missed = duration(record.ended_ms), [each for each in targets if each.is_missed]
    if row.result == "good":
        breaks = counted(len(record.breaks), "break")
        resumed = f" It was resumed after {breaks}." if record.breaks else ""
        return f"It was served within its targets, in {total}.{resumed}"
    if row.result in ("running", "overdue"):
        past = f", and is past its {TARGET_NAMES[missed[0].name]} target" if missed else ""
        return f"It has been running for {total}{past}. Now: {phases[-1].name}."
    if record.error:
        verb = {"refused": "was refused", "failed": "failed"}.get(row.result, "ended")
        remark = " It does not count toward the targets." if row.result == "client" else ""
        opening = f"It {verb} after {total} with {record.error} (status {record.status})."
        return f"{opening} {explain_error(record.error)}".rstrip() + remark
    misses = " and ".join(map(_miss_in_words, missed)) or "target"
    start_ms, end_ms = counted_span_ms(record, missed[0].name if len(missed) == 1 else "total")
    longest = max(phases, key=lambda each: min(each.end_ms, end_ms) - max(each.start_ms, start_ms))
    length = duration(longest.end_ms - longest.start_ms)
    return f"It missed its {misses}. The longest part of that was {longest.name}, at {length}."


def _miss_in_words(target: TargetRow) -> str:
    name = f"{TARGET_NAMES[target.name]} target"
    if target.ms is None or target.target_ms is None:
        return name
    return f"{name} ({duration(target.ms)} against {duration(target.target_ms)})"
