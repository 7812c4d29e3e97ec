"""The attributes of a request's server span.

The GenAI conventions are still moving between packages, so their names are spelled out here.
"""

import msgspec

from tracing.timeline import Timeline, total_ms

Attributes = dict[str, object]

# Some trace stores index attribute values and refuse long ones.
_MAX_GAPS_TEXT_BYTES = 30_000
# The conventions name the provider whose API was spoken, even if another server is behind it.
_PROVIDERS = {"/v1/messages": "anthropic", "/inference/v1/generate": "vllm", "/generate": "sglang"}


def request_attributes(timeline: Timeline) -> Attributes:
    answer, ttft_ms = timeline.answer, timeline.ttft_ms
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
        "gen_ai.response.time_to_first_chunk": None if ttft_ms is None else ttft_ms / 1000,
        "gen_ai.usage.input_tokens": answer.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": timeline.cached_tokens,
        "gen_ai.usage.output_tokens": answer.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": answer.reasoning_tokens,
        "tokenlane.request_id": timeline.request_id,
        "tokenlane.tenant": timeline.tenant,
        "tokenlane.class": timeline.class_name,
        "tokenlane.alias": timeline.alias,
        "tokenlane.session": timeline.session,
        "tokenlane.turn": timeline.turn,
        "tokenlane.room_wait_ms": timeline.room_wait_ms or None,
        "tokenlane.outcome": timeline.outcome.value,
        "tokenlane.good": timeline.is_good,
        "tokenlane.queue_ms": timeline.queue_ms,
        "tokenlane.ttft_ms": ttft_ms,
        "tokenlane.tpot_ms": timeline.tpot_ms,
        "tokenlane.last_token_ms": timeline.last_token_ms,
        "tokenlane.tokenize_ms": timeline.tokenize_s * 1000 or None,
        "tokenlane.client_wait_ms": total_ms(timeline.client_waits) or None,
        "tokenlane.loop_lag_ms": total_ms(timeline.loop_lags) or None,
        "tokenlane.estimated_prompt_tokens": timeline.estimated_prompt_tokens,
        "tokenlane.expected_output_tokens": timeline.expected_output_tokens,
        "tokenlane.retries": max(0, len(timeline.attempts) - 1 - len(timeline.breaks)) or None,
        "tokenlane.breaks": len(timeline.breaks) or None,
        "tokenlane.not_resumed": timeline.not_resumed,
    }
    if (num_tokens := answer.num_tokens) is not None:
        attributes["tokenlane.output_tokens"] = num_tokens
        source = "events" if answer.output_tokens is None else "usage"
        attributes["tokenlane.output_tokens_source"] = source
    if call := timeline.last_call:
        attributes["tokenlane.backend"] = call.backend
        attributes["tokenlane.rank"] = call.rank
        attributes["tokenlane.routing_reason"] = call.reason
        attributes["tokenlane.predicted_cached_tokens"] = call.predicted_cached_tokens
        attributes["tokenlane.predicted_ttft_ms"] = call.predicted_ttft_ms
    if prefill := timeline.prefill_call:
        attributes["tokenlane.prefill_backend"] = prefill.backend
        attributes["tokenlane.predicted_cached_tokens"] = prefill.predicted_cached_tokens
    if handover := timeline.handover:
        attributes["tokenlane.transfer_ms"] = handover.transfer_ms
        attributes["tokenlane.decode_admission_ms"] = handover.admission_ms
    return attributes


def gap_attributes(timeline: Timeline) -> Attributes:
    """Every gap, as JSON text: a fraction of the cost of an array attribute to encode."""
    if not (gaps_us := timeline.gaps_us):
        return {}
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
