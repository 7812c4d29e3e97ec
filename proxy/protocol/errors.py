"""Every way in which a request can end badly."""

import errno
from enum import Enum, auto
from typing import Self

import msgspec

from policies.api import Refusal, Request
from tracing.timeline import Outcome

# A backend may lack a model, a route or the right key that the others have.
_MAYBE_THE_BACKENDS = (401, 403, 404, 405, 408, 501)
MAYBE_TOO_LONG = ("backend_400", "backend_413")
"""The codes with which a backend refuses a prompt that is over its context length."""


class Retry(Enum):
    NEVER = auto()
    ELSEWHERE = auto()
    ANYWHERE = auto()
    """It may be retried on another backend if there is one, and else on the same."""


class RequestError(msgspec.Struct, frozen=True):
    code: str
    status: int
    outcome: Outcome
    message: str
    is_fault: bool = False
    """Whether it counts toward ejecting the backend."""
    retry: Retry = Retry.NEVER
    retry_after_s: float | None = None
    asked_wait_s: float | None = None
    """The `Retry-After` of the backend that gave this status."""
    backend_code: str | None = None
    """The backend's own name for the error, such as `context_length_exceeded`."""

    @property
    def is_reply(self) -> bool:
        """Whether it is a status that a backend gave."""
        return self.code.removeprefix("backend_").isdecimal()

    @property
    def is_unavailable(self) -> bool:
        """Whether no backend was reached."""
        return self is UNREACHABLE or self.outcome in (Outcome.BUSY, Outcome.NO_BACKEND)

    @property
    def is_interruption(self) -> bool:
        """Whether the client or the proxy ended the request, whatever its backend was doing."""
        return self in (CLIENT_LEFT, SHUTDOWN, PROXY_ERROR)

    def is_from_handover(self, request: Request) -> bool:
        """Whether a decode backend gave this status. It is alive, so the transfer likely failed."""
        return request.stage == "decode" and self.is_reply

    def saying(self, message: str) -> Self:
        """The same error, with a message that names the particular cause."""
        return msgspec.structs.replace(self, message=message)


def _fault(code: str, message: str) -> RequestError:
    return RequestError(
        code, 502, Outcome.BACKEND_ERROR, message, is_fault=True, retry=Retry.ELSEWHERE
    )


def _timeout(code: str, message: str) -> RequestError:
    """A timeout, which is never retried because the backend may still be working."""
    return RequestError(code, 504, Outcome.TIMEOUT, message, is_fault=True)


def bad_request(code: str, message: str, status: int = 400) -> RequestError:
    return RequestError(code, status, Outcome.CLIENT_ERROR, message)


UNREACHABLE = _fault("backend_unreachable", "The backend could not be reached.")
BROKEN = _fault("backend_broke_off", "The backend broke off before the answer was complete.")
NO_HANDOVER = _fault("no_handover", "The prefill backend gave no kv_transfer_params.")
STALE_SOCKET = RequestError(
    "stale_socket", 502, Outcome.BACKEND_ERROR, BROKEN.message, retry=Retry.ANYWHERE
)
ABORTED = RequestError(
    "backend_aborted", 502, Outcome.BACKEND_ERROR, "The backend gave up.", retry=Retry.ELSEWHERE
)
DRAINED = RequestError(
    "backend_drained", 502, Outcome.BACKEND_ERROR, "The backend was drained.", retry=Retry.ELSEWHERE
)
NOT_CONTINUED = RequestError(
    "not_continued", 502, Outcome.BACKEND_ERROR, "The answer cannot be continued exactly."
)
ADAPTER_IGNORED = RequestError(
    "adapter_not_supported",
    400,
    Outcome.CLIENT_ERROR,
    "On this route, the backend would answer with the base model in place of that adapter.",
    retry=Retry.ELSEWHERE,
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


def from_connect_error(error: OSError) -> RequestError:
    """The error for a failed connection. Nothing was delivered, so a retry is always safe."""
    is_ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
    return OUT_OF_SOCKETS if is_ours else UNREACHABLE


def from_refusal(refusal: Refusal) -> RequestError:
    outcome = {429: Outcome.BUSY, 503: Outcome.NO_BACKEND}.get(refusal.status, Outcome.CLIENT_ERROR)
    return RequestError(
        refusal.code, refusal.status, outcome, refusal.message, retry_after_s=refusal.retry_after_s
    )


def from_backend_status(status: int, asked_wait_s: float | None = None) -> RequestError | None:
    """What a backend's status, or the code of its error event, says about the backend."""
    if status < 400:
        return None
    code, message = f"backend_{status}", f"The backend answered with status {status}."
    if status in (429, 503):
        return RequestError(
            code, status, Outcome.BUSY, message, False, Retry.ELSEWHERE, 1, asked_wait_s
        )
    if status in _MAYBE_THE_BACKENDS:
        return RequestError(code, status, Outcome.CLIENT_ERROR, message, retry=Retry.ELSEWHERE)
    if status < 500:
        return bad_request(code, message, status)
    return _timeout(code, message) if status == 504 else _fault(code, message)
