"""Reads token counts and engine timings, in each server's and each API's spelling."""

import contextlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tracing.timeline import Answer

_Count = Annotated[int, Meta(ge=0, lt=2**31)] | None
_MAX_LABEL_LENGTH = 256

_ENGINE_PHASES = {
    "queue_time_ms": "queue",  # vLLM's `metrics`
    "kv_transfer_time_ms": "transfer",  # the bundled engine adds this one
    "time_to_first_token_ms": "prefill",
    "generation_time_ms": "decode",
    "prompt_ms": "prefill",  # llama.cpp's `timings`
    "predicted_ms": "decode",
}


class _Details(Struct):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class _Usage(Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    total_tokens: _Count = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None


class _Finish(Struct):
    finish_reason: Any = None


class MetaInfo(Struct):
    """What SGLang's /generate says of an answer."""

    id: Any = None
    finish_reason: Any = None
    prompt_tokens: _Count = None
    cached_tokens: _Count = None
    completion_tokens: _Count = None


class ReplySummary(Struct):
    """A whole reply of any API, less its text."""

    id: Any = None
    model: Any = None
    system_fingerprint: Any = None
    usage: Any = None
    metrics: Any = None
    timings: Any = None
    choices: list[_Finish] | None = None
    stop_reason: Any = None
    status: Any = None
    error: Any = None
    meta_info: MetaInfo | None = None


def note_whole_reply(answer: Answer, body: bytes) -> None:
    with contextlib.suppress(ValueError, RecursionError):
        note_summary(answer, msgspec.json.decode(body, type=ReplySummary))


def note_summary(answer: Answer, summary: ReplySummary) -> None:
    note_identity(answer, summary.id, summary.model)
    note_fingerprint(answer, summary.system_fingerprint)
    note_usage(answer, summary.usage)
    note_engine_times(answer, summary.metrics or summary.timings)
    reasons = [choice.finish_reason for choice in summary.choices or ()]
    for reason in reasons or [summary.stop_reason or summary.status]:
        note_finish(answer, reason)
    if summary.meta_info:
        note_meta_info(answer, summary.meta_info)


def note_meta_info(answer: Answer, info: MetaInfo) -> None:
    note_identity(answer, info.id, None)
    answer.prompt_tokens, answer.cached_tokens = info.prompt_tokens, info.cached_tokens
    answer.output_tokens = info.completion_tokens
    if isinstance(info.finish_reason, dict):
        note_finish(answer, info.finish_reason.get("type"))


def note_identity(answer: Answer, response_id: object, model: object) -> None:
    answer.id, answer.model = _label(response_id), _label(model)


def note_fingerprint(answer: Answer, fingerprint: object) -> None:
    answer.fingerprint = _label(fingerprint)


def note_finish(answer: Answer, reason: object) -> None:
    if label := _label(reason):
        answer.finish_reasons.append(label)


def note_usage(answer: Answer, fields: object) -> None:
    """Notes the counts in a usage object. A count that is left out keeps its earlier value."""
    try:
        usage = msgspec.convert(fields, _Usage)
    except msgspec.ValidationError:
        return
    prompt_details = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    output_details = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    input_tokens = usage.input_tokens
    if input_tokens is not None:
        # Anthropic's input_tokens leaves out what was read from the cache or written to it.
        input_tokens += (usage.cache_read_input_tokens or 0) + (
            usage.cache_creation_input_tokens or 0
        )
    # Some rerankers give only a total, all of which is prompt.
    total_tokens = None if usage.completion_tokens or usage.output_tokens else usage.total_tokens
    answer.prompt_tokens = _first(
        usage.prompt_tokens, input_tokens, answer.prompt_tokens, total_tokens
    )
    answer.output_tokens = _first(
        usage.completion_tokens, usage.output_tokens, answer.output_tokens
    )
    answer.cached_tokens = _first(
        prompt_details.cached_tokens, usage.cache_read_input_tokens, answer.cached_tokens
    )
    answer.reasoning_tokens = _first(output_details.reasoning_tokens, answer.reasoning_tokens)


def note_engine_times(answer: Answer, fields: object) -> None:
    if isinstance(fields, dict):
        for name, phase in _ENGINE_PHASES.items():
            if isinstance(value := fields.get(name), int | float):
                answer.engine_ms[phase] = float(value)


def _first(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)


def _label(value: object) -> str | None:
    return value[:_MAX_LABEL_LENGTH] if isinstance(value, str) else None
