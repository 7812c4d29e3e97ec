"""The requests that wait, arranged so that a pass costs the same however many there are.

A flow is a line of requests that wait together, and only its head is offered to the policies.
A group is all the flows that compete for the same backends. A wait that applies to a whole group
ends that group's part in the pass. One that applies to a single flow sets the flow aside as
blocked, and each pass offers a few of those again: the best placed, and the next of a sweep.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from msgspec import Struct

from policies.api import BackendView, Refusal, Request, Tenant
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, SplitLeases
from policies.scheduler.verdicts import Scope, Wait

_NUM_BEST_RETRIED = 8
_NUM_SWEPT = 24
_NUM_TURNS_RENEWED = 16

Decision = Lease | SplitLeases | Refusal
Order = tuple[float, ...]

_FIRST: Order = (-math.inf,)


class Ticket(Struct, eq=False):
    """One try at getting a backend for a request."""

    request: Request
    avoid: frozenset[Backend] = frozenset()
    only: Backend | None = None
    """The backend that holds state to which the request refers."""
    on_decision: Callable[[], None] | None = None
    queued_at: float = 0.0
    renewed_at: float | None = None
    """When its time in the queue last began anew, for a wait that has a limit of its own."""
    first_deferred_at: float | None = None
    wait: Wait | None = None
    """Why it, or those ahead of it, last had to wait."""
    held_for: tuple[BackendView, float] | None = None
    """While it is on hold, where it would go and how long its prefill would take."""
    decision: Decision | None = None

    @property
    def is_resumption(self) -> bool:
        """Whether it is for the rest of an answer that broke off, which goes before new work."""
        return self.request.is_resumption


@dataclass(slots=True, eq=False)
class _Group:
    key: Hashable
    flows: dict[Hashable, "_Flow"] = field(default_factory=dict)
    ready: list["_Place"] = field(default_factory=list)
    blocked: list["_Place"] = field(default_factory=list)
    wait: Wait | None = None
    sweep_index: int = 0


@dataclass(slots=True, eq=False)
class _Flow:
    key: Hashable
    group: _Group
    entries: list["_Entry"] = field(default_factory=list)
    place: "_Place | None" = None
    blocked_by: Wait | None = None

    @property
    def head(self) -> Ticket:
        return self.entries[0][2]


_Entry = tuple[Order, int, Ticket]
_Place = tuple[Order, Order, int, _Flow]
"""A flow's turn, and the rank and the serial number of its head."""


