"""Translates a request of OpenAI's Responses API into a chat."""

from typing import Annotated

from msgspec import Meta, Struct

from backends.chat_apis.fields import (
    InvalidRequestError,
    Json,
    Part,
    convert,
    required,
    text_of,
    unsupported,
    without,
    without_nulls,
)

_WITHOUT_EFFECT = {"client_metadata", "max_tool_calls", "stream_options"}
_NEEDING_STATE = ("previous_response_id", "conversation")


class _Item(Struct):
    """The fields of all the kinds of input item that the engine reads."""

    type: str = "message"
    role: str = "user"
    content: str | list[Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[Part] | None = None


class _Text(Struct, frozen=True):
    format: Json | None = None


class _Reasoning(Struct, frozen=True):
    effort: str | None = None


class _Request(Struct):
    """The fields that differ from a chat request's."""

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: int = 0


def responses_as_chat(fields: Json) -> Json:
    for name in fields.keys() & _NEEDING_STATE:
        advice = "send the whole conversation as `input`"
        raise InvalidRequestError(
            name, f"This engine stores no responses; {advice}, without `{name}`."
        )
    request = convert(required(fields, "input"), _Request)
    if not request.input:
        raise InvalidRequestError("input", "`input` is empty.")
    items = [_Item(content=request.input)] if isinstance(request.input, str) else request.input
    system = [_Item(role="system", content=request.instructions)] if request.instructions else []
    choice, output = request.tool_choice, request.text.format
    wants_logprobs = "message.output_text.logprobs" in request.include
    chat = {
        "messages": _as_messages(system + items),
        "max_tokens": request.max_output_tokens,
        "tools": [_as_function(tool, "tools") for tool in request.tools],
        "tool_choice": choice if isinstance(choice, str) else _as_function(choice, "tool_choice"),
        "response_format": output
        and {
            "type": output.get("type"),
            "json_schema": output if "schema" in output else None,
        },
        "reasoning_effort": request.reasoning.effort,
        "logprobs": wants_logprobs,
        "top_logprobs": request.top_logprobs if wants_logprobs else 0,
    }
    return without_nulls(chat) | without(fields, _Request.__struct_fields__, _WITHOUT_EFFECT)


def _as_messages(items: list[_Item]) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, but one chat message."""
    messages: list[Json] = []
    for item in items:
        if item.type not in ("message", "reasoning", "function_call", "function_call_output"):
            raise unsupported("input", item.type, "a message, reasoning or a function call")
        text = text_of(item.content or item.output, "input")
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            turn = messages[-1]
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                turn["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                key = "content" if item.type == "message" else "reasoning"
                turn[key] = "\n".join(filter(None, [turn.get(key), text]))
    return messages


def _as_function(tool: Json, param: str) -> Json:
    if tool.get("type") != "function":
        raise unsupported(param, str(tool.get("type")), "`function`")
    return {"function": tool}
