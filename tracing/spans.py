"""Lays an ended timeline out as a server span and its children."""

import heapq
from itertools import islice

from tracing.attributes import request_attributes
from tracing.figures import worst_stalls
from tracing.otlp import EncodedSpans, SpanWriter, Trace
from tracing.records import Record
from tracing.settings import TracingSettings
from tracing.timeline import GENERATING, Break, Outcome, Timeline, UpstreamCall

# Keeps one span well inside any collector's request limit. The gaps themselves are never cut.
MAX_TOKEN_EVENTS = 50_000

_NOT_OUR_FAILURE = {Outcome.OK, Outcome.CLIENT_ERROR, Outcome.CLIENT_LEFT}


def encode_spans(
    timeline: Timeline, record: Record, trace: Trace, settings: TracingSettings
) -> EncodedSpans:
    spans = SpanWriter(trace, timeline.arrived_at, timeline.arrived_unix_ns)
    if timeline.operation in (*GENERATING, "embeddings"):  # the conventions name no others
        name = f"{timeline.operation} {timeline.model or ''}".rstrip()
    else:
        name = f"{timeline.method} {timeline.route}"
    spans.server(
        name,
        timeline.arrived_at,
        timeline.ended_at,
        request_attributes(timeline, record),
        error=None if timeline.outcome in _NOT_OUR_FAILURE else timeline.outcome.value,
    )
    upload_ms: float | None = record.upload_ms
    broken = {each.attempt_index: each for each in timeline.breaks}
    for index, attempt in enumerate(timeline.attempts):
        waited = {
            "tokenlane.held_by": attempt.held_by,
            "tokenlane.hold_reason": attempt.hold_reason,
            "tokenlane.upload_ms": upload_ms,
        }
        spans.child("queue", attempt.queued_at, attempt.decided_at, waited)
        upload_ms = None
        for call in attempt.calls:
            if index in broken and call.stage != "prefill":
                _add_part(spans, call, broken[index])
            elif attempt is not timeline.attempts[-1]:
                attributes = _where(call) | {"tokenlane.routing_reason": call.reason}
                spans.child("attempt", call.dispatched_at, call.ended_at, attributes, call.error)
            else:
                _add_call(spans, timeline, record, call, settings)
    for each in timeline.breaks:
        _add_break(spans, timeline, each)
    for stall in worst_stalls(timeline, record, settings.stall_ms) if record.gaps_us else ():
        found = {"tokenlane.stall.cause": stall.cause, "tokenlane.stall.gap_index": stall.gap_index}
        if stall.cause != "resumed":  # that gap has a `break` span
            spans.child("stall", stall.start, stall.end, found)
    return spans.encode()


def _add_break(spans: SpanWriter, timeline: Timeline, broken: Break) -> None:
    """Adds the gap from the last token before a break to the first after it, if one came."""
    times, count = timeline.answer.token_times.get(0, ()), broken.num_events
    start = times[count - 1] if count else broken.at
    end = times[count] if count < len(times) else timeline.ended_at
    attributes = {
        "tokenlane.backend": broken.backend,
        "tokenlane.break.cause": broken.cause,
        "tokenlane.break.gap_index": count - 1 if 0 < count < len(times) else None,
    }
    spans.child("break", start, end, attributes)


def _where(call: UpstreamCall) -> dict[str, object]:
    return {
        "tokenlane.backend": call.backend,
        "server.address": call.host,
        "server.port": call.port,
    }


def _add_part(spans: SpanWriter, call: UpstreamCall, broken: Break) -> None:
    """Adds a call that streamed part of an answer, and then broke off."""
    attributes = _where(call) | {"tokenlane.routing_reason": call.reason}
    if times := broken.answer.token_times.get(0):
        spans.child("prefill", call.dispatched_at, times[0], attributes)
        spans.child("decode", times[0], call.ended_at, _where(call), call.error)
    else:
        spans.child("attempt", call.dispatched_at, call.ended_at, attributes, call.error)


def _add_call(
    spans: SpanWriter,
    timeline: Timeline,
    record: Record,
    call: UpstreamCall,
    settings: TracingSettings,
) -> None:
    attributes = _where(call)
    for phase, phase_ms in (call.reply or timeline.answer).engine_ms.items():
        attributes[f"tokenlane.engine.{phase}_ms"] = phase_ms
    if call.stage == "prefill":
        attributes["tokenlane.routing_reason"] = call.reason
        spans.child("prefill", call.dispatched_at, call.ended_at, attributes, call.error)
        return
    name = "transfer" if call.stage == "decode" else "prefill"
    num_earlier = timeline.breaks[-1].num_events if timeline.breaks else 0
    choices = [times for times in timeline.answer.token_times.values() if len(times) > num_earlier]
    if not choices:
        # Without a stream there is no telling where decode begins.
        name = name if timeline.streamed else "backend"
        spans.child(name, call.dispatched_at, call.ended_at, attributes, call.error)
        return
    admitted_from = first_token_at = min([times[num_earlier] for times in choices])
    if record.decode_admission_ms is not None:
        admitted_from -= record.decode_admission_ms / 1000
        spans.child("decode_admission", admitted_from, first_token_at, {})
    spans.child(name, call.dispatched_at, admitted_from, attributes)
    ended_at = call.ended_at if call.error else max([times[-1] for times in choices])
    decode = spans.child("decode", first_token_at, ended_at, {}, call.error)
    if settings.token_events:
        moments = heapq.merge(*timeline.answer.token_times.values())
        spans.add_events(decode, "token", islice(moments, MAX_TOKEN_EVENTS))