class Queue:
    def __init__(self, turn: Callable[[Request], Order] | None) -> None:
        self.held_until: dict[Ticket, float] = {}
        """The tickets that have stepped out of their flow for a while."""
        self.deferred: dict[Ticket, None] = {}
        """The tickets that have stepped out until the next look for cache room."""
        self._turn = turn
        self._entries: OrderedDict[Ticket, tuple[_Entry, Hashable]] = OrderedDict()
        self._flow_of: dict[Ticket, _Flow] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._by_priority: dict[float, dict[Tenant, dict[Ticket, None]]] = {}
        self._to_renew: OrderedDict[_Flow, None] = OrderedDict()
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def __iter__(self) -> Iterator[Ticket]:
        """The tickets, in the order in which their time runs out."""
        return iter(self._entries)

    @property
    def num_blocked(self) -> int:
        return sum([len(group.blocked) for group in self._groups.values()])

    @property
    def num_in_line(self) -> int:
        """The number of tickets that are neither on hold nor deferred."""
        return len(self._flow_of)

    def is_in_line(self, ticket: Ticket) -> bool:
        return ticket in self._flow_of

    def add(self, ticket: Ticket, rank: Order, flow_key: Hashable) -> None:
        rank = _FIRST if ticket.is_resumption else rank
        self._entries[ticket] = (rank, next(self._serials), ticket), flow_key
        flow = self._join_flow(ticket)
        ticket.wait = ticket.wait or flow.blocked_by or flow.group.wait

    def remove(self, ticket: Ticket) -> None:
        if ticket in self._flow_of:
            self._leave_flow(ticket)
        self.held_until.pop(ticket, None)
        self.deferred.pop(ticket, None)
        del self._entries[ticket]

    def hold(self, ticket: Ticket, until: float) -> None:
        self._leave_flow(ticket)
        self.held_until[ticket] = until

    def renew(self, ticket: Ticket, now: float) -> None:
        ticket.renewed_at = now
        self._entries.move_to_end(ticket)

    def defer(self, ticket: Ticket) -> None:
        self._leave_flow(ticket)
        self.deferred[ticket] = None

    def end_deferrals(self) -> None:
        deferred, self.deferred = self.deferred, {}
        for ticket in deferred:
            self._join_flow(ticket)

    def end_holds(self, now: float) -> None:
        for ticket in [ticket for ticket, until in self.held_until.items() if until <= now]:
            del self.held_until[ticket]
            self._join_flow(ticket)

    def block(self, ticket: Ticket, wait: Wait) -> None:
        """Notes that the ticket has to wait, and with it whatever else the wait applies to."""
        flow = self._flow_of[ticket]
        if wait.scope is Scope.GROUP:
            flow.group.wait = wait
            return
        if wait.scope is Scope.REQUEST and flow.key is not ticket:
            self._leave_flow(ticket)
            self._entries[ticket] = self._entries[ticket][0], ticket
            flow = self._join_flow(ticket)
        self._file(flow, wait)

    def reconsider(self) -> int:
        """Lets some blocked flows be offered again. Returns how far their sweep has moved on."""
        for group in self._groups.values():
            blocked = group.blocked
            start = group.sweep_index if group.sweep_index < len(blocked) else 0
            start = max(start, _NUM_BEST_RETRIED)
            group.sweep_index = end = start + _NUM_SWEPT
            for place in blocked[:_NUM_BEST_RETRIED] + blocked[start:end]:
                self._file(place[3], None)
        for flow in list(islice(self._to_renew, _NUM_TURNS_RENEWED)):
            self._file(flow, flow.blocked_by)
            self._to_renew.move_to_end(flow)
        return _NUM_SWEPT

    def heads(self) -> Iterator[Ticket]:
        """The tickets to offer, in order. The caller removes, holds or blocks each."""
        heap = [group.ready[0] for group in self._groups.values() if group.ready]
        heapq.heapify(heap)
        while heap:
            flow = (place := heapq.heappop(heap))[3]
            group = flow.group
            if self._turn and flow.place is place:
                self._file(flow, None)  # an earlier dispatch of this pass may have changed its turn
            if flow.place == place:
                group.wait = None
                yield (ticket := flow.head)
                if ticket not in self._flow_of and group.blocked:
                    self._file(group.blocked[0][3], None)
                if group.wait:
                    continue
            if group.ready:
                heapq.heappush(heap, group.ready[0])

    def flows(self) -> Iterator[tuple[Ticket, int, Wait | None]]:
        """The head and the length of each flow, and what it is waiting for."""
        for group in self._groups.values():
            for flow in group.flows.values():
                yield flow.head, len(flow.entries), flow.blocked_by or group.wait

    def first_to_shed(self, newcomer: Ticket) -> Ticket:
        """The newest ticket of the lowest priority, from the tenant that has the most waiting."""
        tenants = self._by_priority[min(self._by_priority)]
        longest = max(tenants.values(), key=len)
        own = tenants.get(newcomer.request.tenant, {})
        return newcomer if newcomer in own and len(own) == len(longest) else next(reversed(longest))

    def _join_flow(self, ticket: Ticket) -> _Flow:
        request, (entry, key) = ticket.request, self._entries[ticket]
        demands = request.model, request.may_split, ticket.avoid, ticket.only
        group_key = request.request_class.name, request.priority, ticket.is_resumption, *demands
        if (group := self._groups.get(group_key)) is None:
            group = self._groups[group_key] = _Group(group_key)
        if (flow := group.flows.get(key)) is None:
            flow = group.flows[key] = _Flow(key, group)
            if self._turn:
                self._to_renew[flow] = None
        insort(flow.entries, entry)
        if flow.head is ticket:
            self._file(flow, flow.blocked_by)
        self._flow_of[ticket] = flow
        tenants = self._by_priority.setdefault(_shedding_priority(ticket), {})
        tenants.setdefault(request.tenant, {})[ticket] = None
        return flow

    def _leave_flow(self, ticket: Ticket) -> None:
        request, flow = ticket.request, self._flow_of.pop(ticket)
        del flow.entries[index := bisect_left(flow.entries, self._entries[ticket][0])]
        if index == 0:
            self._file(flow, flow.blocked_by)
        if not flow.entries:
            del flow.group.flows[flow.key]
            self._to_renew.pop(flow, None)
            if not flow.group.flows:
                del self._groups[flow.group.key]
        tenants = self._by_priority[priority := _shedding_priority(ticket)]
        del tenants[request.tenant][ticket]
        if not tenants[request.tenant]:
            del tenants[request.tenant]
            if not tenants:
                del self._by_priority[priority]

    def _file(self, flow: _Flow, blocked_by: Wait | None) -> None:
        """Puts the flow in its place among its group's ready or blocked flows."""
        group = flow.group
        if flow.place:
            places = group.blocked if flow.blocked_by else group.ready
            del places[bisect_left(places, flow.place)]
        flow.place, flow.blocked_by = None, blocked_by
        if flow.entries:
            rank, serial, head = flow.entries[0]
            turn = self._turn(head.request) if self._turn and not head.is_resumption else ()
            flow.place = turn, rank, serial, flow
            insort(group.blocked if blocked_by else group.ready, flow.place)


def _shedding_priority(ticket: Ticket) -> float:
    return math.inf if ticket.is_resumption else ticket.request.priority
