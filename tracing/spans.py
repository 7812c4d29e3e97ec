"""Lays an ended timeline out as a server span and its children."""

import heapq
from itertools import islice

from tracing.attributes import gap_attributes, request_attributes
from tracing.otlp import EncodedSpans, SpanWriter, Trace
from tracing.settings import TracingSettings
from tracing.stalls import worst_stalls
from tracing.timeline import Outcome, Timeline, UpstreamCall

# Keeps one span well inside any collector's request limit. The gaps themselves are never cut.
MAX_TOKEN_EVENTS = 50_000

_NOT_OUR_FAILURE = {Outcome.OK, Outcome.CLIENT_ERROR, Outcome.CLIENT_LEFT}


def encode_spans(timeline: Timeline, trace: Trace, settings: TracingSettings) -> EncodedSpans:
    spans = SpanWriter(trace, timeline.arrived_at, timeline.arrived_unix_ns)
    if timeline.operation:
        name = f"{timeline.operation} {timeline.model or ''}".rstrip()
    else:
        name = f"{timeline.method} {timeline.route}"
    spans.server(
        name,
        timeline.arrived_at,
        timeline.ended_at,
        request_attributes(timeline) | gap_attributes(timeline),
        error=None if timeline.outcome in _NOT_OUR_FAILURE else timeline.outcome.value,
    )
    upload_ms: float | None = timeline.upload_s * 1000
    for attempt in timeline.attempts:
        waited = {
            "tokenlane.held_by": attempt.held_by,
            "tokenlane.hold_reason": attempt.hold_reason,
            "tokenlane.upload_ms": upload_ms,
        }
        spans.child("queue", attempt.queued_at, attempt.decided_at, waited)
        upload_ms = None
        for call in attempt.calls:
            _add_leg(spans, timeline, call, settings)
    for stall in worst_stalls(timeline, settings.stall_ms):
        found = {"tokenlane.stall.cause": stall.cause, "tokenlane.stall.gap_index": stall.gap_index}
        spans.child("stall", stall.start, stall.end, found)
    return spans.encode()


def _add_leg(
    spans: SpanWriter, timeline: Timeline, call: UpstreamCall, settings: TracingSettings
) -> None:
    attributes: dict[str, object] = {
        "tokenlane.backend": call.backend,
        "server.address": call.host,
        "server.port": call.port,
    }
    is_prefill = call is timeline.prefill_call
    if not (is_prefill or call is timeline.last_call):
        attributes["tokenlane.routing_reason"] = call.reason
        spans.child("attempt", call.dispatched_at, call.ended_at, attributes, call.error)
        return
    for phase, phase_ms in (call.reply or timeline.answer).engine_ms.items():
        attributes[f"tokenlane.engine.{phase}_ms"] = phase_ms
    if is_prefill:
        attributes["tokenlane.routing_reason"] = call.reason
        spans.child("prefill", call.dispatched_at, call.ended_at, attributes, call.error)
        return
    name = "transfer" if call.stage == "decode" else "prefill"
    first_token_at, last_token_at = timeline.first_token_at, timeline.last_token_at
    if first_token_at is None or last_token_at is None:
        # Without a stream there is no telling where decode begins.
        name = name if timeline.streamed else "backend"
        spans.child(name, call.dispatched_at, call.ended_at, attributes, call.error)
        return
    admitted_from = first_token_at
    if (handover := timeline.handover) and handover.admission_ms is not None:
        admitted_from -= handover.admission_ms / 1000
        spans.child("decode_admission", admitted_from, first_token_at, {})
    spans.child(name, call.dispatched_at, admitted_from, attributes)
    ended_at = call.ended_at if call.error else last_token_at
    decode = spans.child("decode", first_token_at, ended_at, {}, call.error)
    if settings.token_events:
        moments = heapq.merge(*timeline.answer.token_times.values())
        spans.add_events(decode, "token", islice(moments, MAX_TOKEN_EVENTS))
