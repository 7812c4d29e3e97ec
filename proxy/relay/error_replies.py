"""Puts the proxy's own errors on the wire, in the shape of the API that was called."""

import math
from http import HTTPStatus

import msgspec
from aiohttp import web

from proxy.ingress.routes import Api
from proxy.lifecycle.errors import RequestError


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


def error_event(error: RequestError, api: Api) -> bytes:
    body = _error_body(error, api)
    if api is Api.RESPONSES:
        # The event's schema is flat, yet the SDK raises only on a nested `error`.
        body |= {"type": "error", "code": error.code, "message": error.message, "param": None}
    name = b"event: error\n" if api in (Api.RESPONSES, Api.ANTHROPIC) else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(body))


_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _error_body(error: RequestError, api: Api) -> dict[str, object]:
    status, told = error.status, {"message": error.message, "code": error.code}
    if api is Api.ANTHROPIC:
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, **told}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": "rate_limit_error" if status == 429 else kind, "param": None, **told}}
