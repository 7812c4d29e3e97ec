"""Parses a request's body, only to learn its model, sizes and prefix hashes."""

import hmac
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct

from policies.api.prompt import Prompt
from policies.api.request import Request
from proxy.ingress.prompts import PROMPT_FIELDS, read_prompt
from proxy.ingress.token_ids import QUERY_FIELDS, TokenQuery, token_query
from proxy.protocol.body_edits import CONTROL_FIELDS, TENANT_FIELDS, has_transfer_params
from proxy.protocol.errors import INVALID_JSON, RequestError, bad_request
from proxy.protocol.forms import form_fields
from proxy.protocol.handshake import can_split
from proxy.protocol.json_body import decode_object
from proxy.protocol.response_ids import ResponseIds
from proxy.protocol.routes import Api, Route

_MAX_MODEL_LENGTH = 1024
_SAMPLE_BYTES = 32_768
_CAP_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
# With one of these, vLLM computes the whole prompt however much of it is cached.
_CACHE_SKIPPING_FIELDS = frozenset(
    {"echo", "prompt_logprobs", "prompt_logprob_token_ids", "skip_reading_prefix_cache"}
)
# Only these keys of a body are decoded, beside those that policies ask for.
_READ_FIELDS = (
    *("model", "stream", "n", "sampling_params", "previous_response_id", "store"),
    *("stream_options", "use_beam_search"),
    *_CACHE_SKIPPING_FIELDS,
    *_CAP_FIELDS,
    *PROMPT_FIELDS,
    *CONTROL_FIELDS,
    *TENANT_FIELDS,
    *QUERY_FIELDS,
)
_INVALID_MODEL = bad_request("invalid_model", "`model` must be a string that names a model.")


class BodyOptions(Struct, frozen=True):
    """What the config and the fleet want done with a request's body."""

    route: Route
    arrived_at: float = 0.0
    salt_secret: bytes | None = None
    """The secret of the tenant's cache salts, if its cache is to be kept apart."""
    wants_tokens: bool = False
    fields: tuple[str, ...] = ()
    """The keys of the body that policies ask for."""
    form_type: str | None = None
    """The content type, if the body is a multipart form."""
    keeps_billing_line: bool = False
    """Whether a backend takes Claude Code's billing line as part of the prompt."""
    is_of_tenant: bool = False
    may_yield: bool = False
    """Whether every backend serves a `priority` above 0 later, so that a tenant may set one."""
    response_ids: ResponseIds | None = None


class Inspection(Struct, frozen=True):
    request: Request
    sample: bytes = b""
    """The end of the prompt's text, should its tokens need counting."""
    previous_response_id: str | None = None
    has_transfer_params: bool = False
    token_query: TokenQuery | None = None
    salt: str | None = None
    """The tenant's cache salt, with any that the client sent mixed in."""
    has_own_salt: bool = False
    tenant_fields: tuple[str, ...] = ()
    """Those of `TENANT_FIELDS` that the body has."""
    priority: int | None = None
    """The body's priority, if it is above 0."""
    may_be_stored: bool = False
    lacks_usage: bool = False


