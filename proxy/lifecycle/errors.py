"""Every way in which a request can end badly, and how each is told to the client."""

import errno
import math
from enum import Enum, auto
from http import HTTPStatus
from typing import Self

import msgspec
from aiohttp import web

from policies.api.policy import Refusal
from proxy.ingress.routes import Api
from tracing.timeline import Outcome


class Retry(Enum):
    NEVER = auto()
    ELSEWHERE = auto()
    ANYWHERE = auto()
    """Elsewhere by preference, but the same backend will do."""


class RequestError(msgspec.Struct, frozen=True):
    code: str
    status: int
    outcome: Outcome
    message: str
    is_fault: bool = False
    """Whether it counts toward ejecting the backend."""
    retry: Retry = Retry.NEVER
    retry_after_s: float | None = None

    @property
    def is_reply(self) -> bool:
        """Whether it is a status that a backend gave."""
        return self.code.removeprefix("backend_").isdecimal()

    def saying(self, message: str) -> Self:
        """The same error, with a message that names the particular cause."""
        return msgspec.structs.replace(self, message=message)


def _fault(code: str, message: str) -> RequestError:
    return RequestError(
        code, 502, Outcome.BACKEND_ERROR, message, is_fault=True, retry=Retry.ELSEWHERE
    )


def _timeout(code: str, message: str) -> RequestError:
    """Never retried: the backend has the request, and may still be working on it."""
    return RequestError(code, 504, Outcome.TIMEOUT, message, is_fault=True)


def bad_request(code: str, message: str, status: int = 400) -> RequestError:
    return RequestError(code, status, Outcome.CLIENT_ERROR, message)


UNREACHABLE = _fault("backend_unreachable", "The backend could not be reached.")
BROKEN = _fault("backend_broke_off", "The backend broke off before the answer was complete.")
NO_HANDOVER = _fault("no_handover", "The prefill backend gave no kv_transfer_params.")
STALE_SOCKET = RequestError(
    "stale_socket", 502, Outcome.BACKEND_ERROR, BROKEN.message, retry=Retry.ANYWHERE
)
FIRST_BYTE_TIMEOUT = _timeout("first_byte_timeout", "The backend did not start to answer in time.")
IDLE_TIMEOUT = _timeout("idle_timeout", "The backend went silent in the middle of the answer.")
REPLY_TIMEOUT = _timeout("whole_reply_timeout", "The backend did not answer in time.")
CLIENT_LEFT = RequestError("client_left", 499, Outcome.CLIENT_LEFT, "The client left.")
CLIENT_STALLED = RequestError(
    "client_stalled", 499, Outcome.CLIENT_STALLED, "The client stopped reading."
)
SHUTDOWN = RequestError(
    "shutting_down", 503, Outcome.SHUTDOWN, "The proxy is shutting down.", retry_after_s=1
)
OUT_OF_SOCKETS = RequestError(
    "out_of_sockets", 503, Outcome.PROXY_ERROR, "The proxy has run out of sockets.", retry_after_s=1
)
OUT_OF_BUFFER = RequestError(
    "out_of_buffer", 503, Outcome.BUSY, "The proxy holds too many request bodies.", retry_after_s=1
)
PROXY_ERROR = RequestError(
    "proxy_error", 500, Outcome.PROXY_ERROR, "The proxy failed; see its log."
)
INVALID_JSON = bad_request("invalid_json", "The body must be a JSON object.")
UNKNOWN_MODEL = bad_request("model_not_found", "No backend serves that model.", 404)
UNKNOWN_ROUTE = bad_request("unknown_route", "That is not a route of this proxy.", 404)


def model_not_found(model: str | None) -> RequestError:
    message = f"No backend serves the model `{model}`; /v1/models lists those that are served."
    return UNKNOWN_MODEL.saying(message)


def from_connect_error(error: OSError) -> RequestError:
    """Nothing was delivered, so even a connection that timed out is safe to try elsewhere."""
    is_ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
    return OUT_OF_SOCKETS if is_ours else UNREACHABLE


def from_refusal(refusal: Refusal) -> RequestError:
    outcome = {429: Outcome.BUSY, 503: Outcome.NO_BACKEND}.get(refusal.status, Outcome.CLIENT_ERROR)
    return RequestError(
        refusal.code, refusal.status, outcome, refusal.message, retry_after_s=refusal.retry_after_s
    )


def from_backend_status(status: int) -> RequestError | None:
    """What a backend's status, or the code of its error event, says about the backend."""
    if status < 400:
        return None
    code, message = f"backend_{status}", f"The backend answered with status {status}."
    if status in (429, 503):
        retry = Retry.ELSEWHERE if status == 503 else Retry.NEVER
        return RequestError(code, status, Outcome.BUSY, message, retry=retry, retry_after_s=1)
    if status < 500 or status == 501:
        return bad_request(code, message, status)
    return _timeout(code, message) if status == 504 else _fault(code, message)


def error_response(error: RequestError, api: Api, headers: dict[str, str]) -> web.Response:
    if error.retry_after_s is not None:
        headers = {**headers, "retry-after": str(math.ceil(error.retry_after_s))}
    body = msgspec.json.encode(_error_body(error, api))
    return web.Response(
        status=error.status, body=body, headers=headers, content_type="application/json"
    )


def as_http(error: RequestError) -> bytes:
    """For a connection on which there is no request to answer."""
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
    name = b"" if api is Api.OPENAI else b"event: error\n"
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
