"""Copies what the scheduler decided into a request's timeline."""

from functools import partial

from policies.blocks import BLOCK_BYTES
from policies.lease import Lease
from policies.request import Prompt, Request
from tracing.timeline import Leg, Timeline


def note_class(timeline: Timeline, request: Request) -> None:
    timeline.class_name = request.request_class.name
    timeline.estimated_prompt_tokens = request.prompt_tokens
    timeline.prefix = partial(_prefix_of, request.prompt, request.prompt_tokens)
    timeline.expected_output_tokens = request.expected_output_tokens
    timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = request.targets


def leg_of(lease: Lease, timeline: Timeline, host: str, port: int, now: float) -> Leg:
    leg = Leg(lease.backend.name, host, port, lease.reason, lease.cached_tokens, now)
    if lease.forecast:
        leg.predicted_ttft_ms = (now - timeline.arrived_at + lease.forecast.ttft_s) * 1000
    return leg


def _prefix_of(prompt: Prompt, prompt_tokens: int) -> tuple[list[int], list[int]]:
    sizes = BLOCK_BYTES[: len(prompt.blocks)]
    return list(prompt.blocks), [round(size * prompt_tokens / prompt.key_bytes) for size in sizes]
