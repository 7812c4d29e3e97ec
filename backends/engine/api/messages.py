"""Anthropic's Messages API."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from backends.engine.api.chat_inputs import Part, ToolName, text_of
from backends.engine.api.content_blocks import Block, BlocksReply, Event
from backends.engine.api.fields import (
    Json,
    RequestError,
    convert,
    unsupported,
    without,
    without_nulls,
)
from backends.engine.api.replies import named_event, required

_WITHOUT_EFFECT = {"cache_control", "context_management", "inference_geo", "speed"}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _InputBlock(Struct):
    """The fields of all the kinds of block that the engine reads."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[Part] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_InputBlock]

    def as_chat(self) -> Iterator[Json]:
        """Converts it to chat messages. Each tool result becomes its own, ahead of the rest."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        texts, thoughts, calls = [], [], []
        for block in self.content:
            if block.type == "text":
                texts.append(block.text)
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            elif block.type == "tool_result":
                result = text_of(block.content, "messages")
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            else:
                raise unsupported("messages", block.type, "text")
        if texts or thoughts or calls:
            message = {"role": self.role, "content": "\n".join(texts), "tool_calls": calls}
            yield message | {"reasoning": "\n".join(thoughts)}


class _Tool(Struct):
    name: ToolName
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def as_chat(self) -> Json:
        if self.type and self.type != "custom":
            raise unsupported("tools", self.type, "a tool of the client's own")
        function = {"name": self.name, "description": self.description, "strict": self.strict}
        return {"function": function | {"parameters": self.input_schema}}


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json | str:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct, frozen=True):
    format: _Format | None = None


class _Request(Struct):
    """The fields that differ from a chat request's."""

    messages: list[_Message]
    system: str | list[Part] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()


class MessagesReply(BlocksReply):
    @staticmethod
    def translate(fields: Json) -> Json:
        request = convert(required(fields, "messages"), _Request)
        messages = [chat for message in request.messages for chat in message.as_chat()]
        is_continued = bool(messages) and messages[-1]["role"] == "assistant"
        if messages and (system := text_of(request.system, "system")):
            messages.insert(0, {"role": "system", "content": system})
        chat: Json = {
            "messages": messages,
            "add_generation_prompt": not is_continued,
            "continue_final_message": is_continued,
            "stop": request.stop_sequences,
            "tools": [tool.as_chat() for tool in request.tools],
            "tool_choice": request.tool_choice.as_chat(),
            "parallel_tool_calls": not request.tool_choice.disable_parallel_tool_use,
        }
        if request.thinking:
            chat["reasoning_effort"] = "none" if request.thinking.type == "disabled" else "medium"
        if output := request.output_config.format:
            chat["response_format"] = {
                "type": output.type,
                "json_schema": {"schema": output.schema},
            }
        return without_nulls(chat) | without(fields, _Request.__struct_fields__, _WITHOUT_EFFECT)

    @staticmethod
    def error(error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: RequestError) -> bytes:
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
