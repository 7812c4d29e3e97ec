"""The messages and tools of a chat request, and the form in which a chat template takes them."""

from typing import Literal

import msgspec
from msgspec import Struct

from backends.chat_apis.fields import (
    InvalidRequestError,
    Json,
    Part,
    ToolName,
    text_of,
    without_nulls,
)
from backends.engine.chat.grammar import Schema


class _CalledFunction(Struct):
    name: str
    arguments: str | Json = ""


class _ToolCall(Struct):
    function: _CalledFunction
    id: str = ""

    def for_template(self) -> Json:
        name, arguments = self.function.name, self.function.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments, type=Json)
            except (ValueError, RecursionError) as error:
                message = f"The arguments of a call of `{name}` are not a JSON object: {error}."
                raise InvalidRequestError("messages", message) from None
        function = {"name": name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class ChatMessage(Struct):
    role: str
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content, "messages"),
            "reasoning_content": self.reasoning or self.reasoning_content,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        return without_nulls(fields)


class _Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": without_nulls(fields)}

    @property
    def schema(self) -> Schema:
        """The schema of its arguments. It allows no unlisted one, unless the client's says so."""
        given = self.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in given else {}
        return Schema(closed | given | {"type": "object"}, is_strict=bool(self.strict))


class ChatTool(Struct):
    function: _Function
    type: Literal["function"] = "function"
