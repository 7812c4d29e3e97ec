"""The details of one request: how it did against its targets, and where its time went."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from proxy.admin.lookup.rows import Row
from proxy.admin.lookup.waterfall import Phase, Waterfall
from proxy.admin.wording import TARGET_NAMES, counted, duration, explain_error
from tracing.records import Record
from tracing.timeline import Outcome

_MAX_PLOTTED_GAPS = 1000


class Target(Struct):
    name: str
    """`ttft`, `tpot` or `total`."""
    ms: float | None
    target_ms: float | None
    is_missed: bool


class Detail(Struct, kw_only=True):
    request: Row
    source: Literal["memory", "records"]
    summary: str
    targets: list[Target]
    phases: list[Phase]
    record: Record
    """The record. Its `gaps_us` keeps only the longest of every `gaps_per_point` gaps."""
    gaps_per_point: int
    trace_url: str | None = None


def detail_of(
    row: Row,
    record: Record,
    source: Literal["memory", "records"],
    upload_ms: float = 0.0,
    overdue_target: str | None = None,
) -> Detail:
    is_running = row.result in ("running", "overdue")
    phases = Waterfall(record, upload_ms, is_running).phases
    targets = _targets(record)
    if is_running:
        targets = [replace(each, is_missed=each.name == overdue_target) for each in targets]
    gaps_us, stride = record.gaps_us, 1 + len(record.gaps_us) // _MAX_PLOTTED_GAPS
    gaps_us = [max(gaps_us[n : n + stride]) for n in range(0, len(gaps_us), stride)]
    is_good = record.good and not is_running
    return Detail(
        request=row,
        source=source,
        summary=_summary(row, record, targets, phases),
        targets=targets,
        phases=phases,
        record=replace(record, good=is_good, gaps_us=gaps_us, prefix_hashes=[], prefix_tokens=[]),
        gaps_per_point=stride,
    )


def _targets(record: Record) -> list[Target]:
    if not record.streamed:
        is_missed = record.outcome is Outcome.OK and not record.good
        target_ms = _whole_reply_target_ms(record)
        if is_missed and (target_ms or 0) >= record.ended_ms:
            target_ms = None  # it had several choices, and a record does not say how many
        return [Target("total", record.ended_ms, target_ms, is_missed)]
    figures = [
        ("ttft", record.ttft_ms, record.ttft_target_ms),
        ("tpot", record.tpot_ms, record.tpot_target_ms),
        ("total", record.ended_ms, record.total_target_ms),
    ]
    return [
        Target(name, ms, target_ms, not record.good and bool(ms and target_ms and ms > target_ms))
        for name, ms, target_ms in figures
    ]


def _whole_reply_target_ms(record: Record) -> float | None:
    if record.total_target_ms is not None:
        return record.total_target_ms
    if record.generates and record.output_tokens is None and record.status is None:
        return None  # it is running, and the target depends on the length of its answer
    if (num_gaps := (record.output_tokens or 0) - 1) <= 0:
        return record.ttft_target_ms
    if record.ttft_target_ms is None or record.tpot_target_ms is None:
        return None
    return record.ttft_target_ms + num_gaps * record.tpot_target_ms


def _summary(row: Row, record: Record, targets: list[Target], phases: list[Phase]) -> str:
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
        blame = " It does not count toward the targets." if row.result == "client" else ""
        opening = f"It {verb} after {total} with {record.error} (status {record.status})."
        return f"{opening} {explain_error(record.error)}".rstrip() + blame
    misses = " and ".join(map(_miss_in_words, missed)) or "target"
    longest = _longest_phase(record, phases, [each.name for each in missed])
    length = duration(longest.end_ms - longest.start_ms)
    return f"It missed its {misses}. The longest part of that was {longest.name}, at {length}."


def _miss_in_words(target: Target) -> str:
    name = f"{TARGET_NAMES[target.name]} target"
    if target.ms is None or target.target_ms is None:
        return name
    return f"{name} ({duration(target.ms)} against {duration(target.target_ms)})"


def _longest_phase(record: Record, phases: list[Phase], missed: list[str]) -> Phase:
    """The longest of the phases that count toward the missed targets."""
    first_ms = record.ttft_ms or 0
    if missed == ["ttft"]:
        phases = [phase for phase in phases if phase.start_ms < first_ms] or phases
    elif missed == ["tpot"]:
        phases = [phase for phase in phases if phase.end_ms > first_ms] or phases
    return max(phases, key=lambda phase: phase.end_ms - phase.start_ms)
