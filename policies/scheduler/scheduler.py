"""Matches waiting requests to backends whenever something changes.

Nothing here awaits, so no other request can come between choosing a backend and reserving it.
"""

from collections.abc import Callable, Iterable, Mapping
from random import Random
from types import MappingProxyType
from typing import TypeVar

from msgspec.structs import replace

from policies.api.classes import UNMATCHED, RequestClass
from policies.api.policy import Choice, Context, Refusal
from policies.api.request import Request
from policies.builtin.rate_limit import RateLimit
from policies.kv_cache.precise import share_memory
from policies.scheduler.accounts import Reservation
from policies.scheduler.backend import Backend, BackendView
from policies.scheduler.decode_lease import DecodeLease, SplitLeases
from policies.scheduler.knowledge import Knowledge
from policies.scheduler.lease import Lease, Ledger
from policies.scheduler.placement import Pause, Permits, Placement, Split, Verdict
from policies.scheduler.queue import Queue, Ticket
from policies.scheduler.rules import GuardedPolicies, Rules

L = TypeVar("L", bound=Lease)

NO_BACKEND = Refusal("no_backend", "No backend that can serve this request is up.", status=503)
QUEUE_FULL = Refusal("queue_full", "Every backend is busy and the queue is full.")
QUEUE_TIMEOUT = Refusal("queue_timeout", "No backend came free within the queue's time limit.")

# A held request is priced again and again, so their number bounds the scheduler's CPU.
_MAX_HELD = 64


