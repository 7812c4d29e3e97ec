"""Decides whether a failed call counts against its backend, or was the request's own fault."""

from collections.abc import Callable

from backends.health import Health
from policies.scheduler.backend import Backend
from proxy.protocol.errors import RequestError, Retry
from tracing.timeline import Outcome


class Blame:
    """The failures of one request.

    A status that a request could have brought on itself counts only once another backend has
    taken the same request. A client therefore cannot push a backend out with bad requests.
    """

    def __init__(self, health_of: Callable[[Backend], Health]) -> None:
        self._health_of = health_of
        self._suspects: list[tuple[Health, RequestError]] = []

    def note_failure(self, backend: Backend, error: RequestError, has_alternative: bool) -> None:
        """Notes a failed call. `has_alternative` says whether its model has another backend."""
        health, is_busy = self._health_of(backend), error.outcome is Outcome.BUSY
        if error.is_fault or is_busy:
            health.request_refused(error.asked_wait_s)
        is_unproved = error.is_reply and error.retry is Retry.ELSEWHERE and not is_busy
        if is_unproved and (has_alternative or self._suspects):
            self._suspects.append((health, error))
        elif error.is_fault:
            health.request_faulted(error.code)

    def note_acceptance(self, backend: Backend) -> None:
        """Notes that a backend has begun to answer, which proves the others wrong."""
        self._health_of(backend).request_accepted()
        while self._suspects:
            health, error = self._suspects.pop()
            if error.is_fault:
                health.request_faulted(error.code)
            else:
                health.request_refused(None)
