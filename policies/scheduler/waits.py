"""Why a request can wait and for how long, and the ticket that it waits with."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from policies.api import Choice, Pending, Refusal, Request
from policies.api.policy import Policy
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, SplitLeases
from policies.scheduler.rules import Named, Rules

NO_BACKEND = Refusal("no_backend", "No backend that can serve this request is up.", status=503)
HOSTED_BUSY = Refusal("hosted_busy", "The hosted API has asked for a pause.")
QUEUE_FULL = Refusal("queue_full", "Every backend is busy and the queue is full.")
QUEUE_TIMEOUT = Refusal(
    "queue_timeout", "No backend came free within the queue's time limit.", is_overload=True
)


class Reason(Enum):
    """Why a request waits. `deadline_of` gives each reason's limit."""

    LIMIT = auto()
    """An admission policy or a shared limit leaves it no backend, or a hook is pending."""
    HOLD = auto()
    """A policy expects a better moment."""
    SLOT = auto()
    """An engine would only queue it, where it could neither move nor give way to others."""
    CACHE_ROOM = auto()
    """It would evict a live session."""
    BACKEND = auto()
    """No backend that could serve it is up."""


class Scope(Enum):
    """Which other requests a wait applies to."""

    GROUP = auto()
    """All requests that compete for the same backends."""
    FLOW = auto()
    REQUEST = auto()
    """No other request, as far as is known."""


class Split(NamedTuple):
    """The two stages of a disaggregated request, and the backend for each."""

    prefill: Request
    prefill_choice: Choice
    decode: Request
    decode_choice: Choice


class Wait(NamedTuple):
    """The request stays in the queue, and is offered again when something changes."""

    reason: Reason
    held_by: str
    """The name of the policy that said so, or of what the scheduler itself lacks."""
    detail: str | None = None
    scope: Scope = Scope.GROUP
    look_again_at: float = math.inf
    """When to offer it again in any case. One that waits alone is not offered before then."""
    otherwise: Choice | Split | Refusal | None = QUEUE_TIMEOUT
    """What happens to it if it may wait no longer. With None, it is routed without that wait."""


Verdict = Choice | Split | Refusal | Wait
Decision = Lease | SplitLeases | Refusal

WAIT_FOR_BACKEND = Wait(Reason.BACKEND, NO_BACKEND.code, otherwise=NO_BACKEND)
WAIT_FOR_DECODE_ROOM = Wait(Reason.LIMIT, "decode_room")
WAIT_FOR_PERMIT = Wait(Reason.LIMIT, "concurrency")
WAIT_FOR_SLOT = Wait(Reason.SLOT, "slots")
WAIT_FOR_ROOM = Wait(Reason.SLOT, "slots", "every backend is full", otherwise=None)
WAIT_FOR_CACHE_ROOM = Wait(Reason.CACHE_ROOM, "cache_room", scope=Scope.REQUEST, otherwise=None)


class Ticket(Struct, eq=False):
    """One try at getting a backend for a request."""

    request: Request
    rules: Rules
    """The rules under which the request was taken in and classified."""
    avoid: frozenset[Backend] = frozenset()
    only: Backend | None = None
    """The backend that holds state to which the request refers."""
    hooks: Sequence[Named[Policy]] = ()
    """The policies whose `on_arrival` has yet to let it pass."""
    pending: Pending | None = None
    on_decision: Callable[[], None] | None = None
    queued_at: float = 0.0
    counted_from: float = 0.0
    """When it began to wait, or last waited for a reason that has a longer limit of its own."""
    held_prefill_s: float = 0.0
    """While it is on hold, how long its prefill would take where it would go."""
    unserved_by: Sequence[Backend] = ()
    """The backends toward whose demand it counts until it is sent."""
    first_deferred_at: float | None = None
    wait: Wait | None = None
    """Why it, or those ahead of it, last had to wait."""
    decision: Decision | None = None


def deadline_of(ticket: Ticket, reason: Reason, rules: Rules, backend_lost_at: float) -> float:
    """The moment at which a wait for that reason ends."""
    limits = rules.limits
    if reason is Reason.SLOT:  # an engine would not have turned it away either
        return ticket.queued_at + limits.long_wait_s(limits.max_slot_wait_s)
    if reason is Reason.CACHE_ROOM:
        return ticket.request.may_defer_until
    deadline = ticket.counted_from + limits.max_wait_s
    if reason is Reason.BACKEND:  # in a rollout another will come, or its arrival starts one
        since = max(ticket.request.arrived_at, backend_lost_at)
        return min(deadline, since + limits.no_backend_wait_s)
    return deadline