class Scheduler:
    def __init__(
        self,
        rules: Rules,
        *,
        clock: Callable[[], float],
        rng: Random,
        set_timer: Callable[[float], None],
        on_policy_error: Callable[[str, Exception], None],
    ) -> None:
        """`set_alarm(when)` must have `on_timer` called then, in place of any earlier alarm."""
        self.knowledge = Knowledge()
        self.ledger = Ledger(self.knowledge, clock, self.run_pass)
        self.permits: Permits | None = None
        """Takes effect at the next `configure`."""
        self.on_hold: Callable[[], None] = lambda: None
        self.remote_held_prefill_s: Mapping[BackendView, float] = {}
        self.waiting = Queue()
        self._clock = clock
        self._rng = rng
        self._set_timer = set_timer
        self._timer_at: float | None = None
        self._expects_backend_until = 0.0
        self._on_policy_error = on_policy_error
        self._backends: dict[BackendView, Backend] = {}  # longest unused first
        self.configure(rules, ())

    def configure(self, rules: Rules, backends: Iterable[Backend]) -> None:
        """Swaps the policies and the fleet. Leases, waiting requests and knowledge stay."""
        self.rules = rules
        self._policies = GuardedPolicies(rules, self._on_policy_error)
        before, self._backends = self._backends, {backend.view: backend for backend in backends}
        if any(backend.is_up and view not in self._backends for view, backend in before.items()):
            self.note_loss()
        admission = (named.policy for named in rules.admission)
        self._rate_limit = next((each for each in admission if isinstance(each, RateLimit)), None)
        for backend in self._backends.values():
            backend.join(self.knowledge)
        has_pools = any(backend.role != "both" for backend in self._backends.values())
        self._placement = Placement(self._policies, has_pools, self.permits)
        caches = {backend.approximate for backend in self._backends.values()}
        self.knowledge.prefix_index.configure(rules.prefix_index, caches)
        share_memory(rules.prefix_index, [b.precise for b in self._backends.values() if b.precise])
        tickets, self.waiting = self.waiting, Queue()
        for ticket in tickets:
            ticket.request = self.classify(ticket.request)
            self._enqueue(ticket)
        self.run_pass()

    def classify(self, request: Request) -> Request:
        """The request with its estimated lengths and its class."""
        prompt_tokens = self.knowledge.prompt_lengths.estimate(request.model, request.prompt)
        if request.tokenized:
            prompt_tokens = request.tokenized.num_tokens or prompt_tokens
        output_tokens = self.knowledge.output_lengths.expect(request)
        request = replace(
            request, prompt_tokens=prompt_tokens, expected_output_tokens=output_tokens
        )
        found = self._find_class(request)
        return replace(request, request_class=found, targets=found.targets(prompt_tokens))

    def reserve(self, request: Request) -> Reservation | Refusal | None:
        """Once for each classified request, against its tenant's rate limit if there is one."""
        if self._rate_limit is None:
            return None
        accounts = self.knowledge.accounts
        return self._rate_limit.reserve(
            request, accounts.of(request), accounts.share, self._clock()
        )

    def submit(self, ticket: Ticket) -> None:
        """Queues a classified request. Its decision may be made before this returns."""
        ticket.queued_at = now = self._clock()
        self.knowledge.accounts.note_arrival(ticket.request)
        if self.waiting:
            self._enqueue(ticket)
            self.run_pass()
        elif decision := self._place(ticket, now):  # the usual case, which needs no place in line
            ticket.decision = decision
            ticket.on_decision()
            return
        else:
            self._enqueue(ticket)
            self._renew_timer(now)
        waiting = self.waiting
        is_blocked = ticket.decision is None and ticket not in waiting.held_until
        if is_blocked and len(waiting) - len(waiting.held_until) > self.rules.limits.max_waiting:
            shed = self.waiting.first_to_shed(ticket)
            self._decide(shed, QUEUE_FULL)
            shed.on_decision()

    def close(self, ticket: Ticket) -> None:
        """Gives up whatever the ticket still has: its place in the queue, or its lease."""
        if ticket.decision is None:
            self.waiting.remove(ticket)
            self.run_pass()
        elif not isinstance(ticket.decision, Refusal):
            ticket.decision.release()

    def candidates(
        self, request: Request, avoid: frozenset[Backend] = frozenset(), only: Backend | None = None
    ) -> list[Backend]:
        """Where the request could run, limits aside."""
        labels = {} if only else request.request_class.backend_labels
        return [
            backend
            for backend in self._backends.values()
            if backend.is_up
            and (backend is only if only else not backend.is_draining)
            and backend.serves(request.model)
            and (not labels or backend.has_labels(labels))
            and backend not in avoid
        ]

    def consider(
        self, request: Request, avoid: frozenset[Backend] = frozenset(), only: Backend | None = None
    ) -> Verdict:
        """What would become of it now, or what it would wait for. Nothing is reserved."""
        now, knowledge = self._clock(), self.knowledge
        if not (able := self.candidates(request, avoid, only)):
            return NO_BACKEND.code if now < self._expects_backend_until else NO_BACKEND
        context = Context(
            now,
            self._rng,
            knowledge.num_in_flight,
            MappingProxyType(knowledge.in_flight_by_class),
            [each.request for each in self.waiting.held_until],
            self.held_prefill_s(self.remote_held_prefill_s),
            knowledge.long_prefills.busy_backends(now) / len(self._backends),
        )
        return self._placement.consider(request, able, context)

    def held_prefill_s(self, plus: Mapping[BackendView, float]) -> dict[BackendView, float]:
        """By the backend that each held request is waiting for."""
        totals = dict(plus)
        for ticket in self.waiting.held_until:
            if ticket.held_for:
                view, prefill_s = ticket.held_for
                totals[view] = totals.get(view, 0.0) + prefill_s
        return totals

    def note_loss(self) -> None:
        """A backend has just gone. In a rollout another is about to come, so requests wait."""
        self._expects_backend_until = self._clock() + self.rules.limits.no_backend_wait_s

    def on_timer(self) -> None:
        self._timer_at = None
        self.run_pass()

    def run_pass(self) -> None:
        if not self.waiting:
            return
        now, decided = self._clock(), []
        self.waiting.end_holds(now)
        for ticket in self.waiting.heads(self._turn):
            if decision := self._place(ticket, now):
                self._decide(ticket, decision)
                decided.append(ticket)
        while self.waiting and self._expires_at(oldest := next(iter(self.waiting))) <= now:
            self._decide(oldest, QUEUE_TIMEOUT)
            decided.append(oldest)
        if self.waiting:
            self._renew_timer(now)
        # Last, because a callback may come straight back into the scheduler.
        for ticket in decided:
            ticket.on_decision()

    def _place(self, ticket: Ticket, now: float) -> Lease | SplitLeases | Refusal | None:
        verdict = self.consider(ticket.request, ticket.avoid, ticket.only)
        if isinstance(verdict, str):
            ticket.held_by = verdict
            return None
        if isinstance(verdict, Pause):
            if self._hold(ticket, verdict, now):
                return None
            verdict = verdict.otherwise
        if isinstance(verdict, Refusal):
            return verdict
        if isinstance(verdict, Split):
            decode = self._lease(DecodeLease, verdict.decode, verdict.decode_choice)
            return SplitLeases(self._lease(Lease, verdict.prefill, verdict.prefill_choice), decode)
        return self._lease(Lease, ticket.request, verdict)

    def _lease(self, kind: type[L], request: Request, choice: Choice) -> L:
        self._backends[choice.backend] = backend = self._backends.pop(choice.backend)
        return kind(request, backend, choice.reason, self.ledger)

    def _hold(self, ticket: Ticket, hold: Pause, now: float) -> bool:
        """Never so that the queue's limits would then refuse it."""
        has_room = len(self.waiting.held_until) < min(_MAX_HELD, self.rules.limits.max_waiting)
        if not has_room or now + hold.for_s >= self._expires_at(ticket):
            return False
        ticket.held_by, ticket.held_for = hold.reason, None
        if isinstance(choice := hold.otherwise, Choice):
            forecast = choice.backend.forecast(ticket.request, now)
            ticket.held_for = (choice.backend, forecast.prefill_s) if forecast else None
        self._enqueue(ticket)
        self.waiting.hold(ticket, now + hold.for_s)
        self.on_hold()
        return True

    def _find_class(self, request: Request) -> RequestClass:
        uncached_tokens = request.prompt_tokens
        if any(candidate.looks_at_cache for candidate in self.rules.classes):
            up = (backend for backend in self._backends.values() if backend.is_up)
            uncached_tokens -= max((backend.cached_tokens(request) for backend in up), default=0)
        for candidate in self.rules.classes:
            if candidate.matches(
                model=request.model,
                route=request.route,
                prompt_tokens=request.prompt_tokens,
                uncached_tokens=uncached_tokens,
                output_tokens=request.expected_output_tokens,
            ):
                return candidate
        return UNMATCHED

    def _turn(self, request: Request) -> tuple[float, ...]:
        return self._policies.turn(request, self.knowledge.accounts.of(request).service)

    def _enqueue(self, ticket: Ticket) -> None:
        if ticket not in self.waiting:
            self.waiting.add(ticket, self._policies.rank(ticket.request))

    def _renew_timer(self, now: float) -> None:
        expires_at = self._expires_at(next(iter(self.waiting)))
        timer_at = min([expires_at, *self.waiting.held_until.values()])
        if now < self._expects_backend_until:
            timer_at = min(timer_at, self._expects_backend_until)
        if self._timer_at is None or timer_at < self._timer_at:
            self._timer_at = timer_at
            self._set_timer(timer_at)

    def _decide(self, ticket: Ticket, decision: Lease | SplitLeases | Refusal) -> None:
        self.waiting.remove(ticket)
        ticket.decision = decision

    def _expires_at(self, ticket: Ticket) -> float:
        return ticket.queued_at + self.rules.limits.max_wait_s
