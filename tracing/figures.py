"""Works out a request's record from its timeline. All that reports on it reads the record."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import Literal, NamedTuple

from tracing.judge import missed_target
from tracing.records import AttemptRecord, BreakRecord, LegRecord, Record, StallRecord
from tracing.timeline import GENERATING, Outcome, Timeline, clip, total_ms

MAX_STALLS = 5
_MIN_STALL_MS = 100
_TIMES_THE_MEDIAN = 3

StallCause = Literal["backend", "client", "proxy", "held_back", "resumed"]


class LongGap(NamedTuple):
    start: float
    end: float
    gap_index: int
    cause: StallCause


def record_of(timeline: Timeline, run_started_at: float = 0.0, now: float = 0.0) -> Record:
    """The record without its gaps and prefix. A request that still runs is cut off at `now`."""
    arrived_at, ended_at = timeline.arrived_at, timeline.ended_at or now
    is_running = not timeline.ended_at and now > 0
    answer = timeline.whole_answer() if is_running and timeline.breaks else timeline.answer

    def ms(moment: float) -> float:
        return round((min(moment, ended_at) - arrived_at) * 1e6) / 1000

    choices = answer.token_times.values()
    num_events = sum(map(len, choices))
    num_tokens = (num_events or None) if answer.output_tokens is None else answer.output_tokens
    record = Record(
        id=timeline.request_id,
        arrived_s=round((arrived_at - run_started_at) * 1e6) / 1e6,
        class_name=timeline.class_name,
        tenant=timeline.tenant,
        session=timeline.session,
        turn=timeline.turn,
        route=timeline.route,
        generates=timeline.operation in GENERATING,
        model=timeline.model,
        alias=timeline.alias,
        fingerprint=answer.fingerprint,
        streamed=timeline.streamed,
        outcome=timeline.outcome,
        status=timeline.status,
        error=timeline.error,
        good=False,
        prompt_tokens=answer.prompt_tokens or timeline.estimated_prompt_tokens,
        cached_tokens=answer.cached_tokens,
        output_tokens=num_tokens,
        tokens_estimated=answer.prompt_tokens is None
        or (answer.output_tokens is None and num_events > 0),
        max_tokens=timeline.max_tokens or None,
        num_choices=timeline.num_choices,
        expected_output_tokens=timeline.expected_output_tokens,
        upload_ms=ms(arrived_at + timeline.upload_s),
        ended_ms=ms(ended_at),
        ttft_target_ms=timeline.ttft_target_ms and round(timeline.ttft_target_ms * 1000) / 1000,
        tpot_target_ms=timeline.tpot_target_ms,
        total_target_ms=timeline.total_target_ms,
        engine_ms=answer.engine_ms,
        num_gaps=num_events - len(choices),
        not_resumed=timeline.not_resumed,
    )
    for attempt in timeline.attempts:
        waited = ms(attempt.queued_at), ms(attempt.decided_at), attempt.held_by, attempt.hold_reason
        record.attempts.append(AttemptRecord(*waited, legs := []))
        for call in attempt.calls:
            ended_ms = ms(call.ended_at or ended_at)
            leg = LegRecord(call.backend, ms(call.dispatched_at), ended_ms, call.reason)
            leg.predicted_cached_tokens, leg.error = call.predicted_cached_tokens, call.error
            leg.predicted_ttft_ms = call.predicted_ttft_ms and round(call.predicted_ttft_ms, 3)
            leg.stage, leg.rank = call.stage, call.rank
            if call.reply:
                leg.engine_ms = call.reply.engine_ms
                if attempt is timeline.attempts[-1]:  # this backend computed the prompt
                    record.cached_tokens = call.reply.cached_tokens
            legs.append(leg)
            record.hosted = call.is_hosted
    if timeline.attempts:
        record.queue_ms = round(timeline.queue_ms_at(ended_at) * 1000) / 1000
    if choices:
        record.ttft_ms = ms(min([times[0] for times in choices]))
        record.last_token_ms = ms(max([times[-1] for times in choices]))
        if (num_steps := (num_tokens or 0) - len(choices)) > 0:
            record.tpot_ms = round(
                total_ms([(each[0], each[-1]) for each in choices]) / num_steps, 3
            )
    elif not timeline.streamed and timeline.outcome is Outcome.OK and answer.output_tokens:
        record.last_token_ms = record.ended_ms
    _add_rare_figures(record, timeline)
    record.good = not is_running and record.outcome is Outcome.OK and not missed_target(record)
    return record


def _add_rare_figures(record: Record, timeline: Timeline) -> None:
    if timeline.room_wait_ms or timeline.tokenize_s or timeline.client_waits or timeline.loop_lags:
        record.room_wait_ms = round(timeline.room_wait_ms, 3)
        record.tokenize_ms = round(timeline.tokenize_s * 1000, 3) or None
        record.client_wait_ms = round(total_ms(timeline.client_waits), 3)
        record.loop_lag_ms = round(total_ms(timeline.loop_lags), 3)
    is_split = record.attempts and len(record.attempts[-1].legs) > 1
    if is_split and (handover := timeline.handover()):
        record.transfer_ms = round(handover.transfer_ms, 3)
        record.decode_admission_ms = handover.admission_ms and round(handover.admission_ms, 3)
    for each in timeline.breaks:
        at_ms = round((each.at - timeline.arrived_at) * 1000, 3)
        record.breaks.append(BreakRecord(at_ms, each.backend, each.cause, each.num_events - 1))


def with_gaps(record: Record, timeline: Timeline) -> Record:
    """Adds every gap in order, one choice after another, and the worst of them."""
    if not record.num_gaps:
        return record
    answer = timeline.answer if timeline.ended_at else timeline.whole_answer()
    record.gaps_us = [
        int((later - earlier) * 1e6 + 0.5)
        for times in answer.token_times.values()
        for earlier, later in pairwise(times)
    ]
    record.median_gap_ms = median_low(record.gaps_us) / 1000
    for start, end, _, cause in worst_stalls(timeline, record, _MIN_STALL_MS):
        start_ms, gap_ms = (start - timeline.arrived_at) * 1000, (end - start) * 1000
        record.stalls.append(StallRecord(round(start_ms, 3), round(gap_ms, 3), cause))
    return record


def whole_record_of(timeline: Timeline, run_started_at: float = 0.0) -> Record:
    record = with_gaps(record_of(timeline, run_started_at), timeline)
    record.prefix_hashes, record.prefix_tokens = timeline.prefix()
    return record


def worst_stalls(timeline: Timeline, record: Record, min_ms: float) -> list[LongGap]:
    """The longest gaps of at least `min_ms` that are also well above the answer's median gap."""
    gaps_us = record.gaps_us
    if max(gaps_us, default=0) < min_ms * 1000:
        return []
    usual_ms = (record.median_gap_ms or 0) if len(gaps_us) > 1 else 0
    threshold_us = 1000 * max(min_ms, _TIMES_THE_MEDIAN * usual_ms)
    answer = timeline.answer if timeline.ended_at else timeline.whole_answer()
    intervals = (pair for times in answer.token_times.values() for pair in pairwise(times))
    long_gaps = [
        (gap_us, index, interval)
        for index, (gap_us, interval) in enumerate(zip(gaps_us, intervals, strict=True))
        if gap_us >= threshold_us
    ]
    return sorted(
        LongGap(start, end, index, _cause(timeline, start, end))
        for _, index, (start, end) in heapq.nlargest(MAX_STALLS, long_gaps)
    )


def _cause(timeline: Timeline, start: float, end: float) -> StallCause:
    if any(start <= each.at < end for each in timeline.breaks):
        return "resumed"
    half_ms = (end - start) * 1000 / 2
    if total_ms(clip(timeline.client_waits, start, end)) > half_ms:
        return "client"
    if total_ms(clip(timeline.loop_lags, start, end)) > half_ms:
        return "proxy"
    if any(_ran_through(events, start, end) for events in timeline.neighbours):
        return "held_back"  # by a tool-call parser, say: an engine's stall stops every stream
    return "backend"


def _ran_through(events: Sequence[float], start: float, end: float) -> bool:
    within = events[bisect_left(events, start) : bisect_left(events, end)]
    gaps = [later - earlier for earlier, later in pairwise([start, *within, end])]
    return max(gaps) < (end - start) / 2
