"""One request's way: classify, admit, wait, route, relay, record.

Wherever time has to pass, the lifecycle returns a step to its driver. The driver carries the step
out, and passes its result to `advance`: None if it went well, and else the error.
"""

from collections.abc import Callable, Generator
from enum import Enum, auto
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from backends.health import Health
from policies.api import Refusal, Request, Result
from policies.api.classes import UNMATCHED
from policies.api.prompt import BLOCK_BYTES, Prompt
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, ReportedUsage, SplitLeases
from policies.scheduler.waits import Ticket
from proxy.lifecycle.attempts import (
    FailedAttempt,
    GiveUp,
    NextAttempt,
    ResumableStream,
    Shared,
    after_failure,
)
from proxy.lifecycle.fallbacks import first_usable
from proxy.protocol import errors
from proxy.protocol.errors import RequestError, Retry
from tracing.figures import record_of
from tracing.judge import tokens_of
from tracing.timeline import Answer, Attempt, Break, Outcome, Timeline, UpstreamCall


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


class Lifecycle:
    request: Request | None = None
    """The request, once it has been classified."""
    error: RequestError | None = None
    """How the steps ended, once `is_done`."""
    is_done = False
    has_replied = False
    """The driver sets this once the client has part of a reply, which can then only be resumed."""
    stream: ResumableStream | None = None
    """A driver that can carry a broken stream on sets this."""
    _steps: _Steps | None = None
    _lease: Lease | None = None
    _only: Backend | None = None
    _failures: tuple[FailedAttempt, ...] = ()
    _suspects: tuple[tuple[Health, RequestError], ...] = ()
    """The failed calls that the request could have brought on itself."""
    _is_cut_short = False

    def __init__(self, shared: Shared, timeline: Timeline, wake: Callable[[], None]) -> None:
        self.timeline = timeline
        self._shared = shared
        self._scheduler, self._budget, self._health_of = shared
        self._clock, self._rules = shared.scheduler.clock, shared.scheduler.rules
        self._wake = wake

    # What a driver calls.

    def begin(self, request: Request, only: Backend | None = None) -> Step | None:
        """The first step, or None if there is none. `only` holds state that the request needs."""
        self._steps, self._only = self._run(request), only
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

    def note_first_token(self) -> None:
        if self._lease and not self._lease.ending:
            self._note_acceptance(self._lease.backend)
            self._lease.mark_first_token(self.timeline.answer.token_times)

    def can_move(self) -> bool:
        """Whether another backend could take the request over from one that is being drained."""
        failures = *self._failures, self._failure(errors.DRAINED)
        assert self.request
        following = after_failure(failures, self.request, self._only, self.stream, self._shared)
        return isinstance(following, NextAttempt) and not following.stays_on

    def end(self, error: RequestError | None, status: int | None) -> None:
        """Completes the timeline. A step that is still under way gets `error` as its result.

        `status` is the one that the client has been sent, if any.
        """
        if self._steps and not self.is_done:
            self._is_cut_short = True
            self.advance(error)
        timeline, self.stream = self.timeline, None  # the stream refers back to this object
        timeline.ended_at, timeline.status = self._clock(), status
        if timeline.breaks:
            timeline.answer = timeline.whole_answer()
        if error:
            timeline.outcome, timeline.error = error.outcome, error.code
            timeline.status = status or error.status
            if call := timeline.last_call:
                call.error = error.code
        if self.request and self._scheduler.policies.finish_hooks:
            self._scheduler.finish(self.request, _result_of(timeline, self.request))

    # The steps.

    def _run(self, request: Request) -> _Steps:
        scheduler, timeline = self._scheduler, self.timeline
        request = scheduler.classify(request)
        request = first_usable(scheduler, request) if request.fallbacks else request
        ticket = Ticket(
            request, self._rules, only=self._only, hooks=scheduler.policies.arrival_hooks
        )
        self._note_class(request)
        timeline.attempts.append(Attempt(timeline.arrived_at))
        scheduler.submit(ticket)
        while True:
            try:
                if (error := (yield from self._attempt(ticket))) is None:
                    return None
                following = self._after(ticket, error)
                if isinstance(following, Ticket) and following.request.is_resumption:
                    self._submit(following)  # first, or new work would take the freed place
                if self._lease and not error.is_interruption:
                    self._lease.fail()
            finally:
                scheduler.close(ticket)
            if isinstance(following, RequestError):
                return following
            if not (ticket := following).request.is_resumption:
                self._submit(ticket)

    def _submit(self, ticket: Ticket) -> None:
        self.timeline.attempts.append(Attempt(self._clock()))
        self.timeline.answer = Answer()
        if ticket.decision is None:
            self._scheduler.submit(ticket)

    def _attempt(self, ticket: Ticket) -> _Steps:
        """Waits for the scheduler's decision, and makes the calls that it allows."""
        timeline, error, self._lease = self.timeline, None, None
        if ticket.decision is None:
            ticket.on_decision = self._wake
            error = yield Idle.UNTIL_WOKEN
        self._rules, attempt, decision = ticket.rules, timeline.attempts[-1], ticket.decision
        if ticket.request is not self.request and not ticket.request.is_resumption:
            self._note_class(ticket.request)  # a reload or a fallback has changed it
        attempt.decided_at = self._clock()
        if wait := ticket.wait:
            attempt.held_by, attempt.hold_reason = wait.held_by, wait.detail
        if ticket.first_deferred_at is not None:
            timeline.room_wait_ms += (attempt.decided_at - ticket.first_deferred_at) * 1000
        if error or decision is None:
            return error or errors.CLIENT_LEFT
        if isinstance(decision, Refusal):
            return errors.from_refusal(decision)
        if isinstance(decision, SplitLeases):
            return (yield from self._disaggregate(*decision))
        return (yield from self._call(decision))

    def _disaggregate(self, prefill: Lease, decode: Lease) -> _Steps:
        if error := (yield from self._call(prefill, decode.backend)):
            return error
        health = self._health_of(prefill.backend)  # a reload may drop it once its lease has ended
        prefill.mark_first_token({})
        prefill.finish()
        decode.hand_over()
        error = yield from self._call(decode)
        # A prefill is only as good as its hand-over, so a backend that always fails it is ejected.
        if error is None:
            health.request_succeeded()
        elif error.is_fault and not self.has_replied and error.is_from_handover(decode.request):
            health.request_faulted("a failed transfer")
        return error

    def _call(self, lease: Lease, decoder: Backend | None = None) -> _Steps:
        timeline, backend, self._lease = self.timeline, lease.backend, lease
        call = UpstreamCall(
            backend.name, lease.reason, self._clock(), lease.request.stage, backend.rank
        )
        call.is_hosted, call.public_name = backend.is_hosted, backend.public_name
        timeline.attempts[-1].calls.append(call)
        error = yield Call(lease, call, decoder)
        lease.begin()
        call.ended_at, call.error = self._clock(), error.code if error else None
        call.reason, call.predicted_cached_tokens = lease.reason, lease.cached_tokens
        if lease.forecast and not timeline.breaks:
            waited_s = call.dispatched_at - timeline.arrived_at
            call.predicted_ttft_ms = (waited_s + lease.forecast.ttft_s) * 1000
        if lease.token_times:
            timeline.neighbours = backend.batch.some_streams()
        if error:
            self._note_fault(lease, error)
        elif not decoder:
            self._finish(lease)
        return error

    def _finish(self, lease: Lease) -> None:
        timeline, answer = self.timeline, self.timeline.answer
        if timeline.operation:  # a frozen engine still tokenises
            self._health_of(lease.backend).request_succeeded()
            self._budget.add(self._budget.limits.retry_share)
        if lease.token_times is None:
            self._note_acceptance(lease.backend)
        handover = timeline.handover() if lease.request.stage == "decode" else None
        transfer_s = handover.transfer_ms / 1000 if handover else None
        usage = answer.prompt_tokens, answer.num_tokens, answer.cached_tokens, transfer_s
        lease.finish(ReportedUsage(*usage))

    # What follows a failure.

    def _failure(self, error: RequestError) -> FailedAttempt:
        assert self.request
        lease, answer = self._lease, self.timeline.answer
        request = lease.request if lease else self.request
        if self.has_replied:  # only the backend that began the answer knows a model with no name
            request = replace(request, model=request.model or answer.model)
        backend = lease.backend if lease else None
        return FailedAttempt(request, backend, error, self.has_replied, answer.num_events)

    def _after(self, ticket: Ticket, error: RequestError) -> Ticket | RequestError:
        """The ticket for the next attempt, or the error that the client is to get."""
        if self._is_cut_short or ticket.hooks:
            return error
        assert self.request
        self._failures += (self._failure(error),)
        following = after_failure(
            self._failures, self.request, self._only, self.stream, self._shared
        )
        if isinstance(following, GiveUp):
            self.timeline.not_resumed = following.not_resumed
            return following.error
        request, avoid, costs_a_retry, stays_on = following
        self._budget.add(-costs_a_retry)
        if not request.is_resumption:
            return Ticket(request, self._rules, avoid, self._only)
        self._note_break(error)
        lease = self._scheduler.take_back(request, stays_on) if stays_on else None
        return Ticket(request, self._rules, avoid, decision=lease)

    def _note_break(self, error: RequestError) -> None:
        timeline, breaks = self.timeline, self.timeline.breaks
        if self._lease and (timeline.answer.token_times or not breaks):
            num_events = timeline.answer.num_events + (breaks[-1].num_events if breaks else 0)
            place = num_events, len(timeline.attempts) - 1
            name = self._lease.backend.name
            breaks.append(Break(self._clock(), name, error.code, *place, timeline.answer))

    def _note_fault(self, lease: Lease, error: RequestError) -> None:
        """Tells the backend's health of a failed call.

        A status that the request could have brought on itself counts only once another backend
        has taken the same request. A client therefore cannot push a backend out with bad requests.
        """
        if error.is_interruption or (
            not self.has_replied and error.is_from_handover(lease.request)
        ):
            return
        health, is_busy = self._health_of(lease.backend), error.outcome is Outcome.BUSY
        if error.is_fault or is_busy:
            health.request_refused(error.asked_wait_s)
        anywhere = replace(lease.request, request_class=UNMATCHED)
        others = self._scheduler.candidates(anywhere, frozenset([lease.backend]))
        is_unproved = error.is_reply and error.retry is Retry.ELSEWHERE and not is_busy
        if is_unproved and (self._suspects or (others and lease.token_times is None)):
            self._suspects += ((health, error),)
        elif error.is_fault:
            health.request_faulted(error.code)

    def _note_acceptance(self, backend: Backend) -> None:
        """Notes that a backend has begun to answer, which proves the others wrong."""
        self._health_of(backend).request_accepted()
        suspects, self._suspects = self._suspects, ()
        for health, error in suspects:
            if error.is_fault:
                health.request_faulted(error.code)
            else:
                health.request_refused(None)

    def _note_class(self, request: Request) -> None:
        timeline, self.request, prompt = self.timeline, request, request.prompt
        timeline.class_name = request.request_class.name
        if request.alias:
            timeline.model, timeline.alias = request.model, request.alias
        if session := request.session:
            timeline.session, timeline.turn = session.id, session.turn
        is_empty = not prompt.text_bytes and prompt.is_plain_text
        timeline.estimated_prompt_tokens = 0 if is_empty else request.prompt_tokens
        timeline.prefix = partial(_prefix_of, prompt, request.prompt_tokens)
        timeline.expected_output_tokens = request.expected_output_tokens
        timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = request.targets


def _result_of(timeline: Timeline, request: Request) -> Result:
    record = record_of(timeline)
    used_tokens = (tokens := tokens_of(record)).prompt + tokens.output
    if used_tokens and record.outcome is Outcome.CLIENT_LEFT and not record.streamed:
        used_tokens = request.expected_tokens  # or leaving just before the end would be free
    return Result(
        outcome=record.outcome.value,
        error=record.error,
        backend=timeline.last_call.backend if timeline.last_call else None,
        is_good=record.good,
        used_tokens=used_tokens,
        prompt_tokens=timeline.answer.prompt_tokens,
        cached_tokens=record.cached_tokens,
        output_tokens=record.output_tokens,
        queue_ms=record.queue_ms,
        ttft_ms=record.ttft_ms,
        tpot_ms=record.tpot_ms,
        total_ms=record.ended_ms,
    )


def _prefix_of(prompt: Prompt, prompt_tokens: int) -> tuple[list[int], list[int]]:
    sizes = BLOCK_BYTES[: len(prompt.blocks)]
    return list(prompt.blocks), [round(size * prompt_tokens / prompt.key_bytes) for size in sizes]
