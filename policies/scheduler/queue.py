"""The requests that wait, arranged so that a pass costs the same however many there are.

A flow is a line of requests that wait together, and only its head is offered to the policies.
A group is all the flows that compete for the same backends. A wait that applies to a whole group
ends that group's part in the pass. One that applies to a single flow marks the flow as blocked, and
each pass offers a few of those again: the best placed, and the next of a sweep. A request that
waits alone until a known time is in no flow until then.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from policies.api import Request, Tenant
from policies.scheduler.waits import Reason, Scope, Ticket, Wait

_NUM_BEST_RETRIED = 8
_NUM_SWEPT = 24
_NUM_TURNS_RENEWED = 16
SortKey = tuple[float, ...]

_FIRST: SortKey = (-math.inf,)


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


_Entry = tuple[SortKey, int, Ticket]
_Place = tuple[SortKey, SortKey, int, _Flow]
"""A flow's turn, and the rank and the serial number of its head."""


class Queue:
    def __init__(self) -> None:
        self._serials = count()
        self._alarms: list[tuple[float, int, Ticket]] = []
        """When each ticket is next due, in order."""
        self._alarm_of: dict[Ticket, tuple[float, int, Ticket]] = {}
        self.start_afresh(None, 0.0)

    def start_afresh(self, turn: Callable[[Request], SortKey] | None, now: float) -> None:
        """Takes every ticket out of its flow and makes it due, so that new rules can order it."""
        self._turn, self._started_at = turn, now
        self._alarms = [(now, next(self._serials), ticket) for ticket in self._alarm_of]
        self._alarm_of = {alarm[2]: alarm for alarm in self._alarms}
        self.timed: defaultdict[Reason, dict[Ticket, Wait]] = defaultdict(dict)
        """The tickets that wait alone until a known time, by their reason."""
        self._entries: dict[Ticket, tuple[_Entry, Hashable]] = {}
        self._flow_of: dict[Ticket, _Flow] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._by_priority: dict[float, dict[Tenant, dict[Ticket, None]]] = {}
        self._to_renew: OrderedDict[_Flow, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._alarm_of)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._alarm_of

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._alarm_of)

    @property
    def num_blocked(self) -> int:
        return sum([len(group.blocked) for group in self._groups.values()])

    @property
    def next_due(self) -> tuple[float, Ticket]:
        return self._alarms[0][::2]

    @property
    def is_in_order(self) -> bool:
        """Whether every ticket has been looked at since the queue was started afresh."""
        return not self._alarms or self._alarms[0][0] > self._started_at

    def is_in_line(self, ticket: Ticket) -> bool:
        return ticket in self._flow_of

    def set_due(self, ticket: Ticket, due_at: float) -> None:
        """Says when to look at the ticket next. A ticket is in the queue from its first call."""
        if alarm := self._alarm_of.get(ticket):
            del self._alarms[bisect_left(self._alarms, alarm)]
        self._alarm_of[ticket] = alarm = due_at, next(self._serials), ticket
        insort(self._alarms, alarm)

    def is_ranked(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def rank(self, ticket: Ticket, rank: SortKey, flow_key: Hashable) -> None:
        rank = _FIRST if ticket.request.is_resumption else rank
        self._entries[ticket] = (rank, next(self._serials), ticket), flow_key

    def move(self, ticket: Ticket, rank: SortKey) -> None:
        """Gives a ticket that is in line a new rank."""
        group = self._flow_of[ticket].group
        self._take_out(ticket)
        self.rank(ticket, rank, self._entries[ticket][1])
        self._join_flow(ticket).group.wait = group.wait

    def line_up(self, ticket: Ticket) -> Wait | None:
        """Puts a ranked ticket in its flow, and returns the wait of those ahead of it, if any."""
        if (flow := self._flow_of.get(ticket)) is None:
            self._take_out(ticket)
            flow = self._join_flow(ticket)
        return flow.blocked_by or flow.group.wait

    def block(self, ticket: Ticket, wait: Wait, due_at: float) -> None:
        """Notes that a ticket has to wait, and with it whatever else the wait applies to."""
        self.set_due(ticket, due_at)
        if wait.scope is Scope.REQUEST and wait.look_again_at < math.inf:
            self._take_out(ticket)
            self.timed[wait.reason][ticket] = wait
            return
        entry, flow_key = self._entries[ticket]
        if wait.scope is Scope.REQUEST and flow_key is not ticket:
            self._take_out(ticket)
            self._entries[ticket] = entry, ticket
        self.line_up(ticket)
        if wait.scope is Scope.GROUP:
            self._flow_of[ticket].group.wait = wait
        else:
            self._file(self._flow_of[ticket], wait)

    def remove(self, ticket: Ticket) -> None:
        self._take_out(ticket)
        self._entries.pop(ticket, None)
        if alarm := self._alarm_of.pop(ticket, None):
            del self._alarms[bisect_left(self._alarms, alarm)]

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
        """The tickets to offer, in order. The caller removes or blocks each."""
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
        if newcomer not in self._flow_of:
            return newcomer
        tenants = self._by_priority[min(self._by_priority)]
        longest = max(tenants.values(), key=len)
        own = tenants.get(newcomer.request.tenant, {})
        return newcomer if newcomer in own and len(own) == len(longest) else next(reversed(longest))

    def _join_flow(self, ticket: Ticket) -> _Flow:
        request, (entry, key) = ticket.request, self._entries[ticket]
        demands = request.model, request.may_split, ticket.avoid, ticket.only
        group_key = request.request_class.name, request.priority, request.is_resumption, *demands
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

    def _take_out(self, ticket: Ticket) -> None:
        """Takes the ticket out of its flow, or out of the timed waits."""
        if (flow := self._flow_of.pop(ticket, None)) is None:
            for tickets in self.timed.values():
                tickets.pop(ticket, None)
            return
        request = ticket.request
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
            turn = self._turn(head.request) if self._turn and not head.request.is_resumption else ()
            flow.place = turn, rank, serial, flow
            insort(group.blocked if blocked_by else group.ready, flow.place)


def _shedding_priority(ticket: Ticket) -> float:
    return math.inf if ticket.request.is_resumption else ticket.request.priority
