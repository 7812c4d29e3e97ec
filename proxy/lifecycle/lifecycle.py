"""One request's way: classify, admit, wait, route, relay, record.

Wherever time has to pass, the lifecycle returns a step to its driver. The driver carries the step
out, and passes its result to `advance`: None if it went well, and else the error.
"""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from backends.health import Health
from policies.api import Pending, Refusal, Request
from policies.api.classes import UNMATCHED
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, SplitLeases, Usage
from policies.scheduler.queue import Ticket
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.verdicts import Verdict
from proxy.lifecycle import fallbacks, notes
from proxy.lifecycle.blame import Blame
from proxy.lifecycle.resumptions import Resumptions
from proxy.lifecycle.retries import Retries, RetryBudget
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from tracing.timeline import Answer, Attempt, Timeline, UpstreamCall


class Idle(Enum):
    """The step in which the driver does nothing until the lifecycle calls `wake`."""

    UNTIL_WOKEN = auto()


class Call(Struct, frozen=True):
    """The step in which the driver sends the request to a backend, and takes its reply."""

    lease: Lease
    record: UpstreamCall
    decoder: Backend | None = None
    """For a prefill, the backend that is to take the request over."""


Step = Idle | Call
_Steps = Generator[Step, RequestError | None, RequestError | None]


class Shared(NamedTuple):
    """What the lifecycles of all requests work with."""

    scheduler: Scheduler
    retry_budget: RetryBudget
    health_of: Callable[[Backend], Health]


def preview(
    scheduler: Scheduler, request: Request, only: Backend | None
) -> tuple[Request, Verdict]:
    """The request as it would be classified, and what its first try would get. Nothing changes."""
    rng_state = scheduler.rng.getstate()
    request = fallbacks.first_usable(scheduler, scheduler.classify(request))
    verdict = scheduler.consider(Ticket(request, only=only))
    scheduler.rng.setstate(rng_state)
    return request, verdict