def inspect(data: bytes, options: BodyOptions) -> Inspection | RequestError:
    route, fields = options.route, options.fields
    try:
        decoded = decode_object(data, *_names_to_decode(route.operation == "chat", fields))
    except (ValueError, RecursionError) as error:
        return _invalid_json(error) if route.operation else _inspect_form(data, options)
    body = decoded.fields
    if not _is_model_name(model := body.get("model")):
        if route.operation:
            return _INVALID_MODEL
        model = None

    salt, has_own_salt = None, "cache_salt" in body
    if options.salt_secret and route.runs_model and "{id}" not in route.path:
        own_salt = ascii(body.get("cache_salt")).encode()
        body["cache_salt"] = salt = hmac.digest(options.salt_secret, own_salt, "sha256").hex()

    prompt, sample = Prompt(text_bytes=len(data) if route.runs_model else 0), b""
    if route.operation and not decoded.is_skimmed:
        try:
            prompt, last_bytes = read_prompt(body, route, options.keeps_billing_line)
            sample = last_bytes[-_SAMPLE_BYTES:] if prompt.is_plain_text else b""
        except (RecursionError, ValueError):
            pass  # costs affinity, not the request

    sampling = _sampling_of(body) if route.takes_tokens else body
    caps = filter(None, map(_positive, map(sampling.get, _CAP_FIELDS)))
    num_choices = (_positive(sampling.get("n")) or 1) * (
        _num_prompts(body) if route.generates else 1
    )
    request = Request(
        route=route.path,
        arrived_at=options.arrived_at,
        prompt=prompt,
        model=model or None,
        streamed=body.get("stream") is True,
        max_tokens=next(caps, None) if route.generates else 0,
        num_choices=num_choices,
        fields=_decoded_fields(body, fields) if fields else {},
        skips_cache=route.operation == "pooling" or _skips_cache(sampling),
        may_split=decoded.is_editable and num_choices == 1 and can_split(route, body, len(data)),
    )
    previous_id = body.get("previous_response_id")
    return Inspection(
        request,
        sample,
        previous_id if isinstance(previous_id, str) else None,
        has_transfer_params(body),
        token_query(route, body, prompt) if options.wants_tokens else None,
        salt,
        has_own_salt,
        tuple(name for name in TENANT_FIELDS if body.get(name) is not None),
        _positive(body.get("priority")),
        route.api is Api.RESPONSES and body.get("store") is not False,
        _lacks_usage(body, route),
    )


def _invalid_json(error: ValueError | RecursionError) -> RequestError:
    if isinstance(error, RecursionError):
        return INVALID_JSON.saying("The body's JSON is nested too deeply.")
    return INVALID_JSON.saying(f"The body is not a valid JSON object: {error}.")


@lru_cache(maxsize=64)
def _names_to_decode(
    is_chat: bool, fields: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """All the keys to read, and those of them that may be left undecoded."""
    lazy = (name for name in ("messages", "input", "tools") if is_chat and name not in fields)
    return (*_READ_FIELDS, *fields), tuple(lazy)


def _inspect_form(data: bytes, options: BodyOptions) -> Inspection:
    """Inspects a request that is only relayed, whose body may be a form, other bytes or empty."""
    form = form_fields(data, options.form_type) if options.form_type else {}
    model = form.get("model")
    request = Request(
        route=options.route.path,
        arrived_at=options.arrived_at,
        prompt=Prompt(),
        model=model if model and _is_model_name(model) else None,
        streamed=form.get("stream", "").lower() == "true",
        max_tokens=0,
    )
    return Inspection(request)


def _is_model_name(model: object) -> bool:
    return model is None or (
        isinstance(model, str) and len(model) <= _MAX_MODEL_LENGTH and model.isprintable()
    )


def _decoded_fields(body: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: body[name] for name in names if name in body and type(body[name]) is not Raw}


def _sampling_of(body: dict[str, Any]) -> dict[str, Any]:
    """The sampling parameters. SGLang takes a list of them, and the first stands for all."""
    given = body.get("sampling_params")
    given = given[0] if isinstance(given, list) and given else given
    return given if isinstance(given, dict) else {}


def _skips_cache(sampling: dict[str, Any]) -> bool:
    given = [sampling[name] for name in _CACHE_SKIPPING_FIELDS.intersection(sampling)]
    return any(value is not None and value is not False for value in given)


def _lacks_usage(body: dict[str, Any], route: Route) -> bool:
    """Whether it is a stream that will have no usage. The other APIs put that in every stream."""
    options = body.get("stream_options") or {}
    is_unasked = isinstance(options, dict) and not options.get("include_usage")
    return is_unasked and body.get("stream") is True and route.generates and route.api is Api.OPENAI


def _positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def _num_prompts(body: dict[str, Any]) -> int:
    prompt = body.get("prompt") or body.get("input_ids") or body.get("text")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return len(prompt)
    return 1
