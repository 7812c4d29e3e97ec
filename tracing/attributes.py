"""The attributes of a request's server span.

The GenAI conventions are still moving between packages, so their names are spelled out here.
"""

import msgspec

from tracing.records import Record
from tracing.timeline import Timeline

Attributes = dict[str, object]

# Some trace stores index attribute values and refuse long ones.
_MAX_GAPS_TEXT_BYTES = 30_000
# The conventions name the provider whose API was spoken, even if another server is behind it.
_PROVIDERS = {"/v1/messages": "anthropic", "/inference/v1/generate": "vllm", "/generate": "sglang"}


def request_attributes(timeline: Timeline, record: Record) -> Attributes:
    answer, ttft_ms = timeline.answer, record.ttft_ms
    attributes: Attributes = {
        "http.request.method": timeline.method,
        "http.route": timeline.route,
        "http.response.status_code": timeline.status,
        "error.type": timeline.error,
        "gen_ai.operation.name": timeline.operation,
        "gen_ai.provider.name": timeline.operation and _PROVIDERS.get(timeline.route, "openai"),
        "gen_ai.request.model": timeline.model,
        "gen_ai.request.stream": timeline.streamed,
        "gen_ai.request.max_tokens": timeline.max_tokens or None,
        "gen_ai.request.choice.count": timeline.num_choices if timeline.num_choices > 1 else None,
        "gen_ai.response.id": answer.id,
        "gen_ai.response.model": answer.model,
        "gen_ai.response.finish_reasons": answer.finish_reasons or None,
        "gen_ai.response.time_to_first_chunk": None
        if ttft_ms is None
        else round(ttft_ms * 1000) / 1e6,
        "gen_ai.usage.input_tokens": answer.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.output_tokens": answer.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": answer.reasoning_tokens,
        "tokenlane.request_id": timeline.request_id,
        "tokenlane.tenant": timeline.tenant,
        "tokenlane.class": timeline.class_name,
        "tokenlane.alias": timeline.alias,
        "tokenlane.session": timeline.session,
        "tokenlane.turn": timeline.turn,
        "tokenlane.room_wait_ms": record.room_wait_ms or None,
        "tokenlane.outcome": str(timeline.outcome),
        "tokenlane.good": record.good,
        "tokenlane.queue_ms": record.queue_ms,
        "tokenlane.ttft_ms": ttft_ms,
        "tokenlane.tpot_ms": record.tpot_ms,
        "tokenlane.last_token_ms": record.last_token_ms,
        "tokenlane.tokenize_ms": record.tokenize_ms,
        "tokenlane.client_wait_ms": record.client_wait_ms or None,
        "tokenlane.loop_lag_ms": record.loop_lag_ms or None,
        "tokenlane.estimated_prompt_tokens": timeline.estimated_prompt_tokens,
        "tokenlane.expected_output_tokens": timeline.expected_output_tokens,
        "tokenlane.retries": max(0, len(timeline.attempts) - 1 - len(timeline.breaks)) or None,
        "tokenlane.breaks": len(timeline.breaks) or None,
        "tokenlane.not_resumed": timeline.not_resumed,
    }
    if (num_tokens := record.output_tokens) is not None:
        attributes["tokenlane.output_tokens"] = num_tokens
        source = "events" if answer.output_tokens is None else "usage"
        attributes["tokenlane.output_tokens_source"] = source
    if legs := record.attempts[-1].legs if record.attempts else None:
        attributes["tokenlane.backend"] = legs[-1].backend
        attributes["tokenlane.rank"] = legs[-1].rank
        attributes["tokenlane.routing_reason"] = legs[-1].routing_reason
        attributes["tokenlane.predicted_cached_tokens"] = legs[0].predicted_cached_tokens
        attributes["tokenlane.predicted_ttft_ms"] = legs[-1].predicted_ttft_ms
        if legs[0].stage == "prefill":
            attributes["tokenlane.prefill_backend"] = legs[0].backend
            attributes["tokenlane.transfer_ms"] = record.transfer_ms
            attributes["tokenlane.decode_admission_ms"] = record.decode_admission_ms
    return attributes | _gap_attributes(timeline, record.gaps_us) if record.gaps_us else attributes


def _gap_attributes(timeline: Timeline, gaps_us: list[int]) -> Attributes:
    """Every gap, as JSON text: a fraction of the cost of an array attribute to encode."""
    attributes: Attributes = {"tokenlane.max_gap_ms": max(gaps_us) / 1000}
    if len(choices := timeline.answer.token_times.values()) > 1:
        attributes["tokenlane.gaps_per_choice"] = [len(times) - 1 for times in choices]
    text = msgspec.json.encode(gaps_us).decode()[1:-1] + ","
    start = part = 0
    while start < len(text):
        end = text.rindex(",", start, start + _MAX_GAPS_TEXT_BYTES)
        name = f"tokenlane.gaps_us.{part}" if part else "tokenlane.gaps_us"
        attributes[name] = f"[{text[start:end]}]"
        start, part = end + 1, part + 1
    return attributes
