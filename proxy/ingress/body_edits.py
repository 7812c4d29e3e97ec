"""The few edits that a body ever gets. Each leaves all other keys as the client spelt them."""

from hashlib import sha256
from typing import Any

import msgspec

from proxy.lifecycle.errors import INVALID_JSON, RequestError

Fields = dict[str, msgspec.Raw]

TRANSFER_PARAMS = "kv_transfer_params"
_EXTRA_ARGUMENTS = "vllm_xargs"  # vLLM reads the parameters from here too


def fields_of(body: bytes | msgspec.Raw) -> Fields | RequestError:
    try:
        return msgspec.json.decode(body, type=Fields)
    except (ValueError, RecursionError) as error:
        return INVALID_JSON.saying(f"The body is not a strict JSON object: {error}.")


def with_cache_salt(body: bytes, tenant_name: str) -> bytes | RequestError:
    """The client's own salt goes into it, so no choice of that can give another tenant's."""
    if isinstance(fields := fields_of(body), RequestError):
        return fields
    salt = sha256(b"%b\0%b" % (tenant_name.encode(), fields.get("cache_salt", b"null")))
    return msgspec.json.encode({**fields, "cache_salt": salt.hexdigest()})


def has_transfer_params(body: dict[str, Any]) -> bool:
    """A client's would have a backend connect to any host, or pin its blocks."""
    extra = body.get(_EXTRA_ARGUMENTS)
    return TRANSFER_PARAMS in body or (isinstance(extra, dict) and TRANSFER_PARAMS in extra)


def without_transfer_params(body: bytes) -> bytes | RequestError:
    if isinstance(fields := fields_of(body), RequestError):
        return fields
    fields.pop(TRANSFER_PARAMS, None)
    if not isinstance(extra := fields_of(fields.get(_EXTRA_ARGUMENTS, b"")), RequestError):
        extra.pop(TRANSFER_PARAMS, None)
        return msgspec.json.encode({**fields, _EXTRA_ARGUMENTS: extra})
    return msgspec.json.encode(fields)


def with_usage(body: bytes) -> bytes | None:
    """None if it asks for usage already, or cannot be changed."""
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
