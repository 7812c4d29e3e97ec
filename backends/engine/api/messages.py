"""Anthropic's Messages API."""

import contextlib
from collections.abc import Iterator

import msgspec

from backends.chat_apis.fields import (
    InvalidRequestError,
    Json,
)
from backends.chat_apis.messages import messages_as_chat
from backends.engine.api.content_blocks import Block, BlocksReply, Event
from backends.engine.api.replies import named_event

_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    translate = staticmethod(messages_as_chat)

    @staticmethod
    def error(error: InvalidRequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: InvalidRequestError) -> bytes:
        return named_event("error", error=self.error(error)["error"])

    def _whole(self) -> Json:
        return self._message([_content(block) for block in self._blocks]) | self._stop()

    def _encode(self, event: Event) -> bytes:
        return named_event(event[0], **event[1])

    def _start(self) -> Iterator[Event]:
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        yield "message_start", {"message": message}

    def _block_start(self, block: Block) -> Iterator[Event]:
        yield "content_block_start", {"index": block.index, "content_block": _content(block)}

    def _block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Event:
        kind, key = _DELTAS[block.kind]
        return "content_block_delta", {"index": block.index, "delta": {"type": kind, key: text}}

    def _block_end(self, block: Block) -> Iterator[Event]:
        yield "content_block_stop", {"index": block.index}

    def _end(self) -> Iterator[Event]:
        yield "message_delta", {"delta": self._stop(), "usage": self._usage()}
        yield "message_stop", {}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._model,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        choice = self._choice
        if isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        natural = "tool_use" if choice.has_calls else "end_turn"
        reason = "max_tokens" if choice.finish_reason == "length" else natural
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "output_tokens": generation.output_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": generation.cached_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments: Json = {}
    with contextlib.suppress(ValueError, RecursionError):  # not begun yet, or cut off
        arguments = msgspec.json.decode(block.text, type=Json)
    return {"type": "tool_use", "id": block.id, "name": block.tool_name, "input": arguments}
