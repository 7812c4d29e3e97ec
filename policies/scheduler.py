"""Matches waiting requests to backends whenever something changes.

Nothing here awaits, so no other request can come between choosing a backend and reserving it.
"""

from collections.abc import Callable, Iterable
from random import Random
from types import MappingProxyType

from msgspec.structs import replace

from policies.backend import Backend, BackendView
from policies.base import Context, Refusal
from policies.classes import UNMATCHED
from policies.lease import Knowledge, Lease
from policies.request import Request
from policies.rules import GuardedPolicies, Rules
from policies.waiting import Ticket, WaitingLine

NO_BACKEND = Refusal("no_backend", "No backend that can serve this request is up.", status=503)
QUEUE_FULL = Refusal("queue_full", "Every backend is busy and the queue is full.")
QUEUE_TIMEOUT = Refusal("queue_timeout", "No backend came free within the queue's time limit.")


class Scheduler:
    def __init__(
        self,
        rules: Rules,
        *,
        clock: Callable[[], float],
        rng: Random,
        set_alarm: Callable[[float], None],
        on_policy_error: Callable[[str, Exception], None],
    ) -> None:
        """`set_alarm(when)` must have `on_alarm` called then, in place of any earlier alarm."""
        self.knowledge = Knowledge()
        self.waiting = WaitingLine()
        self._clock = clock
        self._rng = rng
        self._set_alarm = set_alarm
        self._alarm_at: float | None = None
        self._on_policy_error = on_policy_error
        self._backends: dict[BackendView, Backend] = {}  # longest unused first
        self.configure(rules, ())

    def configure(self, rules: Rules, backends: Iterable[Backend]) -> None:
        """Swaps the policies and the fleet. Leases, waiting requests and knowledge stay."""
        self.rules = rules
        self._policies = GuardedPolicies(rules, self._on_policy_error)
        self._backends = {backend.view: backend for backend in backends}
        shadows = {backend.shadow for backend in self._backends.values()}
        self.knowledge.prefix_index.configure(rules.prefix_index, shadows)
        tickets, self.waiting = self.waiting, WaitingLine()
        for ticket in tickets:
            ticket.request = self.classify(ticket.request)
            self.waiting.add(ticket, self._policies.rank(ticket.request))
        self.run_pass()

    def classify(self, request: Request) -> Request:
        """The request with its estimated lengths and its class."""
        request = replace(
            request,
            prompt_tokens=self.knowledge.prompt_lengths.estimate(request.model, request.prompt),
            expected_output_tokens=self.knowledge.output_lengths.expect(request),
        )
        uncached_tokens = request.prompt_tokens
        if any(candidate.looks_at_cache for candidate in self.rules.classes):
            shadows = (backend.shadow for backend in self._backends.values() if backend.is_up)
            uncached_tokens -= max((shadow.cached_tokens(request) for shadow in shadows), default=0)
        for candidate in self.rules.classes:
            if candidate.matches(
                model=request.model,
                route=request.route,
                prompt_tokens=request.prompt_tokens,
                uncached_tokens=uncached_tokens,
                output_tokens=request.expected_output_tokens,
            ):
                return replace(request, request_class=candidate)
        return replace(request, request_class=UNMATCHED)

    def submit(self, ticket: Ticket) -> None:
        """Queues a classified request. Its decision may be made before this returns."""
        ticket.queued_at = self._clock()
        self.waiting.add(ticket, self._policies.rank(ticket.request))
        self.run_pass()
        if ticket.decision is None and len(self.waiting) > self.rules.limits.max_waiting:
            shed = self.waiting.first_to_shed(ticket)
            self._decide(shed, QUEUE_FULL)
            shed.on_decision()

    def close(self, ticket: Ticket) -> None:
        """Gives up whatever the ticket still has: its place in the queue, or its lease."""
        if ticket.decision is None:
            self.waiting.remove(ticket)
            self.run_pass()
        elif isinstance(ticket.decision, Lease):
            ticket.decision.release()

    def candidates(
        self, request: Request, avoid: frozenset[Backend], only: Backend | None
    ) -> list[Backend]:
        """Where the request could run, limits aside."""
        labels = {} if only else request.request_class.backend_labels
        up = [
            backend
            for backend in self._backends.values()
            if backend.is_up
            and backend.serves(request.model)
            and (not labels or backend.has_labels(labels))
            and (only is None or backend is only)
            and backend not in avoid
        ]
        # Ejection prefers a backend's peers to it, so it never leaves a request with nowhere to go.
        now = self._clock()
        return [backend for backend in up if backend.ejected_until <= now] or up

    def on_alarm(self) -> None:
        self._alarm_at = None
        self.run_pass()

    def run_pass(self) -> None:
        if not self.waiting:
            return
        now, decided = self._clock(), []
        while self.waiting and self._expires_at(oldest := next(iter(self.waiting))) <= now:
            self._decide(oldest, QUEUE_TIMEOUT)
            decided.append(oldest)
        for ticket in self.waiting.heads():
            if decision := self._place(ticket, now):
                self._decide(ticket, decision)
                decided.append(ticket)
        if self.waiting:
            alarm_at = self._expires_at(next(iter(self.waiting)))
            if self._alarm_at is None or alarm_at < self._alarm_at:
                self._alarm_at = alarm_at
                self._set_alarm(alarm_at)
        # Last, because a callback may come straight back into the scheduler.
        for ticket in decided:
            ticket.on_decision()

    def _place(self, ticket: Ticket, now: float) -> Lease | Refusal | None:
        request, knowledge = ticket.request, self.knowledge
        views = tuple([b.view for b in self.candidates(request, ticket.avoid, ticket.only)])
        if not views:
            return NO_BACKEND
        by_class = MappingProxyType(knowledge.in_flight_by_class)
        context = Context(now, self._rng, knowledge.num_in_flight, by_class)
        admitted = self._policies.admit(request, views, context)
        if isinstance(admitted, Refusal):
            return admitted
        if isinstance(admitted, str):
            ticket.held_by = admitted
            return None
        view, reason = self._policies.choose(request, admitted, context)
        self._backends[view] = backend = self._backends.pop(view)
        return Lease(request, backend, reason, knowledge, self.run_pass)

    def _decide(self, ticket: Ticket, decision: Lease | Refusal) -> None:
        self.waiting.remove(ticket)
        ticket.decision = decision

    def _expires_at(self, ticket: Ticket) -> float:
        return ticket.queued_at + self.rules.limits.max_wait_s
