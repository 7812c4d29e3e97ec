"""The requests that wait, kept so that a long queue does not make a scheduling pass slow."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from policies.backend import Backend
from policies.base import Refusal
from policies.lease import Lease
from policies.request import Request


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
    """The admission policy that made it, or those ahead of it, wait."""
    decision: Lease | Refusal | None = None

    @property
    def lane(self) -> Hashable:
        return self.request.request_class.name, self.request.model, self.avoid, self.only


_Entry = tuple[tuple[float, ...], int, Ticket]


class WaitingLine:
    """Tickets that compete for the same backends under the same limits share a lane.

    Only a lane's head is ever offered. A pass thus costs one step a lane plus one a dispatch,
    and a blocked class or model does not hold up the others.
    """

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self._entries: OrderedDict[Ticket, _Entry] = OrderedDict()
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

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
        entry, lane = self._entries.pop(ticket), self._lanes[ticket.lane]
        del lane[bisect_left(lane, entry)]
        if not lane:
            del self._lanes[ticket.lane]

    def heads(self) -> Iterator[Ticket]:
        """In rank order. A lane moves up if the caller removes its head, and is skipped if not."""
        heap = [lane[0] for lane in self._lanes.values()]
        heapq.heapify(heap)
        while heap:
            ticket = heapq.heappop(heap)[2]
            yield ticket
            if ticket not in self._entries and (lane := self._lanes.get(ticket.lane)):
                heapq.heappush(heap, lane[0])

    def first_to_shed(self, newcomer: Ticket) -> Ticket:
        """The newcomer, unless a class of lower priority has a request waiting."""
        tails = (lane[-1][2] for lane in self._lanes.values())
        return min(newcomer, *tails, key=lambda ticket: ticket.request.request_class.priority)
