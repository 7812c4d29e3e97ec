"""Carries the scheduler's decisions into a request's timeline, and its cost back out."""

from functools import partial

from policies.api.request import Prompt, Request
from policies.kv_cache.prefix_hashes import BLOCK_BYTES
from policies.scheduler.lease import Lease
from policies.scheduler.queue import Ticket
from tracing.timeline import Outcome, Timeline, UpstreamCall


def note_decision(timeline: Timeline, ticket: Ticket, now: float) -> None:
    """Ends the last attempt's wait."""
    attempt = timeline.attempts[-1]
    held_by, _, reason = (ticket.held_by or "").partition(": ")
    attempt.decided_at, attempt.held_by, attempt.hold_reason = now, held_by or None, reason or None
    note_class(timeline, ticket.request)


def note_class(timeline: Timeline, request: Request) -> None:
    timeline.class_name = request.request_class.name
    timeline.estimated_prompt_tokens = request.prompt_tokens
    timeline.prefix = partial(_prefix_of, request.prompt, request.prompt_tokens)
    timeline.expected_output_tokens = request.expected_output_tokens
    timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = request.targets


def start_call(lease: Lease, timeline: Timeline, host: str, port: int, now: float) -> UpstreamCall:
    """It is added to the last attempt."""
    call = UpstreamCall(lease.backend.name, host, port, lease.reason, lease.cached_tokens, now)
    call.stage = lease.request.stage
    timeline.attempts[-1].calls.append(call)
    if lease.forecast:
        call.predicted_ttft_ms = (now - timeline.arrived_at + lease.forecast.ttft_s) * 1000
    return call


def used_tokens(timeline: Timeline, request: Request) -> int:
    """Work that the client walked away from is charged too; what a backend refused is not."""
    answer = timeline.answer
    if timeline.outcome is Outcome.OK or answer.num_tokens:
        return (answer.prompt_tokens or request.prompt_tokens) + (answer.num_tokens or 0)
    if timeline.last_call and timeline.outcome is Outcome.CLIENT_LEFT:
        return request.prompt_tokens if request.streamed else request.expected_tokens
    return 0


def _prefix_of(prompt: Prompt, prompt_tokens: int) -> tuple[list[int], list[int]]:
    sizes = BLOCK_BYTES[: len(prompt.blocks)]
    return list(prompt.blocks), [round(size * prompt_tokens / prompt.key_bytes) for size in sizes]
