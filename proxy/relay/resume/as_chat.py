"""Rewrites a Messages or Responses request as a chat, which is the form that /tokenize takes."""

import json

from backends.chat_apis.fields import InvalidRequestError, without_nulls
from backends.chat_apis.messages import messages_as_chat
from backends.chat_apis.responses import responses_as_chat
from proxy.protocol.routes import Api
from proxy.relay.resume.resume_point import CannotResume
from proxy.relay.resume.writer import Json

_BILLING_LINE = "x-anthropic-billing-header"


def as_chats(api: Api, fields: Json) -> list[Json]:
    """The chat that the bundled engine makes of the request, and vLLM's if that may differ."""
    spellings = [fields := without_nulls(fields)]
    if api is Api.ANTHROPIC and isinstance(system := fields.get("system"), list):
        texts = [block["text"] for block in system if not block["text"].startswith(_BILLING_LINE)]
        spellings.append(fields | {"system": "".join(texts)})
    translate = messages_as_chat if api is Api.ANTHROPIC else responses_as_chat
    try:
        return [_in_full(translate(each)) for each in spellings]
    except InvalidRequestError:
        raise CannotResume("parameter") from None


def _in_full(chat: Json) -> Json:
    """Adds the types that vLLM requires, and drops the empty fields that it refuses."""
    for message in chat["messages"]:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_call_in_full(call) for call in calls]
        if not message.get("reasoning"):
            message.pop("reasoning", None)
    if tools := chat.pop("tools", None):
        functions = [without_nulls(tool["function"]) for tool in tools]
        chat["tools"] = [{"type": "function", "function": each} for each in functions]
    else:
        chat.pop("tool_choice", None)
    return chat


def _call_in_full(call: Json) -> Json:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        function = function | {"arguments": json.dumps(function["arguments"])}
    return call | {"type": "function", "function": function}
