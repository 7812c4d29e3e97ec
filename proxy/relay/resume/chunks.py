"""Continues the stream of a chat completion or a completion."""

import msgspec

from proxy.relay.resume.writer import Delta, Ending, Json, ResumedUsage, Text, Writer


def delta_in(choice: Json) -> Delta:
    """What a chunk's choice adds, on either route."""
    fields = choice.get("delta") or {}
    texts = [
        Text("reasoning", fields.get("reasoning") or fields.get("reasoning_content") or ""),
        Text("text", fields.get("content") or choice.get("text") or ""),
    ]
    return Delta(
        [each for each in texts if each.text],
        fields.get("tool_calls") or [],
        choice.get("token_ids") or [],
        choice.get("logprobs"),
    )


def prompt_ids_in(chunk: Json) -> list[int] | None:
    """The prompt's token ids. vLLM puts them in a completion's choice, or beside a chat's."""
    places = [chunk, *(chunk.get("choices") or ())]
    return next(filter(None, (each.get("prompt_token_ids") for each in places)), None)


class ChunkWriter(Writer):
    def __init__(self, is_chat: bool, stream_options: Json) -> None:
        super().__init__()
        self._is_chat = is_chat
        self._has_usage = bool(stream_options.get("include_usage"))
        self._has_running_usage = self._has_usage and stream_options.get("continuous_usage_stats")
        self._head: Json = {}
        self._keys = {"text": "content", "reasoning": "reasoning"}

    def read(self, event: Json) -> None:
        if not self._head:
            names = "id", "object", "created", "model"
            self._head = {name: event[name] for name in names if name in event}
            self.model, self.prompt_ids = event.get("model"), prompt_ids_in(event)
        for choice in event.get("choices") or ():
            delta = delta_in(choice)
            self.pieces += delta.texts
            self.answer_ids += delta.token_ids
            self.num_last_ids = len(delta.token_ids)
            if self.pieces and self.pieces[-1].kind == "reasoning":
                self.reasoning_tokens = len(self.answer_ids)
            if (choice.get("delta") or {}).get("reasoning_content"):
                self._keys["reasoning"] = "reasoning_content"

    def write(self, delta: Delta, usage: ResumedUsage) -> list[bytes]:
        if not (delta.texts or delta.tool_calls or delta.token_ids):
            return []
        return [self._chunk(self._choice(delta), usage)]

    def end(self, ending: Ending) -> list[bytes]:
        choice = self._choice(ending.last)
        choice |= {"finish_reason": ending.reason, "stop_reason": ending.stop}
        # As in vLLM, the last chunk has the fingerprint.
        last = {"system_fingerprint": ending.fingerprint} if ending.fingerprint else {}
        if not self._has_usage:
            return [self._event([choice], last), b"data: [DONE]\n\n"]
        totals = self._event([], {"usage": _usage_fields(ending.usage)} | last)
        return [self._chunk(choice, ending.usage), totals, b"data: [DONE]\n\n"]

    def _choice(self, delta: Delta) -> Json:
        fields: Json = {}
        for kind, text in delta.texts:
            fields[self._keys[kind]] = fields.get(self._keys[kind], "") + text
        if delta.tool_calls:
            fields["tool_calls"] = delta.tool_calls
        content = {"delta": fields} if self._is_chat else {"text": fields.get("content", "")}
        rest = {"logprobs": delta.logprobs, "finish_reason": None, "token_ids": delta.token_ids}
        return {"index": 0, **content, **rest}

    def _chunk(self, choice: Json, usage: ResumedUsage) -> bytes:
        more = {"usage": _usage_fields(usage)} if self._has_running_usage else {}
        return self._event([choice], more)

    def _event(self, choices: list[Json], more: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode({**self._head, "choices": choices, **more})


def _usage_fields(usage: ResumedUsage) -> Json:
    fields: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "completion_tokens": usage.output_tokens,
    }
    if usage.cached_tokens is not None:
        fields["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields
