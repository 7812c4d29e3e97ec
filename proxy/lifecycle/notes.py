"""Writes a request's progress into its timeline, and reads its result back out."""

from functools import partial

from policies.api import Request, Result
from policies.api.request import Prompt
from policies.kv_cache.prefix_hashes import BLOCK_BYTES
from policies.scheduler.lease import Lease
from policies.scheduler.queue import Ticket
from proxy.protocol.errors import RequestError
from tracing.timeline import Outcome, Timeline, UpstreamCall


def note_class(timeline: Timeline, request: Request) -> None:
    timeline.class_name = request.request_class.name
    if request.alias:
        timeline.model, timeline.alias = request.model, request.alias
    if session := request.session:
        timeline.session, timeline.turn = session.id, session.turn
    timeline.estimated_prompt_tokens = request.prompt_tokens
    timeline.prefix = partial(_prefix_of, request.prompt, request.prompt_tokens)
    timeline.expected_output_tokens = request.expected_output_tokens
    timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = request.targets


def note_decision(timeline: Timeline, ticket: Ticket, now: float) -> None:
    """Ends the last attempt's wait."""
    attempt = timeline.attempts[-1]
    attempt.decided_at = now
    if wait := ticket.wait:
        attempt.held_by, attempt.hold_reason = wait.held_by, wait.reason
    if ticket.first_deferred_at is not None:
        timeline.room_wait_ms += (now - ticket.first_deferred_at) * 1000


def start_call(timeline: Timeline, lease: Lease, now: float) -> UpstreamCall:
    """Adds an upstream call to the last attempt."""
    call = UpstreamCall(lease.backend.name, "", 0, lease.reason, lease.cached_tokens, now)
    call.stage = lease.request.stage
    timeline.attempts[-1].calls.append(call)
    if lease.forecast and not timeline.breaks:
        call.predicted_ttft_ms = (now - timeline.arrived_at + lease.forecast.ttft_s) * 1000
    return call


def note_end(
    timeline: Timeline, error: RequestError | None, status: int | None, now: float
) -> None:
    """Notes how the request ended. `status` is the one that the client has been sent, if any."""
    timeline.ended_at, timeline.status = now, status
    timeline.join_answers()
    if error:
        timeline.outcome, timeline.error = error.outcome, error.code
        timeline.status = status or error.status
        if call := timeline.last_call:
            call.error = error.code


def result_of(timeline: Timeline, request: Request) -> Result:
    return Result(
        outcome=timeline.outcome.value,
        error=timeline.error,
        backend=timeline.last_call.backend if timeline.last_call else None,
        is_good=timeline.is_good,
        used_tokens=_used_tokens(timeline, request),
        prompt_tokens=timeline.answer.prompt_tokens,
        cached_tokens=timeline.cached_tokens,
        output_tokens=timeline.answer.num_tokens,
        queue_ms=timeline.queue_ms,
        ttft_ms=timeline.ttft_ms,
        tpot_ms=timeline.tpot_ms,
        total_ms=(timeline.ended_at - timeline.arrived_at) * 1000,
    )


def _used_tokens(timeline: Timeline, request: Request) -> int:
    """The tokens to charge for. Work that the client abandoned counts, and a refusal does not."""
    answer = timeline.answer
    if timeline.outcome is Outcome.OK or answer.num_tokens:
        return (answer.prompt_tokens or request.prompt_tokens) + (answer.num_tokens or 0)
    if timeline.last_call and timeline.outcome is Outcome.CLIENT_LEFT:
        return request.prompt_tokens if request.streamed else request.expected_tokens
    return 0


def _prefix_of(prompt: Prompt, prompt_tokens: int) -> tuple[list[int], list[int]]:
    sizes = BLOCK_BYTES[: len(prompt.blocks)]
    return list(prompt.blocks), [round(size * prompt_tokens / prompt.key_bytes) for size in sizes]
