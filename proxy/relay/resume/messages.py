"""Continues a stream of Anthropic's Messages API."""

import uuid
from collections.abc import Iterator

from proxy.protocol.sse import named_event
from proxy.relay.resume.writer import Delta, Ending, Json, ResumedUsage, Text, Writer
from proxy.relay.usage import note_usage
from tracing.timeline import Answer

_TYPES = {"text": "text", "reasoning": "thinking"}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter(Writer):
    _index = 0
    _open_type = "text"
    """The number and the type of the block that is open."""

    def read(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                note_usage(counts := Answer(), message.get("usage"))
                self.model, self.prompt_tokens = message.get("model"), counts.prompt_tokens
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._index, self._open_type = index, block["type"]
            case {"delta": {"text": text}}:
                self.pieces.append(Text("text", text))
            case {"delta": {"thinking": text}}:
                self.pieces.append(Text("reasoning", text))

    def write(self, delta: Delta, usage: ResumedUsage) -> list[bytes]:
        return list(self._events(delta))

    def end(self, ending: Ending) -> list[bytes]:
        usage, stop = ending.usage, ending.stop if isinstance(ending.stop, str) else None
        reason = _STOP_REASONS.get(ending.reason, "stop_sequence" if stop else "end_turn")
        counts = {
            "input_tokens": usage.prompt_tokens - (usage.cached_tokens or 0),
            "output_tokens": usage.output_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens or 0,
        }
        delta = {"stop_reason": reason, "stop_sequence": stop}
        return [
            *self._events(ending.last),
            *self._close_block(),
            named_event("message_delta", {"delta": delta, "usage": counts}),
            named_event("message_stop", {}),
        ]

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for kind, text in delta.texts:
            if (name := _TYPES[kind]) != self._open_type:
                yield from self._next_block({"type": name, name: ""})
            yield self._delta({"type": f"{name}_delta", name: text})
        for call in delta.tool_calls:
            function = call.get("function") or {}
            if tool_name := function.get("name"):
                block = {"type": "tool_use", "id": call.get("id"), "name": tool_name, "input": {}}
                yield from self._next_block(block)
            if arguments := function.get("arguments"):
                yield self._delta({"type": "input_json_delta", "partial_json": arguments})

    def _delta(self, fields: Json) -> bytes:
        return named_event("content_block_delta", {"index": self._index, "delta": fields})

    def _next_block(self, block: Json) -> Iterator[bytes]:
        yield from self._close_block()
        self._index, self._open_type = self._index + 1, block["type"]
        yield named_event("content_block_start", {"index": self._index, "content_block": block})

    def _close_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":  # clients expect a signature, and vLLM's are random too
            yield self._delta({"type": "signature_delta", "signature": uuid.uuid4().hex})
        yield named_event("content_block_stop", {"index": self._index})
