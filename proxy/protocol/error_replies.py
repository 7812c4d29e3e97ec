"""Puts the proxy's own errors on the wire, in the shape of the API that was called."""

import contextlib
import math
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api
from proxy.protocol.sse import named_event

_MAX_MESSAGE_BYTES = 2000


def error_response(error: RequestError, api: Api, headers: dict[str, str]) -> web.Response:
    if error.retry_after_s is not None:
        headers = {**headers, "retry-after": str(math.ceil(error.retry_after_s))}
    body = msgspec.json.encode(_error_body(error, api))
    return web.Response(
        status=error.status, body=body, headers=headers, content_type="application/json"
    )


def as_http(error: RequestError) -> bytes:
    """The error as raw HTTP, for a connection on which there is no request to answer."""
    body = msgspec.json.encode(_error_body(error, Api.OPENAI))
    head = b"HTTP/1.1 %d %b\r\n" % (error.status, HTTPStatus(error.status).phrase.encode())
    head += b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n" % len(
        body
    )
    return head + b"\r\n" + body


def error_event(error: RequestError, api: Api, response_id: str = "") -> bytes:
    """The end of a stream that has failed."""
    body = _error_body(error, api)
    if api is Api.ANTHROPIC:
        return named_event("error", body)
    if api is not Api.RESPONSES:
        return b"data: %b\n\n" % msgspec.json.encode(body)
    # OpenAI's SDK raises only on a nested `error`, and Codex reads only `response.failed`.
    told = {"code": error.backend_code or error.code, "message": error.message}
    response = {"id": response_id, "object": "response", "status": "failed", "output": []}
    failed = named_event("response.failed", {"response": response | {"error": told}})
    return named_event("error", {**told, "param": None, **body}) + failed


def in_backends_words(error: RequestError, reply: bytes) -> RequestError:
    """The error with the message and the code of a backend's reply, which cannot be relayed."""
    message, code = reply[:_MAX_MESSAGE_BYTES].decode(errors="replace").strip(), None
    with contextlib.suppress(ValueError, RecursionError):
        fields = msgspec.json.decode(reply, type=dict[str, Any])
        told = fields.get("error") or fields.get("detail") or fields
        if isinstance(inner := told, dict):
            told, code = inner.get("message"), inner.get("code")
        message = told if isinstance(told, str) else message
    code = code if isinstance(code, str) else None
    return msgspec.structs.replace(error, message=message or error.message, backend_code=code)


_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _error_body(error: RequestError, api: Api) -> dict[str, object]:
    status, told = (
        error.status,
        {"message": error.message, "code": error.backend_code or error.code},
    )
    if api is Api.ANTHROPIC:
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, **told}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": "rate_limit_error" if status == 429 else kind, "param": None, **told}}
