"""Translates a request of Anthropic's Messages API into a chat."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from backends.chat_apis.fields import (
    Json,
    Part,
    ToolName,
    convert,
    required,
    text_of,
    unsupported,
    without,
    without_nulls,
)

_WITHOUT_EFFECT = {"cache_control", "context_management", "inference_geo", "speed"}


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


def messages_as_chat(fields: Json) -> Json:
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