class Lifecycle:
    def __init__(self, shared: Shared, timeline: Timeline, wake: Callable[[], None]) -> None:
        self.timeline = timeline
        self.request: Request | None = None
        """The request, once it has been classified."""
        self.error: RequestError | None = None
        """How the steps ended, once `is_done`."""
        self.is_done = False
        self.resumptions: Resumptions | None = None
        """Set by a driver that can carry a broken stream on, before it calls `begin`."""
        self._scheduler, self._budget, self._health_of = shared
        self._clock = shared.scheduler.clock
        self._wake = wake
        self._rules = shared.scheduler.rules
        self._blame = Blame(self._health_of)
        self._steps: _Steps | None = None
        self._lease: Lease | None = None
        self._has_replied = self._is_cut_short = False

    # What a driver calls.

    def begin(self, request: Request, only: Backend | None = None) -> Step | None:
        """The first step, or None if there is none. `only` holds state that the request needs."""
        self._retries = Retries(self._scheduler, self._budget, self._health_of, only)
        self._steps = self._run(request, only)
        return self.advance(None)

    def advance(self, result: RequestError | None) -> Step | None:
        """The next step, or None after the last."""
        assert self._steps is not None
        try:
            return self._steps.send(result)
        except StopIteration as stop:
            self.error, self.is_done = stop.value, True
            return None
        except Exception:
            self.error, self.is_done = errors.PROXY_ERROR, True
            raise

    def note_reply_started(self) -> None:
        """Notes that the client has had part of a reply, which can only be resumed from now on."""
        self._has_replied = True

    def note_first_token(self) -> None:
        if self._lease and not self._lease.ending:
            self._blame.note_acceptance(self._lease.backend)
            self._lease.mark_first_token(self.timeline.answer.token_times)

    def will_retry(self, error: RequestError) -> bool:
        """Whether the request would be tried again if the present call ended with that error."""
        if self._is_cut_short or self._lease is None:
            return False
        if self._has_replied:
            return self.resumptions is not None and self.resumptions.allows(self._lease, error)
        return self._retries.avoid_after(error) is not None or bool(self._fallback_after(error))

    def end(self, error: RequestError | None, status: int | None) -> None:
        """Completes the timeline. A step that is still under way gets `error` as its result."""
        if self._steps and not self.is_done:
            self._is_cut_short = True
            self.advance(error)
        notes.note_end(self.timeline, error, status, self._clock())
        if self.request and self._scheduler.policies.finish_hooks:
            self._scheduler.finish(self.request, notes.result_of(self.timeline, self.request))

    # The steps.

    def _run(self, request: Request, only: Backend | None) -> _Steps:
        self.request = fallbacks.first_usable(self._scheduler, self._scheduler.classify(request))
        notes.note_class(self.timeline, self.request)
        if error := (yield from self._admit(self.request)):
            return error
        ticket = Ticket(self.request, only=only)
        while True:
            try:
                error = (yield from self._wait(ticket)) or (yield from self._relay(ticket))
            finally:
                self._scheduler.close(ticket)
            if error and self._has_replied and self.resumptions:
                if self._is_cut_short or not (resumption := self.resumptions.take_ticket()):
                    return self.resumptions.give_up(error, was_routed=self._lease is not None)
                ticket = resumption
                continue
            if error is None or not (following := self._next_try(error, only)):
                return error
            ticket = following

    def _next_try(self, error: RequestError, only: Backend | None) -> Ticket | None:
        """The ticket for a retry on another backend, or else for the next model of an alias."""
        if self._is_cut_short or self._has_replied or self.request is None:
            return None
        if self.resumptions:
            self.resumptions.note_retry(error)
        fallback = self._fallback_after(error)
        avoid = self._retries.avoid_after(error) if self._lease else None
        # With a model to fall back on, it does not wait for a backend to come back.
        if avoid is not None and (not fallback or self._scheduler.candidates(self.request, avoid)):
            return Ticket(replace(self.request, may_split=False), self._retries.claim(error), only)
        if fallback:
            self._retries = Retries(self._scheduler, self._budget, self._health_of, only)
            notes.note_class(self.timeline, fallback)
        return Ticket(fallback) if fallback else None

    def _fallback_after(self, error: RequestError) -> Request | None:
        return self.request and fallbacks.after_error(self._scheduler, self.request, error)

    def _admit(self, request: Request) -> _Steps:
        scheduler = self._scheduler
        policies = scheduler.policies
        for named in policies.arrival_hooks:
            while verdict := policies.on_arrival(named, request, scheduler.context()):
                if not isinstance(verdict, Pending):
                    return errors.from_refusal(verdict)
                verdict.on_resolved = self._wake
                if error := (yield Idle.UNTIL_WOKEN):
                    return error
        return None

    def _wait(self, ticket: Ticket) -> _Steps:
        """Waits until the scheduler has routed the request, or has refused it."""
        timeline, error, self._lease = self.timeline, None, None
        queued_at = self._clock() if timeline.attempts else timeline.arrived_at
        timeline.attempts.append(Attempt(queued_at))
        if len(timeline.attempts) > 1:
            timeline.answer = Answer()
        is_stale = self._rules is not self._scheduler.rules
        if not ticket.is_resumption:  # which is in the queue already
            self._scheduler.submit(ticket, self._rules if is_stale else None)
        if ticket.decision is None:
            ticket.on_decision = self._wake
            error = yield Idle.UNTIL_WOKEN
        self.request, self._rules = ticket.request, self._scheduler.rules
        notes.note_decision(timeline, ticket, self._clock())
        if (is_stale or ticket.on_decision) and not ticket.is_resumption:
            notes.note_class(timeline, ticket.request)  # a reload may have changed it
        if error is None and isinstance(ticket.decision, Refusal):
            return errors.from_refusal(ticket.decision)
        return error

    def _relay(self, ticket: Ticket) -> _Steps:
        if isinstance(ticket.decision, SplitLeases):
            return (yield from self._disaggregate(*ticket.decision))
        assert isinstance(ticket.decision, Lease)
        return (yield from self._answer(ticket.decision))

    def _disaggregate(self, prefill: Lease, decode: Lease) -> _Steps:
        if error := (yield from self._call(prefill, decode.backend)):
            return error
        health = self._health_of(prefill.backend)  # a reload may drop it once its lease has ended
        prefill.mark_first_token({})
        prefill.finish()
        decode.hand_over()
        error = yield from self._answer(decode)
        # A prefill is only as good as its hand-over, so a backend that always fails it is ejected.
        if error is None:
            health.request_succeeded()
        elif error.is_fault and self._is_from_handover(decode, error):
            health.request_faulted("a failed transfer")
        return error

    def _answer(self, lease: Lease) -> _Steps:
        """Makes the call whose reply goes to the client."""
        timeline, error = self.timeline, (yield from self._call(lease))
        timeline.neighbours = lease.backend.batch.some_streams()
        if error is None:
            if timeline.operation:  # a frozen engine still tokenises
                self._health_of(lease.backend).request_succeeded()
                self._budget.note_success()
            if lease.token_times is None:
                self._blame.note_acceptance(lease.backend)
            answer, handover = timeline.answer, timeline.handover
            transfer_s = handover.transfer_ms / 1000 if handover else None
            lease.finish(
                Usage(answer.prompt_tokens, answer.num_tokens, answer.cached_tokens, transfer_s)
            )
        return error

    def _call(self, lease: Lease, decoder: Backend | None = None) -> _Steps:
        self._lease = lease
        self._retries.note_call(lease)
        record = notes.start_call(self.timeline, lease, self._clock())
        error = yield Call(lease, record, decoder)
        record.ended_at, record.error = self._clock(), error.code if error else None
        if error and not error.is_interruption:
            # Health hears first, so that the freed place is not given to a backend just ejected.
            if not self._is_from_handover(lease, error):
                has_alternative = lease.token_times is None and self._has_peer(lease)
                self._blame.note_failure(lease.backend, error, has_alternative)
            if self.resumptions and self._has_replied and self.will_retry(error):
                self.resumptions.submit(lease, error)  # or new work would take the freed place
            lease.fail()
        return error

    def _has_peer(self, lease: Lease) -> bool:
        """Whether another backend serves the model, even if this request may not try it."""
        anywhere = replace(lease.request, request_class=UNMATCHED)
        return bool(self._scheduler.candidates(anywhere, frozenset([lease.backend])))

    def _is_from_handover(self, lease: Lease, error: RequestError) -> bool:
        return not self._has_replied and error.is_from_handover(lease.request)
