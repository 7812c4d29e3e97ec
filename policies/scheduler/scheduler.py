"""Matches waiting requests to backends whenever something changes.

Nothing here awaits, so no other request can come between choosing a backend and reserving it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import partial
from itertools import islice
from random import Random
from types import MappingProxyType

from msgspec.structs import replace

from policies.api import BackendView, Choice, Context, Refusal, Request, Result
from policies.kv_cache.precise import share_memory
from policies.scheduler.backend import Backend
from policies.scheduler.candidates import sharing_backlog
from policies.scheduler.estimates import Estimates
from policies.scheduler.fairness import Accounts
from policies.scheduler.guarded import MIN_HOLD_S, GuardedPolicies
from policies.scheduler.learning import BatchLearner, CacheLearner, TransferLearner
from policies.scheduler.lease import InFlight, Lease, LeaseObserver, Ledger, SplitLeases
from policies.scheduler.peers import Peers
from policies.scheduler.placement import Placement
from policies.scheduler.priorities import Priorities
from policies.scheduler.queue import Queue
from policies.scheduler.residency import Residency
from policies.scheduler.rules import Rules
from policies.scheduler.samples import Samples
from policies.scheduler.waits import (
    QUEUE_FULL,
    WAIT_FOR_BACKEND,
    WAIT_FOR_ROOM,
    WAIT_FOR_SLOT,
    Decision,
    Reason,
    Scope,
    Split,
    Ticket,
    Verdict,
    Wait,
    deadline_of,
)

# Such requests are priced again and again, so their number bounds the scheduler's CPU.
_MAX_TIMED = {Reason.HOLD: 64, Reason.CACHE_ROOM: 2000}
# After this many a pass goes on from a timer, so that running streams get their turn.
_MAX_OFFERS_PER_PASS, _MAX_REVIEWS_PER_PASS = 64, 256
_SWEEP_INTERVAL_S = 0.01
# All turns that wait for cache room are offered together, and with many of them less often.
_LOOK_INTERVAL_S, _LOOKS_PER_S = 0.5, 500
_WAIT_FOR_TURN = Wait(Reason.LIMIT, "queue")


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
        self.after_sending: Callable[[Callable[[], None]], object] = lambda work: work()
        """Runs work that can wait until the request which was just routed has been sent."""
        self.review: Callable[[Ticket], Request | Refusal] = lambda ticket: ticket.request
        """Says what the present config makes of a request that was taken in under another."""
        self.estimates = Estimates()
        self.in_flight = InFlight()
        self.waiting = Queue()
        self.residency = Residency(self.estimates.sessions, clock)
        self.peers: Peers | None = None
        self._accounts, self._priorities = Accounts(), Priorities()
        self._samples = Samples(self._rank_again)
        self._observers: list[LeaseObserver] = []
        self._set_timer, self._on_error = set_timer, on_error
        self._timer_at = math.inf
        self._look_for_room_at = self._backend_lost_at = -math.inf
        self._num_unswept = 0
        self._is_matching = False
        self._last_lease: Lease | None = None
        self._backends: dict[BackendView, Backend] = {}  # longest unused first

        self.estimates.costs.on_error = on_learning_error = partial(on_error, "learning")
        self._ledger = Ledger(self.in_flight, clock, on_learning_error, self.run_pass)
        # A replica wakes the scheduler once for a batch of remote leases, not for each.
        self._remote_ledger = Ledger(self.in_flight, clock, on_learning_error, lambda: None, True)
        self.configure(rules, ())

    # Changes to the policies and the fleet.

    def work_with(self, peers: Peers) -> None:
        """Makes this one of several replicas. It must come before the first request."""
        self.peers = self.residency.peers = peers
        self.configure(self.rules, self._backends.values())

    def observe(self, observer: LeaseObserver) -> None:
        self._observers.append(observer)
        self._choose_observers()

    def configure(self, rules: Rules, backends: Iterable[Backend]) -> None:
        """Swaps the policies and the fleet. Leases, waiting requests and estimates stay."""
        if are_new := rules is not self.rules:
            rules.inherit_state(self.rules)
        self.rules, self.policies = rules, GuardedPolicies(rules, self._on_error)
        before, self._backends = self._backends, {backend: backend for backend in backends}
        if any(backend.is_up and backend not in self._backends for backend in before.values()):
            self.note_loss()
        fleet = self.residency.backends = list(self._backends.values())
        for backend in fleet:
            backend.join(self.estimates, self.clock)
        has_pools = any(backend.role != "both" for backend in fleet)
        self._placement = Placement(
            self.policies,
            self.peers,
            self._priorities,
            has_pools,
            any(backend.is_hosted for backend in fleet),
        )
        self._priorities.configure(rules.top_priority, self.policies.takes_turns)
        caches = {cache for b in fleet for cache in (b.approximate, b.cpu_tier)}
        self.estimates.prefix_index.configure(rules.prefix_index, caches)
        self.estimates.sessions.settings = rules.sessions
        share_memory(rules.prefix_index, [backend.precise for backend in fleet if backend.precise])
        self._choose_observers()
        if are_new or not self.waiting:
            self.waiting.start_afresh(
                self._turn if self.policies.takes_turns else None, self.clock()
            )
        if self.peers:
            self.peers.configure(rules, fleet)
        self.run_pass()

    def note_loss(self) -> None:
        """Notes that a backend has gone. In a rollout another will come, so requests wait."""
        self._backend_lost_at = self.clock()

    def note_restart(self, backend: Backend) -> None:
        """Forgets the cache of a backend that has restarted, or that is likely to."""
        for cache in backend.tiers:
            self.estimates.prefix_index.clear(cache)
            cache.size.forget()

    # The steps of a request.

    def classify(self, request: Request) -> Request:
        """The request with its estimated lengths, its session, its class and its flow."""
        context, policies = self.context(), self.policies
        request = self.estimates.describe(request)
        up = [backend for backend in self._backends.values() if backend.is_up]
        found = policies.classify(request, up, context)
        targets = found.targets(request.prompt_tokens)
        request = replace(request, request_class=found, targets=targets)
        return replace(request, flow=policies.flow(request)) if policies.has_flows else request

    def submit(self, ticket: Ticket) -> None:
        """Queues a classified request. Its decision may be made before this returns."""
        ticket.queued_at = ticket.counted_from = now = self.clock()
        if not self._priorities.is_active and self._priorities.is_needed_for(ticket.request, now):
            self._choose_observers()
        if self.policies.takes_turns:
            self._accounts.note_arrival(ticket.request)
        waiting, decision = self.waiting, None
        if waiting or ticket.hooks or ticket.rules is not self.rules:
            decision = self._review(ticket, now)
        else:  # the usual case, which needs no place in line
            decision = self._offer(ticket, now)
        if decision:
            if isinstance(decision, Refusal) and decision.is_overload:
                self._count_unserved(ticket, now)
            _announce([self._decide(ticket, decision)])
            return
        self._match()
        # More backends would not lift a tenant's own limit.
        if ticket in waiting and not (
            ticket.hooks or (ticket.wait and ticket.wait.scope is Scope.FLOW)
        ):
            self._count_unserved(ticket, now)
        timed = [waiting.timed[reason] for reason in _MAX_TIMED]
        is_counted = ticket in waiting and not any(ticket in each for each in timed)
        if is_counted and len(waiting) - sum(map(len, timed)) > self.rules.limits.max_waiting:
            shed = waiting.first_to_shed(ticket)
            decision = self._offer_at_once(shed, now) if shed.wait is WAIT_FOR_ROOM else None
            _announce([self._decide(shed, decision or QUEUE_FULL)])

    def close(self, ticket: Ticket) -> None:
        """Gives up whatever the ticket still has: its place in the queue, or its leases."""
        if ticket.decision is None:
            self._leave(ticket)
            self.run_pass()
        elif not isinstance(ticket.decision, Refusal):
            ticket.decision.release()

    def finish(self, request: Request, result: Result) -> None:
        """Tells the policies how a request ended, which may let others go."""
        self.policies.on_finish(request, result, self.context())
        self.run_pass()

    def take_back(self, request: Request, backend: Backend) -> Lease:
        """A new lease for a request that is still running on the backend, so no limit applies."""
        return self._lease(request, backend, "stayed")

    def mirror(self, request: Request, backend: Backend) -> Lease:
        """A lease for a request that another replica has sent."""
        if not self._priorities.is_active and self._priorities.is_needed_for(request, self.clock()):
            self._choose_observers()
        (lease := Lease(request, backend, "", self._remote_ledger)).begin()
        return lease

    # Questions, which change nothing.

    def candidates(
        self, request: Request, avoid: frozenset[Backend] = frozenset(), only: Backend | None = None
    ) -> list[Backend]:
        """The backends on which the request could run, limits aside."""
        model, labels = request.model, {} if only else request.request_class.backend_labels
        return [
            backend
            for backend in self._backends.values()
            if backend.is_up
            and (backend is only if only else not backend.is_draining)
            and (backend.models is None or model is None or model in backend.models)
            and (not labels or labels.items() <= backend.labels.items())
            and backend not in avoid
            and not (backend.is_hosted and self._is_kept_local(request, only))
        ]

    def _is_kept_local(self, request: Request, only: Backend | None) -> bool:
        return request.tenant.name in self.rules.local_tenants or not (request.model or only)

    def preview(self, request: Request, only: Backend | None = None) -> Verdict:
        """What would become of a classified request if it were submitted to an empty queue."""
        context = replace(self.context(), rng=copy(self.rng))
        ticket = Ticket(request, self.rules, only=only)
        ticket.queued_at = ticket.counted_from = context.now
        verdict = self._consider(ticket, context)
        if isinstance(verdict, Wait) and self._deadline(ticket, verdict) <= context.now:
            return verdict.otherwise or verdict
        return verdict

    def context(self) -> Context:
        if lease := self._last_lease:  # a policy must see it, even if it has not been sent yet
            self._last_lease = None
            lease.begin()
        now, held = self.clock(), self.waiting.timed[Reason.HOLD]
        remote_s = self.peers.held_prefill_s if self.peers else {}
        return Context(
            now,
            self.rng,
            self.in_flight.total,
            MappingProxyType(self.in_flight.by_class),
            [ticket.request for ticket in held] if held else (),
            self.held_prefill_s(remote_s) if held else remote_s,
            self.estimates.long_prefills.at(now) / (len(self._backends) or 1),
            MappingProxyType(self.in_flight.by_tenant),
            self.is_saturated(),
            self.estimates.rate_limiter if self.peers is None else self.peers.rate_limiter,
            self.residency.recent_load,
        )

    def held_prefill_s(self, plus: Mapping[BackendView, float]) -> dict[BackendView, float]:
        """The prefill time of held requests, by the backend that each is waiting for."""
        totals = dict(plus)
        for ticket, wait in self.waiting.timed[Reason.HOLD].items():
            if isinstance(wait.otherwise, Choice) and ticket.held_prefill_s:
                backend = wait.otherwise.backend
                totals[backend] = totals.get(backend, 0.0) + ticket.held_prefill_s
        return totals

    # Matching.

    def run_pass(self) -> None:
        """Offers the waiting requests again, because something has changed."""
        if self.waiting:
            self._num_unswept = self.waiting.num_blocked - self.waiting.reconsider()
            self._match()

    def on_timer(self) -> None:
        self._timer_at = math.inf
        if self.waiting:
            self._num_unswept -= self.waiting.reconsider()
            self._match()

    def _match(self) -> None:
        """Reviews the tickets that are due, and then offers those at the heads of their flows."""
        now, waiting, decided = self.clock(), self.waiting, []
        if self._is_matching:  # a policy has resolved a `Pending`
            self._wake_at(now)
            return
        self._is_matching, num_reviews, num_offers = True, 0, 0
        try:
            while waiting and waiting.next_due[0] <= now and num_reviews < _MAX_REVIEWS_PER_PASS:
                num_reviews, ticket = num_reviews + 1, waiting.next_due[1]
                if decision := self._review(ticket, now):
                    decided.append(self._decide(ticket, decision))
            # After a reload, the order is known only once all of them have been reviewed.
            for ticket in islice(waiting.heads(), _MAX_OFFERS_PER_PASS * waiting.is_in_order):
                num_offers += 1
                if decision := self._offer(ticket, now):
                    decided.append(self._decide(ticket, decision))
        finally:
            self._is_matching = False
        if waiting:
            self._wake_at(now if num_offers == _MAX_OFFERS_PER_PASS else waiting.next_due[0])
            if self._num_unswept > 0:
                self._wake_at(now + _SWEEP_INTERVAL_S)
        _announce(decided)

    def _review(self, ticket: Ticket, now: float) -> Decision | None:
        """Brings a ticket that is new or due up to date, and puts it in line. It may be refused."""
        if ticket.rules is not self.rules and not ticket.request.is_resumption:
            if isinstance(request := self.review(ticket), Refusal):
                return request
            ticket.request = self.classify(request)
        ticket.rules = self.rules
        if isinstance(wait := self._run_hooks(ticket, now), Refusal):
            return wait
        if wait:
            return None if self._keep_waiting(ticket, wait, now) else _refusal_after(wait)
        was_in_line = self.waiting.is_in_line(ticket)
        self._rank(ticket)
        ahead = self.waiting.line_up(ticket)
        self._note_wait(ticket, ahead, now)
        deadline = self._deadline(ticket, ahead or _WAIT_FOR_TURN)
        if was_in_line and deadline <= now:
            if ahead is WAIT_FOR_ROOM:
                return self._offer_at_once(ticket, now)
            return _refusal_after(ahead or _WAIT_FOR_TURN)
        if ahead and ahead.reason is Reason.SLOT:
            self._samples.add(ticket)
        # Those ahead of it may come to wait for another reason, which has a shorter limit.
        due_at = min(deadline, now + self.rules.limits.max_wait_s)
        self.waiting.set_due(ticket, due_at if due_at > now else now + MIN_HOLD_S)
        return None

    def _run_hooks(self, ticket: Ticket, now: float) -> Refusal | Wait | None:
        while ticket.hooks:
            if ticket.pending is None or ticket.pending.is_resolved:
                found = self.policies.on_arrival(ticket.hooks[0], ticket.request, self.context())
                if isinstance(found, Refusal):
                    return found
                if (pending := found) and not pending.is_resolved:
                    pending.waiters.append(partial(self._on_resolved, ticket))
                ticket.pending = pending
            if ticket.pending:
                wait_s = MIN_HOLD_S if ticket.pending.is_resolved else self.rules.limits.max_wait_s
                return Wait(Reason.LIMIT, ticket.hooks[0].name, None, Scope.REQUEST, now + wait_s)
            ticket.hooks = ticket.hooks[1:]
        return None

    def _on_resolved(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self.waiting.set_due(ticket, self.clock())
            self._match()

    def _consider(self, ticket: Ticket, context: Context) -> Verdict:
        if not (able := self.candidates(ticket.request, ticket.avoid, ticket.only)):
            is_local = ticket.request.tenant.name in self.rules.local_tenants
            return WAIT_FOR_BACKEND._replace(scope=Scope.FLOW) if is_local else WAIT_FOR_BACKEND
        if ticket.wait and ticket.wait.held_by == WAIT_FOR_BACKEND.held_by:
            fleet, model = self._backends.values(), ticket.request.model
            if not (able := sharing_backlog(able, fleet, model, len(self.waiting), context.now)):
                detail = "those that are back have their share of the queue"
                look_again_at = context.now + _LOOK_INTERVAL_S
                return Wait(Reason.LIMIT, ticket.wait.held_by, detail, look_again_at=look_again_at)
        return self._placement.consider(ticket.request, able, context)

    def _offer(self, ticket: Ticket, now: float) -> Decision | None:
        """The decision on the ticket. Without one, it is left waiting."""
        verdict = self._consider(ticket, self.context())
        if isinstance(verdict, Wait):
            if self._keep_waiting(ticket, verdict, now):
                return None
            if verdict.otherwise is None:
                return self._offer_at_once(ticket, now)
            verdict = verdict.otherwise
        if isinstance(verdict, Choice):
            return self._dispatch(ticket.request, verdict)
        if isinstance(verdict, Split):
            decode = self._dispatch(verdict.decode, verdict.decode_choice)
            return SplitLeases(self._dispatch(verdict.prefill, verdict.prefill_choice), decode)
        return verdict

    def _offer_at_once(self, ticket: Ticket, now: float) -> Decision | None:
        """Offers a ticket that may wait for room no longer. An engine would not refuse it."""
        ticket.request = replace(ticket.request, may_defer_until=0.0, may_wait_for_room=False)
        return self._offer(ticket, now)

    def _keep_waiting(self, ticket: Ticket, wait: Wait, now: float) -> bool:
        """Leaves the ticket in the queue with that wait, unless a limit forbids it."""
        waiting, reason, limits = self.waiting, wait.reason, self.rules.limits
        self._note_wait(ticket, None, now)
        deadline = self._deadline(ticket, wait)
        if deadline <= (wait.look_again_at if reason is Reason.HOLD else now):
            return False
        most = min(_MAX_TIMED[reason], limits.max_waiting) if reason in _MAX_TIMED else math.inf
        if len(waiting.timed[reason]) >= most:
            return False
        if reason is Reason.CACHE_ROOM:
            if self._look_for_room_at <= now:
                self._look_for_room_at = now + max(_LOOK_INTERVAL_S, len(waiting) / _LOOKS_PER_S)
            wait = wait._replace(look_again_at=self._look_for_room_at)
            self.residency.note_deferred(ticket, now)
            ticket.request = replace(ticket.request, may_wait_for_room=False)
        elif wait is WAIT_FOR_SLOT:
            for backend in self.candidates(ticket.request, ticket.avoid, ticket.only):
                backend.slots.is_holding_back = True
        elif isinstance(wait.otherwise, Choice):
            forecast = self._ledger.forecast(ticket.request, self._backends[wait.otherwise.backend])
            ticket.held_prefill_s = forecast.prefill_s if forecast else 0.0
        ticket.wait = wait
        if not ticket.hooks:
            self._rank(ticket)
        waiting.block(ticket, wait, min(deadline, wait.look_again_at, now + limits.max_wait_s))
        if reason is Reason.SLOT:
            self._samples.add(ticket)
        if self.peers and reason in _MAX_TIMED:
            self.peers.on_hold()
        return True

    def _note_wait(self, ticket: Ticket, wait: Wait | None, now: float) -> None:
        """Keeps time in a wait with a longer limit from counting toward the usual one."""
        if ticket.wait and ticket.wait.reason in (Reason.SLOT, Reason.CACHE_ROOM):
            ticket.counted_from = now
        ticket.wait = wait or ticket.wait

    def _deadline(self, ticket: Ticket, wait: Wait) -> float:
        return deadline_of(ticket, wait.reason, self.rules, self._backend_lost_at)

    def _rank(self, ticket: Ticket) -> None:
        if not self.waiting.is_ranked(ticket):
            request, policies = ticket.request, self.policies
            flow_key = request.tenant, request.flow, policies.admission_flows(request)
            self.waiting.rank(ticket, policies.rank(self._samples.as_ranked(ticket)), flow_key)

    def _rank_again(self, ticket: Ticket) -> None:
        if self.waiting.is_in_line(ticket):
            self.waiting.move(ticket, self.policies.rank(self._samples.as_ranked(ticket)))

    def _turn(self, request: Request) -> tuple[float, ...]:
        return self.policies.turn(request, self._accounts.service(request))

    def _wake_at(self, moment: float) -> None:
        if moment < self._timer_at:
            self._timer_at = moment
            self._set_timer(moment)

    def _decide(self, ticket: Ticket, decision: Decision) -> Ticket:
        ticket.decision = decision
        if ticket in self.waiting:
            self._leave(ticket)
        if ticket.unserved_by and not isinstance(decision, Refusal):
            self._share_demand(ticket, -1, self.clock())
        return ticket

    def _count_unserved(self, ticket: Ticket, now: float) -> None:
        ticket.unserved_by = self.candidates(ticket.request, ticket.avoid, ticket.only)
        self._share_demand(ticket, 1, now)

    def _share_demand(self, ticket: Ticket, sign: int, now: float) -> None:
        # The other replicas' queues are taken to be like this one.
        count = sign * ticket.request.num_choices * (self.peers.num_replicas if self.peers else 1)
        for backend in ticket.unserved_by:
            backend.demand.note_unserved(count / len(ticket.unserved_by), now)

    def _leave(self, ticket: Ticket) -> None:
        self.waiting.remove(ticket)
        self.residency.note_gone(ticket)
        self._samples.remove(ticket)

    # Leases.

    def _dispatch(self, request: Request, choice: Choice) -> Lease:
        self._backends[choice.backend] = backend = self._backends.pop(choice.backend)
        lease = self._lease(request, backend, choice.reason)
        if self.policies.dispatch_hooks:
            self.policies.on_dispatch(request, backend, self.context())
        return lease

    def _lease(self, request: Request, backend: Backend, reason: str) -> Lease:
        if self._last_lease:
            self._last_lease.begin()
        lease = self._last_lease = Lease(request, backend, reason, self._ledger)
        if self.peers:  # it takes a shared permit, which must not be given away meanwhile
            lease.begin()
        else:
            self.after_sending(lease.begin)
        return lease

    def _choose_observers(self) -> None:
        """Leaves out those that have nothing to do. The batch is last, as the others read it."""
        observers: list[LeaseObserver] = [self._accounts] * self.policies.takes_turns
        observers += [self._priorities] * self._priorities.is_active
        observers += [TransferLearner()] * self._placement.has_pools
        observers += [CacheLearner(self.estimates), BatchLearner(self.estimates)]
        observers += [self._samples, *self._observers]
        self._remote_ledger.use(observers)
        self._ledger.use([*observers, self.peers] if self.peers else observers)


def _refusal_after(wait: Wait) -> Refusal:
    assert isinstance(wait.otherwise, Refusal)
    return wait.otherwise


def _announce(decided: Iterable[Ticket]) -> None:
    """Calls back the decided tickets. It comes last, as a callback may re-enter the scheduler."""
    for ticket in decided:
        if ticket.on_decision:
            ticket.on_decision()
