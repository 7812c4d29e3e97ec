"""Decides whether an answer that broke off is carried on by another backend."""

from typing import Protocol

from msgspec.structs import replace

from policies.api import Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.queue import Ticket
from policies.scheduler.scheduler import Scheduler
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from tracing.timeline import Break, Outcome, Timeline

# These say nothing against the request, which the backend never ran or was told to give up.
_BLAMELESS = (errors.UNREACHABLE, errors.STALE_SOCKET, errors.DRAINED)
_MAX_BLAMELESS_TRIES = 8
_RESUMABLE = (Outcome.BACKEND_ERROR, Outcome.TIMEOUT, Outcome.BUSY)


class Stream(Protocol):
    """What the driver knows of the stream."""

    def obstacle(self) -> str | None:
        """The reason why the answer cannot be continued, if one is known."""

    def can_continue_on(self, backend: Backend) -> bool: ...

    @property
    def paused_on(self) -> Backend | None:
        """The drained backend that keeps the stream open until another has carried it on."""


class Resumptions:
    """The resumptions of one request."""

    _request: Request

    def __init__(
        self,
        scheduler: Scheduler,
        timeline: Timeline,
        max_resumptions: int,
        stream: Stream,
    ) -> None:
        self._scheduler = scheduler
        self._timeline = timeline
        self._stream = stream
        self._num_left = max_resumptions
        self._num_blameless_left = _MAX_BLAMELESS_TRIES
        self._failed = frozenset[Backend]()
        self._cause: RequestError | None = None
        self._ticket: Ticket | None = None

    def note_retry(self, error: RequestError) -> None:
        """Counts a break before the first token, since the request may be what kills backends."""
        self._num_left -= error is errors.BROKEN

    def allows(self, lease: Lease, error: RequestError) -> bool:
        if self._stream.paused_on not in (None, lease.backend):
            self._failed |= {lease.backend}
            return False  # it goes back to the stream that is still open
        if error is errors.DRAINED and not self._able(lease.request):
            return False  # it is better off where it is
        return error.outcome in _RESUMABLE and self._why_not(error) is None

    def submit(self, lease: Lease, error: RequestError) -> None:
        """Notes the break, and queues the rest of the answer."""
        timeline, request, now = self._timeline, lease.request, self._scheduler.clock()
        if _is_blameless(error):
            self._num_blameless_left -= 1
        else:
            self._num_left -= 1
        if timeline.answer.token_times or not timeline.breaks:
            num_events = timeline.answer.num_events
            num_events += timeline.breaks[-1].num_events if timeline.breaks else 0
            place = num_events, len(timeline.attempts) - 1
            timeline.breaks.append(
                Break(now, lease.backend.name, error.code, *place, timeline.answer)
            )
            self._cause = error
        num_delivered = timeline.answer.num_events
        request = replace(
            request,
            model=request.model or timeline.breaks[0].answer.model,
            arrived_at=now,
            is_resumption=True,
            may_split=False,
            may_defer_until=0.0,
            stage="whole",
            prompt_tokens=request.prompt_tokens + num_delivered,
            expected_output_tokens=max(1, request.expected_output_tokens - num_delivered),
        )
        self._failed |= {lease.backend}
        able = self._able(request)
        # With no other backend left, one that failed may be well again or be back soon.
        choices = self._failed, frozenset([lease.backend])
        avoid = next((each for each in choices if able - each), frozenset())
        unable = frozenset(self._scheduler.candidates(request)) - able
        self._request, self._ticket = request, Ticket(request, avoid | unable)
        self._scheduler.submit(self._ticket)

    def take_ticket(self) -> Ticket | None:
        """The ticket for the last break, or else for the way back to a stream that is open."""
        ticket, self._ticket = self._ticket, None
        if ticket is None and (backend := self._stream.paused_on):
            ticket = Ticket(
                self._request, decision=self._scheduler.take_back(self._request, backend)
            )
        return ticket

    def _able(self, request: Request) -> frozenset[Backend]:
        return frozenset(filter(self._stream.can_continue_on, self._scheduler.candidates(request)))

    def give_up(self, error: RequestError, was_routed: bool) -> RequestError:
        """Notes why the answer ends here, and returns the error that the client is to get."""
        if error.is_interruption or error is errors.CLIENT_STALLED:
            return error
        if not was_routed:
            self._timeline.not_resumed = "no_backend"
        else:
            self._timeline.not_resumed = self._why_not(error) or "refused"
        is_own_break = was_routed and self._timeline.answer.token_times
        return error if is_own_break else self._cause or error

    def _why_not(self, error: RequestError) -> str | None:
        num_left = self._num_blameless_left if _is_blameless(error) else self._num_left
        is_over_limit = num_left <= 0 and error is not errors.NOT_CONTINUED
        return "limit" if is_over_limit else self._stream.obstacle()


def _is_blameless(error: RequestError) -> bool:
    return error in _BLAMELESS or error.outcome is Outcome.BUSY
