"""Every way in which a request can end badly, and how each is told to the client."""

import errno
import math
from enum import Enum, auto
from http import HTTPStatus
from typing import Self

import msgspec
from aiohttp import web

from policies.base import Refusal
from proxy.routes import Api
from tracing.timeline import Outcome


class Retry(Enum):
    NEVER = auto()
    ELSEWHERE = auto()
    ANYWHERE = auto()
    """Elsewhere by preference, but the same backend will do."""


class Problem(msgspec.Struct, frozen=True):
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


def _fault(code: str, message: str) -> Problem:
    return Problem(code, 502, Outcome.BACKEND_ERROR, message, is_fault=True, retry=Retry.ELSEWHERE)


def _timeout(code: str, message: str) -> Problem:
    """Never retried: the backend has the request, and may still be working on it."""
    return Problem(code, 504, Outcome.TIMEOUT, message, is_fault=True)


def bad_request(code: str, message: str, status: int = 400) -> Problem:
    return Problem(code, status, Outcome.CLIENT_ERROR, message)


UNREACHABLE = _fault("backend_unreachable", "The backend could not be reached.")
BROKEN = _fault("backend_broke_off", "The backend broke off before the answer was complete.")
NO_HANDOVER = _fault("no_handover", "The prefill backend gave no kv_transfer_params.")
STALE_SOCKET = Problem(
    "stale_socket", 502, Outcome.BACKEND_ERROR, BROKEN.message, retry=Retry.ANYWHERE
)
FIRST_BYTE_TIMEOUT = _timeout("first_byte_timeout", "The backend did not start to answer in time.")
IDLE_TIMEOUT = _timeout("idle_timeout", "The backend went silent in the middle of the answer.")
REPLY_TIMEOUT = _timeout("whole_reply_timeout", "The backend did not answer in time.")
CLIENT_LEFT = Problem("client_left", 499, Outcome.CLIENT_LEFT, "The client left.")
CLIENT_STALLED = Problem(
    "client_stalled", 499, Outcome.CLIENT_STALLED, "The client stopped reading."
)
SHUTDOWN = Problem(
    "shutting_down", 503, Outcome.SHUTDOWN, "The proxy is shutting down.", retry_after_s=1
)
OUT_OF_SOCKETS = Problem(
    "out_of_sockets", 503, Outcome.PROXY_ERROR, "The proxy has run out of sockets.", retry_after_s=1
)
OUT_OF_BUFFER = Problem(
    "out_of_buffer", 503, Outcome.BUSY, "The proxy holds too many request bodies.", retry_after_s=1
)
PROXY_ERROR = Problem("proxy_error", 500, Outcome.PROXY_ERROR, "The proxy failed; see its log.")
INVALID_JSON = bad_request("invalid_json", "The body must be a JSON object.")
UNKNOWN_MODEL = bad_request("model_not_found", "No backend serves that model.", 404)
UNKNOWN_ROUTE = bad_request("unknown_route", "That is not a route of this proxy.", 404)


def model_not_found(model: str | None) -> Problem:
    message = f"No backend serves the model `{model}`; /v1/models lists those that are served."
    return UNKNOWN_MODEL.saying(message)


def from_connect_error(error: OSError) -> Problem:
    """Nothing was delivered, so even a connection that timed out is safe to try elsewhere."""
    is_ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
    return OUT_OF_SOCKETS if is_ours else UNREACHABLE


def from_refusal(refusal: Refusal) -> Problem:
    outcome = {429: Outcome.BUSY, 503: Outcome.NO_BACKEND}.get(refusal.status, Outcome.CLIENT_ERROR)
    return Problem(
        refusal.code, refusal.status, outcome, refusal.message, retry_after_s=refusal.retry_after_s
    )


def from_backend_status(status: int) -> Problem | None:
    """What a backend's status, or the code of its error event, says about the backend."""
    if status < 400:
        return None
    code, message = f"backend_{status}", f"The backend answered with status {status}."
    if status in (429, 503):
        retry = Retry.ELSEWHERE if status == 503 else Retry.NEVER
        return Problem(code, status, Outcome.BUSY, message, retry=retry, retry_after_s=1)
    if status < 500 or status == 501:
        return bad_request(code, message, status)
    return _timeout(code, message) if status == 504 else _fault(code, message)


def error_response(problem: Problem, api: Api, headers: dict[str, str]) -> web.Response:
    if problem.retry_after_s is not None:
        headers = {**headers, "retry-after": str(math.ceil(problem.retry_after_s))}
    body = msgspec.json.encode(_error_body(problem, api))
    return web.Response(
        status=problem.status, body=body, headers=headers, content_type="application/json"
    )


def as_http(problem: Problem) -> bytes:
    """For a connection on which there is no request to answer."""
    body = msgspec.json.encode(_error_body(problem, Api.OPENAI))
    head = b"HTTP/1.1 %d %b\r\n" % (problem.status, HTTPStatus(problem.status).phrase.encode())
    head += b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n" % len(
        body
    )
    return head + b"\r\n" + body


def error_event(problem: Problem, api: Api) -> bytes:
    body = _error_body(problem, api)
    if api is Api.RESPONSES:
        # The event's schema is flat, yet the SDK raises only on a nested `error`.
        body |= {"type": "error", "code": problem.code, "message": problem.message, "param": None}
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


def _error_body(problem: Problem, api: Api) -> dict[str, object]:
    status, error = problem.status, {"message": problem.message, "code": problem.code}
    if api is Api.ANTHROPIC:
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, **error}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"type": "rate_limit_error" if status == 429 else kind, "param": None, **error}
    }
