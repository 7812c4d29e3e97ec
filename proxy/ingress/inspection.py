"""Parses a request's body, only to learn its model, sizes and prefix hashes."""

import json
from typing import Any, NamedTuple

import msgspec

from policies.api.request import Prompt, Request
from proxy.ingress.body_edits import has_transfer_params
from proxy.ingress.prompt_key import read_prompt
from proxy.ingress.routes import Route
from proxy.ingress.token_query import TokenQuery, token_query
from proxy.lifecycle.errors import INVALID_JSON, RequestError, bad_request
from proxy.relay.handshake import can_split

_MAX_MODEL_LENGTH = 1024
_SAMPLE_BYTES = 32_768
_CAP_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_INVALID_MODEL = bad_request("invalid_model", "`model` must be a string that names a model.")


class Look(NamedTuple):
    request: Request
    sample: bytes = b""
    """The end of the prompt's text, should its tokens need counting."""
    previous_response_id: str | None = None
    has_transfer_params: bool = False
    token_query: TokenQuery | None = None


def inspect(
    route: Route,
    data: bytes,
    arrived_at: float,
    wants_tokens: bool = False,
    fields: tuple[str, ...] = (),
) -> Look | RequestError:
    body, is_strict = _parse(data)
    if isinstance(body, RequestError):
        if route.operation:
            return body
        body = {}  # other routes may take forms, or no body at all

    prompt, sample = Prompt(text_bytes=len(data) if body else 0), b""
    if route.operation:
        try:
            prompt, key = read_prompt(body)
            sample = b"" if prompt.other_tokens else key[-_SAMPLE_BYTES:]
        except (RecursionError, UnicodeError):
            pass  # costs affinity, not the request

    caps = filter(None, (_positive(body.get(name)) for name in _CAP_FIELDS))
    num_choices = (_positive(body.get("n")) or 1) * _num_prompts(body.get("prompt"))
    request = Request(
        route=route.path,
        arrived_at=arrived_at,
        prompt=prompt,
        model=body.get("model") or None,
        streamed=body.get("stream") is True,
        max_tokens=next(caps, None) if route.generates else 0,
        num_choices=num_choices,
        fields={name: body[name] for name in fields if name in body},
        may_split=is_strict and num_choices == 1 and can_split(route, body, len(data)),
    )
    previous_id = body.get("previous_response_id")
    previous_id = previous_id if isinstance(previous_id, str) else None
    query = token_query(route, body, prompt) if wants_tokens else None
    return Look(request, sample, previous_id, has_transfer_params(body), query)


def _parse(data: bytes) -> tuple[dict[str, Any] | RequestError, bool]:
    """And whether it is strict JSON, which alone can be edited."""
    try:
        try:
            return _checked(msgspec.json.decode(data)), True
        except ValueError:
            # vLLM's parser also takes NaN and unpaired surrogates, and clients do send them.
            return _checked(json.loads(data)), False
    except ValueError as error:
        return INVALID_JSON.saying(f"The body is not valid JSON: {error}."), False
    except RecursionError:
        return INVALID_JSON.saying("The body's JSON is nested too deeply."), False


def _checked(body: object) -> dict[str, Any] | RequestError:
    if not isinstance(body, dict):
        return INVALID_JSON
    model = body.get("model")
    if model is not None and not (
        isinstance(model, str) and len(model) <= _MAX_MODEL_LENGTH and model.isprintable()
    ):
        return _INVALID_MODEL
    return body


def _positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def _num_prompts(prompt: object) -> int:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return len(prompt)
    return 1
