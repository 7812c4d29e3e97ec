"""The summary of one request, as a row of the list shows it."""

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.admin.lookup.query import backends_of
from tracing.misses import overdue_target, result_of, token_times
from tracing.records import Brief
from tracing.timeline import Timeline


class Row(Struct, kw_only=True):
    id: str
    arrived_unix_ms: int
    """The arrival time. It tells requests apart, as a client may use an id twice."""
    trace_id: str | None
    session: str | None
    turn: int | None
    result: str
    """A `Result`, or `running`, or `overdue` if it is running past a target."""
    error: str | None
    tenant: str | None
    model: str | None
    class_name: str | None = field(name="class")
    backends: list[str]
    rank: int | None = None
    """The data-parallel rank on the last backend. A record does not have it."""
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    tokens_estimated: bool
    queue_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float


def result_at(timeline: Timeline, now: float) -> str:
    if timeline.ended_at:
        return result_of(timeline.outcome, timeline.is_good)
    return "overdue" if overdue_target(timeline, now) else "running"


def as_of(timeline: Timeline, now: float) -> Timeline:
    """A running request as if it ended now. It is a copy, since a timeline caches its figures."""
    if timeline.ended_at:
        return timeline
    attempts = [
        replace(
            attempt,
            decided_at=min(attempt.decided_at, now),
            calls=[replace(call, ended_at=call.ended_at or now) for call in attempt.calls],
        )
        for attempt in timeline.attempts
    ]
    answer = replace(timeline.answer, token_times=token_times(timeline))
    return replace(timeline, ended_at=now, attempts=attempts, answer=answer)


def row_of_timeline(trace_id: int, timeline: Timeline, now: float) -> Row:
    result, timeline = result_at(timeline, now), as_of(timeline, now)
    answer = timeline.answer
    return Row(
        id=timeline.request_id,
        arrived_unix_ms=timeline.arrived_unix_ns // 10**6,
        trace_id=f"{trace_id:032x}",
        session=timeline.session,
        turn=timeline.turn,
        result=result,
        error=timeline.error,
        tenant=timeline.tenant,
        model=timeline.model,
        class_name=timeline.class_name,
        backends=backends_of(timeline),
        rank=timeline.last_call.rank if timeline.last_call else None,
        prompt_tokens=answer.prompt_tokens or timeline.estimated_prompt_tokens,
        cached_tokens=timeline.cached_tokens,
        output_tokens=answer.num_tokens,
        tokens_estimated=answer.prompt_tokens is None,
        queue_ms=timeline.queue_ms,
        ttft_ms=timeline.ttft_ms,
        tpot_ms=timeline.tpot_ms,
        total_ms=(timeline.ended_at - timeline.arrived_at) * 1000,
    )


def row_of_record(record: Brief, started_unix_s: float) -> Row:
    return Row(
        id=record.id,
        arrived_unix_ms=int((started_unix_s + record.arrived_s) * 1000),
        trace_id=record.trace_id,
        session=record.session,
        turn=record.turn,
        result=result_of(record.outcome, record.good),
        error=record.error,
        tenant=record.tenant,
        model=record.model,
        class_name=record.class_name,
        backends=backends_of(record),
        prompt_tokens=record.prompt_tokens,
        cached_tokens=record.cached_tokens,
        output_tokens=record.output_tokens,
        tokens_estimated=record.tokens_estimated,
        queue_ms=record.queue_ms,
        ttft_ms=record.ttft_ms,
        tpot_ms=record.tpot_ms,
        total_ms=record.ended_ms,
    )
