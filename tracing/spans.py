"""Turns an ended timeline into a server span and its children.

Every time is already known, so the spans are made finished rather than started and ended.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import getrandbits
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from tracing.attributes import Attributes, gap_attributes, request_attributes
from tracing.settings import TracingSettings
from tracing.stalls import worst_stalls
from tracing.timeline import Leg, Outcome, Timeline

# Keeps one span well inside any collector's request limit. The gaps themselves are never cut.
MAX_TOKEN_EVENTS = 50_000

_SCOPE = InstrumentationScope("tokenlane")
_UNSET = Status()
_NOT_OUR_FAILURE = {Outcome.OK, Outcome.CLIENT_ERROR, Outcome.CLIENT_LEFT}


class Trace(NamedTuple):
    """A request's place in a trace: its own span, and the caller's if there is one."""

    span: SpanContext
    parent: SpanContext | None


@dataclass(slots=True)
class RequestSpans:
    timeline: Timeline
    trace: Trace
    settings: TracingSettings
    resource: Resource

    @property
    def size_bytes(self) -> int:
        """Roughly the memory that this holds while it waits to be exported."""
        return 3000 + 8 * self.timeline.answer.num_events

    def __iter__(self) -> Iterator[ReadableSpan]:
        timeline, gaps_us = self.timeline, self.timeline.gaps_us()
        name = f"{timeline.method} {timeline.route}"
        if timeline.operation:
            name = f"{timeline.operation} {timeline.model or ''}".rstrip()
        yield self._span(
            name,
            timeline.arrived_at,
            timeline.ended_at,
            request_attributes(timeline) | gap_attributes(timeline, gaps_us),
            error=None if timeline.outcome in _NOT_OUR_FAILURE else timeline.outcome.value,
            is_server=True,
        )
        for attempt in timeline.attempts:
            waited: Attributes = {"tokenlane.held_by": attempt.held_by}
            if attempt is timeline.attempts[0]:
                waited["tokenlane.upload_ms"] = timeline.upload_s * 1000
            yield self._span("queue", attempt.queued_at, attempt.decided_at, waited)
            for leg in attempt.legs:
                yield from self._leg_spans(leg)
        for stall in worst_stalls(timeline, gaps_us, self.settings.stall_ms):
            found: Attributes = {
                "tokenlane.stall.cause": stall.cause,
                "tokenlane.stall.gap_index": stall.gap_index,
            }
            yield self._span("stall", stall.start, stall.end, found)

    def _leg_spans(self, leg: Leg) -> Iterator[ReadableSpan]:
        timeline = self.timeline
        attributes: Attributes = {
            "tokenlane.backend": leg.backend,
            "server.address": leg.host,
            "server.port": leg.port,
        }
        if leg is not timeline.last_leg:
            attributes["tokenlane.routing_reason"] = leg.reason
            yield self._span("attempt", leg.dispatched_at, leg.ended_at, attributes, leg.error)
            return
        for phase, phase_ms in timeline.answer.engine_ms.items():
            attributes[f"tokenlane.engine.{phase}_ms"] = phase_ms
        first_token_at, last_token_at = timeline.first_token_at, timeline.last_token_at
        if first_token_at is None or last_token_at is None:
            # Without a stream there is no telling where prefill ends and decode begins.
            name = "prefill" if timeline.streamed else "backend"
            yield self._span(name, leg.dispatched_at, leg.ended_at, attributes, leg.error)
            return
        yield self._span("prefill", leg.dispatched_at, first_token_at, attributes)
        end = leg.ended_at if leg.error else last_token_at
        yield self._span("decode", first_token_at, end, {}, leg.error, self._token_events())

    def _token_events(self) -> Sequence[Event]:
        if not self.settings.token_events:
            return ()
        times = islice(heapq.merge(*self.timeline.answer.token_times.values()), MAX_TOKEN_EVENTS)
        return [Event("token", timestamp=self._unix_ns(moment)) for moment in times]

    def _span(
        self,
        name: str,
        start: float,
        end: float,
        attributes: Attributes,
        error: str | None = None,
        events: Sequence[Event] = (),
        is_server: bool = False,
    ) -> ReadableSpan:
        context, parent = self.trace
        if not is_server:
            parent = context
            context = SpanContext(
                parent.trace_id, new_id(64), False, parent.trace_flags, parent.trace_state
            )
        return ReadableSpan(
            name,
            context,
            parent,
            self.resource,
            {key: value for key, value in attributes.items() if value is not None},
            events,
            kind=SpanKind.SERVER if is_server else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, error) if error else _UNSET,
            start_time=self._unix_ns(start),
            end_time=self._unix_ns(end),
            instrumentation_scope=_SCOPE,
        )

    def _unix_ns(self, moment: float) -> int:
        return self.timeline.arrived_unix_ns + round((moment - self.timeline.arrived_at) * 1e9)


def new_id(bits: int) -> int:
    return getrandbits(bits) or 1
