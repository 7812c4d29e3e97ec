"""Says from its body and its backend whether a request's answer could be continued exactly."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from backends.endpoint import Endpoint
from policies.api import Request
from proxy.protocol.body_edits import Fields
from proxy.protocol.routes import CHAT, Api, Route

# The body is edited on the event loop.
MAX_BODY_BYTES = 8 << 20
# vLLM's parsers for these models lose an answer that they do not see from its start.
_STATEFUL_MODELS = re.compile(r"gpt[-_]?oss|(mis|mix|minis|magis|devs|codes|pix)tral", re.I)


def _has_schema(output: Any) -> bool:
    return bool(output) and output.get("type") != "text"


def _forces_call(choice: Any) -> bool:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind not in (None, "auto", "none")


def _runs_on_server(tools: Any) -> bool:
    return any(tool.get("type") not in (None, "function", "custom") for tool in tools)


_GRAMMARS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_PROMPT_EDITS = ("prompt_embeds", "truncate_prompt_tokens", "suffix", "prompt_logprobs")

# For each key of a body: the reason that it can give, and which of its values give it.
_OBSTACLES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    # A grammar would start again from its beginning.
    **dict.fromkeys((*_GRAMMARS, "grammar", "json_schema", "regex"), ("structured_output", bool)),
    "response_format": ("structured_output", _has_schema),
    "text": ("structured_output", lambda text: _has_schema(text.get("format"))),
    "output_config": ("structured_output", lambda config: _has_schema(config.get("format"))),
    "tool_choice": ("structured_output", _forces_call),
    "best_of": ("several_choices", lambda count: count > 1),
    "use_beam_search": ("several_choices", bool),
    "echo": ("echo", bool),
    # These look only at the tokens that one backend has generated.
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "bad_words"), ("penalties", bool)),
    **dict.fromkeys(("previous_response_id", "conversation", "background"), ("stored", bool)),
    "tools": ("server_tools", _runs_on_server),
    **dict.fromkeys((*_PROMPT_EDITS, "include_stop_str_in_output"), ("parameter", bool)),
    "include_reasoning": ("parameter", lambda is_included: not is_included),
}


def obstacle_in(route: Route, request: Request, fields: Fields) -> str | None:
    """The reason why the answer could not be resumed, or None if it could."""
    if route.api not in (Api.OPENAI, Api.ANTHROPIC, Api.RESPONSES):
        return "route"
    if request.num_choices > 1:
        return "several_choices"
    if request.prompt.attachments:
        return "attachments"
    try:
        for name in fields.keys() & _OBSTACLES.keys():
            reason, applies = _OBSTACLES[name]
            if (value := value_of(fields, name)) is not None and applies(value):
                return reason
    except (TypeError, AttributeError, ValueError, RecursionError):
        return "parameter"
    if route.api is Api.RESPONSES and value_of(fields, "store"):
        return "stored"
    if value_of(fields, "min_tokens") and value_of(fields, "stop"):
        return "parameter"
    if route != CHAT and _asks_for_logprobs(fields):
        return "parameter"
    return None


def obstacle_on(endpoint: Endpoint, model: str | None) -> str | None:
    """The reason why a backend's answers for the model could not be resumed, or None."""
    if not (endpoint.kind and endpoint.kind.continues_from_ids):
        return "no_token_ids"
    return "parser" if _STATEFUL_MODELS.search(endpoint.models.origin_of(model)) else None


def _asks_for_logprobs(fields: Fields) -> bool:
    included = bytes(fields.get("include", b""))
    return value_of(fields, "logprobs") is not None or b"logprobs" in included


def value_of(fields: Fields, name: str) -> Any:
    return msgspec.json.decode(fields[name]) if name in fields else None
