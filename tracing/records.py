"""The record format: JSON Lines, with a header and then one line for each request.

A record holds lengths and times, never text. Its times are milliseconds from its arrival.
"""

from importlib.metadata import version
from statistics import median_low
from typing import Any

from msgspec import Struct

from tracing.stalls import worst_stalls
from tracing.timeline import Attempt, Outcome, Timeline, total_ms

FORMAT = "tokenlane-records"
VERSION = 1
_MIN_STALL_MS = 100


class Header(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    source: str
    """The command that wrote it."""
    tokenlane_version: str
    started_unix_s: float
    """What `arrived_s` counts from; 0 in a simulation."""
    workload: dict[str, Any] = {}
    setup: dict[str, Any] = {}


class LegRecord(Struct, omit_defaults=True, gc=False):
    backend: str
    dispatched_ms: float
    ended_ms: float
    routing_reason: str = ""
    predicted_cached_tokens: int = 0
    predicted_ttft_ms: float | None = None
    error: str | None = None
    stage: str = "whole"
    engine_ms: dict[str, float] = {}
    """The engine's times for a prefill call. Those of the answering call are on the record."""
    rank: int | None = None


class AttemptRecord(Struct, omit_defaults=True, gc=False):
    queued_ms: float
    decided_ms: float
    held_by: str | None = None
    hold_reason: str | None = None
    legs: list[LegRecord] = []


class StallRecord(Struct, gc=False):
    start_ms: float
    gap_ms: float
    cause: str


class BreakRecord(Struct, gc=False):
    """A backend's break in the middle of a stream, after which the answer was resumed."""

    at_ms: float
    backend: str
    cause: str
    gap_index: int


class BackendRecord(Struct, omit_defaults=True):
    """A backend, as the proxy knew it at one moment."""

    name: str
    role: str = "both"
    labels: dict[str, str] = {}
    models: list[str] = []
    profile: dict[str, float] = {}
    """Those keys of a simulated server's profile that had been learnt."""


class Brief(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A record without its long lists, which take most of the time to read."""

    id: str
    arrived_s: float
    """The time of its arrival, from the start of the run."""
    class_name: str | None
    tenant: str | None = None
    session: str | None = None
    turn: int | None = None
    trace_id: str | None = None
    route: str
    generates: bool = True
    model: str | None = None
    alias: str | None = None
    fingerprint: str | None = None
    streamed: bool
    outcome: Outcome
    status: int | None = None
    error: str | None = None
    good: bool

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool = False
    """The backend gave no usage, so the counts are the proxy's own."""
    answer_hash: str | None = None

    queue_ms: float | None = None
    room_wait_ms: float = 0.0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    last_token_ms: float | None = None
    ended_ms: float
    transfer_ms: float | None = None
    decode_admission_ms: float | None = None
    tokenize_ms: float | None = None
    client_wait_ms: float = 0.0
    loop_lag_ms: float = 0.0
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    total_target_ms: float | None = None
    engine_ms: dict[str, float] = {}
    attempts: list[AttemptRecord] = []
    num_gaps: int = 0
    median_gap_ms: float | None = None
    stalls: list[StallRecord] = []
    breaks: list[BreakRecord] = []
    not_resumed: str | None = None
    fleet: list[BackendRecord] = []
    """The backends in service when it ended. Only a record now and then has them."""


class Record(Brief, kw_only=True):
    gaps_us: list[int] = []
    prefix_hashes: list[int] = []
    """Hashes of the prompt's pieces. Two prompts share a prefix as far as these are equal."""
    prefix_tokens: list[int] = []


def new_header(
    source: str, workload: dict[str, Any], setup: dict[str, Any], started_unix_s: float = 0.0
) -> Header:
    return Header(
        source=source,
        tokenlane_version=version("tokenlane"),
        started_unix_s=started_unix_s,
        workload=workload,
        setup=setup,
    )


def record_of(timeline: Timeline, run_started_at: float) -> Record:
    answer, arrived_at = timeline.answer, timeline.arrived_at
    prefix_hashes, prefix_tokens = timeline.prefix()
    transfer_ms, admission_ms = timeline.handover or (None, None)
    return Record(
        id=timeline.request_id,
        arrived_s=round(arrived_at - run_started_at, 6),
        class_name=timeline.class_name,
        trace_id=f"{timeline.trace_id:032x}" if timeline.trace_id else None,
        tenant=timeline.tenant,
        session=timeline.session,
        turn=timeline.turn,
        room_wait_ms=round(timeline.room_wait_ms, 3),
        route=timeline.route,
        generates=timeline.operation not in (None, "embeddings"),
        model=timeline.model,
        alias=timeline.alias,
        fingerprint=answer.fingerprint,
        streamed=timeline.streamed,
        outcome=timeline.outcome,
        status=timeline.status,
        error=timeline.error,
        good=timeline.is_good,
        prompt_tokens=answer.prompt_tokens or timeline.estimated_prompt_tokens,
        cached_tokens=timeline.cached_tokens,
        output_tokens=answer.num_tokens,
        tokens_estimated=answer.prompt_tokens is None
        or (answer.output_tokens is None and answer.num_events > 0),
        prefix_hashes=prefix_hashes,
        prefix_tokens=prefix_tokens,
        queue_ms=_rounded(timeline.queue_ms),
        ttft_ms=_rounded(timeline.ttft_ms),
        tpot_ms=_rounded(timeline.tpot_ms),
        last_token_ms=_rounded(timeline.last_token_ms),
        ended_ms=_ms(timeline.ended_at - arrived_at),
        transfer_ms=_rounded(transfer_ms),
        decode_admission_ms=_rounded(admission_ms),
        tokenize_ms=_ms(timeline.tokenize_s) or None,
        client_wait_ms=round(total_ms(timeline.client_waits), 3),
        loop_lag_ms=round(total_ms(timeline.loop_lags), 3),
        ttft_target_ms=_rounded(timeline.ttft_target_ms),
        tpot_target_ms=timeline.tpot_target_ms,
        total_target_ms=timeline.total_target_ms,
        engine_ms=answer.engine_ms,
        attempts=[_attempt_record(attempt, arrived_at) for attempt in timeline.attempts],
        num_gaps=len(gaps_us := timeline.gaps_us),
        median_gap_ms=median_low(gaps_us) / 1000 if gaps_us else None,
        stalls=[
            StallRecord(_ms(stall.start - arrived_at), _ms(stall.end - stall.start), stall.cause)
            for stall in worst_stalls(timeline, _MIN_STALL_MS)
        ],
        breaks=[
            BreakRecord(_ms(each.at - arrived_at), each.backend, each.cause, each.num_events - 1)
            for each in timeline.breaks
        ],
        not_resumed=timeline.not_resumed,
        gaps_us=gaps_us,
    )


def _attempt_record(attempt: Attempt, arrived_at: float) -> AttemptRecord:
    legs = [
        LegRecord(
            call.backend,
            _ms(call.dispatched_at - arrived_at),
            _ms(call.ended_at - arrived_at),
            call.reason,
            call.predicted_cached_tokens,
            _rounded(call.predicted_ttft_ms),
            call.error,
            call.stage,
            call.reply.engine_ms if call.reply else {},
            call.rank,
        )
        for call in attempt.calls
    ]
    queued_ms, decided_ms = (
        _ms(attempt.queued_at - arrived_at),
        _ms(attempt.decided_at - arrived_at),
    )
    return AttemptRecord(queued_ms, decided_ms, attempt.held_by, attempt.hold_reason, legs)


def _ms(duration_s: float) -> float:
    return round(duration_s * 1000, 3)


def _rounded(value_ms: float | None) -> float | None:
    return None if value_ms is None else round(value_ms, 3)
