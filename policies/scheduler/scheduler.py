"""Matches waiting requests to backends whenever something changes.

Nothing here awaits, so no other request can come between choosing a backend and reserving it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from random import Random
from types import MappingProxyType

from msgspec.structs import replace

from policies.api import BackendView, Choice, Context, Forecast, Refusal, Request, Result
from policies.kv_cache.precise import share_memory
from policies.scheduler.accounts import Accounts
from policies.scheduler.backend import Backend
from policies.scheduler.guarded import GuardedPolicies
from policies.scheduler.knowledge import Knowledge
from policies.scheduler.lease import InFlight, Lease, LeaseObserver, Ledger, SplitLeases
from policies.scheduler.observers import observers_for
from policies.scheduler.outages import Outages, sharing_backlog
from policies.scheduler.peers import Peers
from policies.scheduler.placement import Placement
from policies.scheduler.priorities import Priorities
from policies.scheduler.queue import Decision, Queue, Ticket
from policies.scheduler.residency import Residency
from policies.scheduler.rules import Rules
from policies.scheduler.verdicts import (
    CACHE_ROOM,
    NO_BACKEND,
    QUEUE_FULL,
    QUEUE_TIMEOUT,
    WAIT_FOR_BACKEND,
    WAIT_FOR_MORE_BACKENDS,
    WAIT_FOR_SLOT,
    Pause,
    Split,
    Verdict,
    Wait,
)

# A held request is priced again and again, so their number bounds the scheduler's CPU.
_MAX_HELD = 64
# After this many a pass goes on from a timer, so that running streams get their turn.
_MAX_OFFERS_PER_PASS = 64
_SWEEP_INTERVAL_S = 0.01
# All deferred requests are asked about together, and with many of them less often.
_MAX_DEFERRED = 2000
_LOOK_INTERVAL_S = 0.5
_DEFERRED_OFFERS_PER_S = 500


class Scheduler:
    def __init__(
        self,
        rules: Rules,
        *,
        clock: Callable[[], float],
        rng: Random,
        set_timer: Callable[[float], None],
        on_error: Callable[[str, Exception], None],
    ) -> None:
        """`set_timer(when)` must have `on_timer` called then, in place of any earlier timer."""
        self.rules = rules
        self.clock = clock
        self.rng = rng
        self.is_saturated: Callable[[], bool] = lambda: False
        self.review: Callable[[Ticket, Rules], Request | Refusal] = lambda ticket, _: ticket.request
        """Says what new rules make of a waiting request that was taken in under the given ones."""
        self.knowledge = Knowledge()
        self.in_flight = InFlight()
        self.waiting = Queue(None)
        self._accounts, self._priorities = Accounts(), Priorities()
        self._set_timer = set_timer
        self._timer_at: float | None = None
        self._num_unswept = 0
        self._look_again_at = math.inf
        self.residency = Residency(self.knowledge.sessions, clock)
        self._outages = Outages()
        self._on_error = on_error
        self._backends: dict[BackendView, Backend] = {}  # longest unused first

        self.knowledge.costs.on_error = on_learning_error = partial(on_error, "learning")
        self._ledger = Ledger(self.in_flight, clock, on_learning_error, self.run_pass)
        # A replica wakes the scheduler once for a batch of remote leases, not for each.
        self._remote_ledger = Ledger(
            self.in_flight, clock, on_learning_error, lambda: None, is_remote=True
        )
        for observer in (self._accounts, self._priorities, *observers_for(self.knowledge)):
            self.observe(observer)
        self.work_with(Peers())

    # Changes to the policies and the fleet.

    def work_with(self, peers: Peers) -> None:
        """Makes this one of several replicas. It must come before the first request."""
        self.peers = self.residency.peers = peers
        self._ledger.observe(peers)
        self.configure(self.rules, self._backends.values())

    def observe(self, observer: LeaseObserver) -> None:
        """Adds an observer of every lease. It must come before the first request."""
        self._ledger.observe(observer)
        self._remote_ledger.observe(observer)

    def configure(self, rules: Rules, backends: Iterable[Backend]) -> None:
        """Swaps the policies and the fleet. Leases, waiting requests and knowledge stay."""
        if rules is not (earlier := self.rules):
            rules.inherit_state(earlier)
        self.rules, self.policies = rules, GuardedPolicies(rules, self._on_error)
        self._outages.max_wait_s = rules.limits.no_backend_wait_s
        before, self._backends = self._backends, {backend.view: backend for backend in backends}
        if any(backend.is_up and view not in self._backends for view, backend in before.items()):
            self.note_loss()
        fleet = list(self._backends.values())
        for backend in fleet:
            backend.join(self.knowledge, self.clock)
        has_pools = any(backend.role != "both" for backend in fleet)
        self._placement = Placement(self.policies, self.peers, self._priorities, has_pools)
        self._priorities.configure(rules.top_priority, self.policies.takes_turns, fleet)
        caches = {cache for b in fleet for cache in (b.approximate, b.cpu_tier.cache)}
        self.knowledge.prefix_index.configure(rules.prefix_index, caches)
        self.knowledge.sessions.settings, self.residency.backends = rules.sessions, fleet
        share_memory(rules.prefix_index, [backend.precise for backend in fleet if backend.precise])
        turn = self._turn if self.policies.takes_turns else None
        tickets, self.waiting = self.waiting, Queue(turn)
        for ticket in tickets:
            if self._reclassify(ticket, earlier):
                self._enqueue(ticket)
        self.peers.configure(rules, fleet)
        self._announce([ticket for ticket in tickets if ticket.decision])
        self.run_pass()

    def note_loss(self) -> None:
        """Notes that a backend has gone. In a rollout another will come, so requests wait."""
        self._outages.note_loss(self.clock())

    def note_restart(self, backend: Backend) -> None:
        """Forgets the cache of a backend that has restarted, or that is likely to."""
        for cache in backend.tiers:
            self.knowledge.prefix_index.clear(cache)
            cache.capacity.forget()

    # The steps of a request.

    def classify(self, request: Request) -> Request:
        """The request with its estimated lengths, its session, its class and its flow."""
        request = self.knowledge.describe(request)
        up = [view for view, backend in self._backends.items() if backend.is_up]
        found = self.policies.classify(request, up, self.context())
        request = replace(
            request, request_class=found, targets=found.targets(request.prompt_tokens)
        )
        return replace(request, flow=flow) if (flow := self.policies.flow(request)) else request

    def submit(self, ticket: Ticket, earlier: Rules | None = None) -> None:
        """Queues a classified request. Its decision may be made before this returns.

        `earlier` are the rules that it was taken in under, if they have been replaced since.
        """
        ticket.queued_at = now = self.clock()
        if earlier and not self._reclassify(ticket, earlier):
            return
        self._accounts.note_arrival(ticket.request)
        if self.waiting:
            self._enqueue(ticket)
            self._match()
        elif decision := self._offer(ticket, now):  # the usual case, which needs no place in line
            self._announce([self._decide(ticket, decision)])
            return
        else:
            self._renew_timer(now)
        waiting = self.waiting
        if waiting.is_in_line(ticket) and waiting.num_in_line > self.rules.limits.max_waiting:
            self._announce([self._decide(waiting.first_to_shed(ticket), QUEUE_FULL)])

    def close(self, ticket: Ticket) -> None:
        """Gives up whatever the ticket still has: its place in the queue, or its leases."""
        if ticket.decision is None:
            self.waiting.remove(ticket)
            self.residency.note_gone(ticket)
            self.run_pass()
        elif not isinstance(ticket.decision, Refusal):
            ticket.decision.release()

    def finish(self, request: Request, result: Result) -> None:
        """Tells the policies how a request ended, which may let others go."""
        self.policies.on_finish(request, result, self.context())
        self.run_pass()

    def take_back(self, request: Request, backend: Backend) -> Lease:
        """A new lease for a request that is still running on the backend, so no limit applies."""
        return Lease(request, backend, "stayed", None, self._ledger)

    def mirror(self, request: Request, backend: Backend) -> Lease:
        """A lease for a request that another replica has sent."""
        return Lease(request, backend, "", self._forecast(request, backend), self._remote_ledger)

    # Questions, which change nothing.

    def candidates(
        self, request: Request, avoid: frozenset[Backend] = frozenset(), only: Backend | None = None
    ) -> list[Backend]:
        """The backends on which the request could run, limits aside."""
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

    def consider(self, ticket: Ticket) -> Verdict:
        """What would become of the request if it were offered now."""
        if not (able := self.candidates(ticket.request, ticket.avoid, ticket.only)):
            may_wait = self.clock() < self._outages.give_up_at(ticket.request)
            return WAIT_FOR_BACKEND if may_wait else NO_BACKEND
        if ticket.wait and ticket.wait.held_by == WAIT_FOR_BACKEND.held_by:
            fleet, model = self._backends.values(), ticket.request.model
            able = sharing_backlog(able, fleet, model, len(self.waiting), self.clock())
        if not able:
            return WAIT_FOR_MORE_BACKENDS
        return self._placement.consider(ticket.request, able, self.context())

    def context(self) -> Context:
        now = self.clock()
        return Context(
            now,
            self.rng,
            self.in_flight.total,
            MappingProxyType(self.in_flight.by_class),
            [each.request for each in self.waiting.held_until],
            self.held_prefill_s(self.peers.held_prefill_s),
            self.knowledge.long_prefills.busy_backends(now) / (len(self._backends) or 1),
            MappingProxyType(self.in_flight.by_tenant),
            self.is_saturated(),
            self.peers.rate_limiter,
            self.residency.recent_load,
        )

    def held_prefill_s(self, plus: Mapping[BackendView, float]) -> dict[BackendView, float]:
        """The prefill time of held requests, by the backend that each is waiting for."""
        totals = dict(plus)
        for ticket in self.waiting.held_until:
            if ticket.held_for:
                view, prefill_s = ticket.held_for
                totals[view] = totals.get(view, 0.0) + prefill_s
        return totals

    # Matching.

    def run_pass(self) -> None:
        """Offers the waiting requests again, because something has changed."""
        if self.waiting:
            self._num_unswept = self.waiting.num_blocked - self.waiting.reconsider()
            self._match()

    def on_timer(self) -> None:
        self._timer_at = None
        if self.waiting:
            self._num_unswept -= self.waiting.reconsider()
            self._match()

    def _reclassify(self, ticket: Ticket, earlier: Rules) -> bool:
        """Brings a ticket up to date, or refuses it and returns False."""
        is_stale = earlier is not self.rules and not ticket.is_resumption
        if isinstance(
            found := self.review(ticket, earlier) if is_stale else ticket.request, Refusal
        ):
            self._decide(ticket, found)
            return False
        ticket.request = self.classify(found)
        return True

    def _match(self) -> None:
        now, waiting, decided, num_offers = self.clock(), self.waiting, [], 0
        waiting.end_holds(now)
        if now >= self._look_again_at:
            self._look_again_at = math.inf
            waiting.end_deferrals()
        for ticket in islice(waiting.heads(), _MAX_OFFERS_PER_PASS):
            num_offers += 1
            if decision := self._offer(ticket, now):
                decided.append(self._decide(ticket, decision))
        while waiting and self._expires_at(oldest := next(iter(waiting))) <= now:
            waited_s = now - oldest.queued_at
            if oldest.wait is WAIT_FOR_SLOT and waited_s < self.rules.max_slot_wait_s - 1e-6:
                waiting.renew(oldest, now)  # an engine would not have turned it away either
            else:
                decided.append(self._decide(oldest, QUEUE_TIMEOUT))
        if waiting:
            self._renew_timer(now, is_unfinished=num_offers == _MAX_OFFERS_PER_PASS)
        self._announce(decided)

    def _offer(self, ticket: Ticket, now: float) -> Decision | None:
        """The decision on the ticket. Without one, it is left waiting or on hold."""
        verdict = self.consider(ticket)
        if isinstance(verdict, Wait) and verdict.held_by == CACHE_ROOM:
            if self._defer(ticket, verdict, now):
                return None
            ticket.request = replace(ticket.request, may_defer_until=now)
            verdict = self.consider(ticket)
        if isinstance(verdict, Wait):
            ticket.wait = verdict
            self._enqueue(ticket)
            self.waiting.block(ticket, verdict)
            if verdict is WAIT_FOR_BACKEND:
                self._outages.note_wait(ticket.request, now)
            if verdict is WAIT_FOR_MORE_BACKENDS:
                self._look_again_at = min(self._look_again_at, now + _LOOK_INTERVAL_S)
            return None
        if isinstance(verdict, Pause):
            if self._hold(ticket, verdict, now):
                return None
            verdict = verdict.otherwise
        if isinstance(verdict, Refusal):
            return verdict
        if isinstance(verdict, Split):
            decode = self._lease(verdict.decode, verdict.decode_choice)
            return SplitLeases(self._lease(verdict.prefill, verdict.prefill_choice), decode)
        return self._lease(ticket.request, verdict)

    def _lease(self, request: Request, choice: Choice) -> Lease:
        self._backends[choice.backend] = backend = self._backends.pop(choice.backend)
        forecast = self._forecast(request, backend)
        lease = Lease(request, backend, choice.reason, forecast, self._ledger)
        if self.policies.dispatch_hooks:
            self.policies.on_dispatch(request, choice.backend, self.context())
        return lease

    def _hold(self, ticket: Ticket, pause: Pause, now: float) -> bool:
        """Puts the ticket on hold, unless the queue's limits would then refuse it."""
        has_room = len(self.waiting.held_until) < min(_MAX_HELD, self.rules.limits.max_waiting)
        if not has_room or now + pause.for_s >= self._expires_at(ticket):
            return False
        ticket.wait, ticket.held_for = pause.wait, None
        if isinstance(choice := pause.otherwise, Choice):
            forecast = self._forecast(ticket.request, self._backends[choice.backend])
            ticket.held_for = (choice.backend, forecast.prefill_s) if forecast else None
        self._enqueue(ticket)
        self.waiting.hold(ticket, now + pause.for_s)
        self.peers.on_hold()
        return True

    def _defer(self, ticket: Ticket, wait: Wait, now: float) -> bool:
        """Sets the ticket aside until the next look for room, unless too many are already."""
        num_deferred = len(self.waiting.deferred)
        if num_deferred >= min(_MAX_DEFERRED, self.rules.limits.max_waiting):
            return False
        if ticket.first_deferred_at is None:
            ticket.first_deferred_at = now
            self.residency.note_deferred(ticket)
            self.peers.on_hold()
        ticket.wait = wait
        self._enqueue(ticket)
        self.waiting.renew(ticket, now)
        interval_s = max(_LOOK_INTERVAL_S, len(self.waiting) / _DEFERRED_OFFERS_PER_S)
        look_at = min(now + interval_s, ticket.request.may_defer_until, self._expires_at(ticket))
        self._look_again_at = min(self._look_again_at, look_at)
        self.waiting.defer(ticket)
        return True

    def _forecast(self, request: Request, backend: Backend) -> Forecast | None:
        try:
            return backend.forecast(request, self.clock())
        except Exception as error:
            self._ledger.on_error(error)
            return None

    def _turn(self, request: Request) -> tuple[float, ...]:
        return self.policies.turn(request, self._accounts.service(request))

    def _enqueue(self, ticket: Ticket) -> None:
        if ticket not in self.waiting:
            request, policies = ticket.request, self.policies
            flow_key = request.tenant, request.flow, policies.admission_flows(request)
            self.waiting.add(ticket, policies.rank(request), flow_key)

    def _renew_timer(self, now: float, is_unfinished: bool = False) -> None:
        moments = [self._expires_at(next(iter(self.waiting))), *self.waiting.held_until.values()]
        moments.append(self._look_again_at)
        if now < self._outages.next_give_up_at:
            moments.append(self._outages.next_give_up_at)
        if self._num_unswept > 0:
            moments.append(now + _SWEEP_INTERVAL_S)
        timer_at = now if is_unfinished else min(moments)
        if self._timer_at is None or timer_at < self._timer_at:
            self._timer_at = timer_at
            self._set_timer(timer_at)

    def _decide(self, ticket: Ticket, decision: Decision) -> Ticket:
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        ticket.decision = decision
        self.residency.note_gone(ticket)
        return ticket

    def _announce(self, decided: Iterable[Ticket]) -> None:
        """Calls back the decided tickets.

        It comes last, as a callback may re-enter the scheduler.
        """
        for ticket in decided:
            if ticket.on_decision:
                ticket.on_decision()

    def _expires_at(self, ticket: Ticket) -> float:
        return (ticket.renewed_at or ticket.queued_at) + self.rules.limits.max_wait_s
