"""A conversation in the form that a chat template takes."""

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from backends.engine.chat.formats import END_THINK, HERMES, THINK, ChatFormat

Json = dict[str, Any]
Reasoning = Literal["none", "optional", "open"]
"""Whether an answer has no reasoning, may begin with some, or begins in the middle of it."""

_TOOL_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class Conversation(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    template_variables: Mapping[str, object]

    def adapted_to(self, chat_format: ChatFormat) -> "Conversation":
        if not chat_format.template_has_tools:
            return self._replace(messages=_with_tools_as_text(self.messages, self.tools), tools=[])
        if chat_format.tools.needs_short_ids:
            return self._replace(messages=[_with_short_ids(each) for each in self.messages])
        return self

    def reasoning_after(self, prompt: str) -> Reasoning:
        """How a reasoning model's output begins, given the prompt that the template made."""
        if self.continue_final_message:
            begun = self.messages[-1]["content"]
            return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else "none"
        if prompt.rstrip().endswith(THINK):
            return "open"
        return "none" if prompt.rstrip().endswith(END_THINK) else "optional"


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Writes tools, calls and results into plain messages, in the Hermes format."""
    plain: list[Json] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if calls := message.get("tool_calls"):
            written = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            lines = [message["content"], *(HERMES.before + each + HERMES.after for each in written)]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, lines))})
        elif message["role"] != "tool":
            plain.append(message)
        else:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before and before["role"] == "tool":
                plain[-1]["content"] += "\n" + result
            else:
                plain.append({"role": "user", "content": result})
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        instructions = _TOOL_INSTRUCTIONS.format(functions=functions)
        plain.insert(0, {"role": "system", "content": own + instructions})
    return plain


def _with_short_ids(message: Json) -> Json:
    """Hashes the message's call ids to nine characters, which Mistral's templates require."""

    def short(call_id: str) -> str:
        return blake2b(call_id.encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return message
