"""What must be asked of `/tokenize` to get the very tokens that a request will be served with."""

from array import array
from typing import Any, NamedTuple

import msgspec

from policies.api.request import Prompt
from policies.kv_cache.token_blocks import mark_of
from proxy.ingress.routes import CHAT, Route

# About a million tokens. The question is a second copy of the prompt, and is held in memory.
_MAX_KEY_BYTES = 4 * 2**20
_TEXT_FIELDS = ("model", "add_special_tokens")
_CHAT_FIELDS = (
    *_TEXT_FIELDS,
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)
# These change the prompt in ways that /tokenize does not follow.
_UNSUPPORTED_FIELDS = ("truncate_prompt_tokens", "prompt_embeds", "features", "image_data")
_TEMPLATE_FIELDS = ("documents", "reasoning_effort")
QUERY_FIELDS = (*_CHAT_FIELDS, *_UNSUPPORTED_FIELDS, *_TEMPLATE_FIELDS, "chat_template_kwargs")


class TokenQuery(NamedTuple):
    mark: bytes
    """The mark of the first block, which carries the cache salt."""
    question: bytes = b""
    ids: bytes = b""
    """The packed token ids, if the prompt was a token array and so needs no call."""


def token_query(route: Route, body: dict[str, Any], prompt: Prompt) -> TokenQuery | None:
    """How to get the request's tokens, or None if they cannot be known."""
    salt, text = body.get("cache_salt") or None, body.get("prompt")
    if route.takes_tokens:
        text = body.get("token_ids") or body.get("input_ids") or body.get("text")
    if not 0 < prompt.key_bytes <= _MAX_KEY_BYTES or not isinstance(salt, str | None):
        return None
    if any(body.get(name) is not None for name in _UNSUPPORTED_FIELDS):
        return None
    if isinstance(text, list) and len(text) == 1 and isinstance(text[0], str | list):
        text = text[0]
    try:
        mark = mark_of([salt] if salt else [])
        if route.operation == "text_completion" and isinstance(text, list):
            return TokenQuery(mark, ids=array("I", text).tobytes()) if text else None
        if route.operation == "text_completion" and isinstance(text, str):
            question = _given(body, _TEXT_FIELDS) | {"prompt": text}
        elif route == CHAT and not prompt.other_tokens:  # attachments would be fetched twice
            question = _given(body, _CHAT_FIELDS) | _template_options(body)
        else:
            return None
        return TokenQuery(mark, msgspec.json.encode(question))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def _given(body: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: body[name] for name in names if body.get(name) is not None}


def _template_options(body: dict[str, Any]) -> dict[str, Any]:
    """The template's options. vLLM's chat route passes it two more than its /tokenize does."""
    options = {**(body.get("chat_template_kwargs") or {})}
    options |= _given(body, _TEMPLATE_FIELDS)
    if (effort := body.get("reasoning_effort")) is not None:
        options.setdefault("enable_thinking", effort != "none")
    return {"chat_template_kwargs": options} if options else {}
