"""The few edits that a body ever gets. Each leaves all other keys as the client spelt them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from proxy.protocol.errors import INVALID_JSON, RequestError, bad_request
from proxy.protocol.json_body import is_crowded

Fields = dict[str, msgspec.Raw]

TRANSFER_PARAMS = "kv_transfer_params"
# With these a client could have a backend connect to any host, or pin its blocks.
_TRANSFER_FIELDS = (
    *(TRANSFER_PARAMS, "ec_transfer_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "kv_hints", "encoder_urls"),  # SGLang's
)
# vLLM reads the same parameters from inside these objects too.
_HOLDERS = ("vllm_xargs", "sampling_params", "extra_args")
CONTROL_FIELDS = frozenset({*_TRANSFER_FIELDS, *_HOLDERS})
TENANT_FIELDS = ("priority", "request_id", "rid", "routed_dp_rank", "data_parallel_rank")
"""With these a tenant could go ahead of others, take over their ids, or choose its own rank."""
# These only tune an engine. One that shapes the answer, such as a grammar, is never dropped.
_ENGINE_FIELDS = frozenset(
    {*CONTROL_FIELDS, *TENANT_FIELDS, "cache_salt", "extra_key", "return_token_ids"}
    | {"top_k", "min_p", "repetition_penalty", "length_penalty", "ignore_eos", "min_tokens"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "chat_template_kwargs"}
)
# LMCache takes a request's options, such as tags and a TTL, from among the transfer parameters.
_HARMLESS_PREFIX = "lmcache."
_MAX_HOLDER_DEPTH = 2

_EMPTY_OBJECT = re.compile(rb"\s*\{\s*\}")

_CROWDED = bad_request("body_too_large", "The body has too many values to be edited.", 413)


def fields_of(body: bytes | msgspec.Raw) -> Fields | RequestError:
    if isinstance(body, bytes) and is_crowded(body):
        return _CROWDED
    try:
        return msgspec.json.decode(body, type=Fields)
    except (ValueError, RecursionError) as error:
        return INVALID_JSON.saying(f"The body is not a strict JSON object: {error}.")


def with_cache_salt(body: bytes, salt: str) -> bytes:
    return _with_added(body, b'"cache_salt":"%b"' % salt.encode())


def _with_added(body: bytes, field: bytes) -> bytes:
    """Adds a key that the JSON object lacks. It parses nothing, so any body can have one."""
    end = body.rfind(b"}")
    comma = b"" if _EMPTY_OBJECT.match(body) else b","
    return b"".join((memoryview(body)[:end], comma, field, b"}"))


def with_model(body: bytes, alias: str, model: str) -> bytes | RequestError:
    """The body of a request for one name of a model, with another in its place."""
    if body.startswith(b"--"):  # a multipart form
        field = rb'(name="?model"?\r\n(?:[^\r]+\r\n)*\r\n)%b(?=\r\n)' % re.escape(alias.encode())
        return re.sub(field, lambda found: found[1] + model.encode(), body, count=1)
    if isinstance(fields := fields_of(body), RequestError):
        return fields
    return msgspec.json.encode({**fields, "model": model})


def has_transfer_params(body: object, depth: int = 0) -> bool:
    """Whether the body has control fields that a client may not set, or an unread part might."""
    if not isinstance(body, dict):
        return isinstance(body, msgspec.Raw)
    for name in CONTROL_FIELDS.intersection(body):
        if name in _HOLDERS:
            if depth < _MAX_HOLDER_DEPTH and has_transfer_params(body[name], depth + 1):
                return True
        elif not (name == TRANSFER_PARAMS and _is_harmless(body[name])):
            return True
    return False


def _is_harmless(params: object) -> bool:
    return isinstance(params, dict) and all(name.startswith(_HARMLESS_PREFIX) for name in params)


def edited(
    body: bytes, changes: Mapping[str, object], dropped: Collection[str]
) -> bytes | RequestError:
    """The body with those keys changed or dropped, and without any control field."""
    if isinstance(fields := fields_of(body), RequestError):
        return fields
    kept = {name: raw for name, raw in _cleaned(fields).items() if name not in dropped}
    return msgspec.json.encode({**kept, **changes})


def _cleaned(fields: Fields, depth: int = 0) -> dict[str, object]:
    kept: dict[str, object] = {k: v for k, v in fields.items() if k not in _TRANSFER_FIELDS}
    if isinstance(params := fields_of(fields.get(TRANSFER_PARAMS, b"")), dict):
        options = {name: raw for name, raw in params.items() if name.startswith(_HARMLESS_PREFIX)}
        kept |= {TRANSFER_PARAMS: options} if options else {}
    for name in _HOLDERS if depth < _MAX_HOLDER_DEPTH else ():
        if isinstance(inner := fields_of(fields.get(name, b"")), dict):
            kept[name] = _cleaned(inner, depth + 1)
    return kept


def without_engine_fields(body: bytes, keeps_top_k: bool) -> bytes | RequestError:
    """The body for a hosted API, which refuses the keys that only engines know."""
    if not body.lstrip().startswith(b"{"):
        return body
    if isinstance(fields := fields_of(body), RequestError):
        return fields
    dropped = (fields.keys() & _ENGINE_FIELDS) - ({"top_k"} if keeps_top_k else set())
    kept = {name: raw for name, raw in fields.items() if name not in dropped}
    return msgspec.json.encode(kept) if dropped else body


def with_usage(body: bytes) -> bytes | None:
    """The body with usage asked for, or None if it asks already or cannot be changed."""
    if b'"stream_options"' not in body:
        return _with_added(body, b'"stream_options":{"include_usage":true}')
    if isinstance(fields := fields_of(body), RequestError):
        return None
    try:
        given = fields.get("stream_options") or b"null"
        options = msgspec.json.decode(given, type=dict[str, Any] | None) or {}
    except (ValueError, RecursionError):
        return None
    if options.get("include_usage"):
        return None
    options.pop("continuous_usage_stats", None)  # inert until include_usage would switch it on
    options["include_usage"] = True
    return msgspec.json.encode({**fields, "stream_options": options})
