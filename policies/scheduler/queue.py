"""The requests that wait, kept so that a long queue does not make a scheduling pass slow."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from policies.api.policy import Refusal
from policies.api.request import Request, Tenant
from policies.scheduler.backend import Backend, BackendView
from policies.scheduler.decode_lease import SplitLeases
from policies.scheduler.lease import Lease


@dataclass(slots=True, eq=False)
class Ticket:
    """One try at getting a backend for a request."""

    request: Request
    on_decision: Callable[[], None]
    avoid: frozenset[Backend] = frozenset()
    only: Backend | None = None
    """Set when the request refers to state that one backend holds."""
    queued_at: float = 0.0
    held_by: str | None = None
    """The policy that made it, or those ahead of it, wait."""
    held_for: tuple[BackendView, float] | None = None
    """While on hold, where it would go and how long its prefill would take."""
    decision: Lease | SplitLeases | Refusal | None = None

    @property
    def need(self) -> Hashable:
        """Tickets with the same need compete for the same backends under the same limits."""
        request = self.request
        return request.request_class.name, request.model, request.may_split, self.avoid, self.only

    @property
    def lane(self) -> Hashable:
        return self.need, self.request.tenant


_Entry = tuple[tuple[float, ...], int, Ticket]


class Queue:
    """A tenant's tickets with one need share a lane.

    Only a lane's head is ever offered. A pass thus costs one step a lane plus one a dispatch,
    and a blocked class or model does not hold up the others.
    """

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self._entries: OrderedDict[Ticket, _Entry] = OrderedDict()
        self._serials = count()
        self.held_until: dict[Ticket, float] = {}
        """Tickets that have stepped out of their lane for a while."""

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def __iter__(self) -> Iterator[Ticket]:
        """Longest waiting first."""
        return iter(self._entries)

    def add(self, ticket: Ticket, rank: tuple[float, ...]) -> None:
        self._entries[ticket] = entry = (rank, next(self._serials), ticket)
        lane = self._lanes.setdefault(ticket.lane, [])
        if lane:
            ticket.held_by = lane[0][2].held_by
        insort(lane, entry)

    def remove(self, ticket: Ticket) -> None:
        if self.held_until.pop(ticket, None) is None:
            self._leave_lane(ticket)
        del self._entries[ticket]

    def hold(self, ticket: Ticket, until: float) -> None:
        self._leave_lane(ticket)
        self.held_until[ticket] = until

    def end_holds(self, now: float) -> None:
        for ticket in [ticket for ticket, until in self.held_until.items() if until <= now]:
            del self.held_until[ticket]
            insort(self._lanes.setdefault(ticket.lane, []), self._entries[ticket])

    def heads(self, turn: Callable[[Request], tuple[float, ...]]) -> Iterator[Ticket]:
        """In order. A lane moves up if its head is removed or held; if not, its need is blocked."""
        heap = [(turn(lane[0][2].request), lane[0]) for lane in self._lanes.values()]
        heapq.heapify(heap)
        blocked: dict[Hashable, Ticket] = {}
        while heap:
            ticket = heapq.heappop(heap)[1][2]
            if ahead := blocked.get(ticket.need):
                ticket.held_by = ahead.held_by
                continue
            yield ticket
            if lane := self._lanes.get(ticket.lane):
                if lane[0][2] is ticket:
                    blocked[ticket.need] = ticket
                else:
                    heapq.heappush(heap, (turn(lane[0][2].request), lane[0]))

    def lanes(self) -> list[tuple[Ticket, int]]:
        """The head and the length of each."""
        return [(lane[0][2], len(lane)) for lane in self._lanes.values()]

    def first_to_shed(self, newcomer: Ticket) -> Ticket:
        """Of the lowest priority, and then of the tenant that has the most waiting."""
        waiting = Counter[Tenant]()
        for head, length in self.lanes():
            waiting[head.request.tenant] += length
        tails = [newcomer, *(lane[-1][2] for lane in self._lanes.values())]
        return min(tails, key=lambda tail: (tail.request.priority, -waiting[tail.request.tenant]))

    def _leave_lane(self, ticket: Ticket) -> None:
        lane = self._lanes[ticket.lane]
        del lane[bisect_left(lane, self._entries[ticket])]
        if not lane:
            del self._lanes[ticket.lane]
