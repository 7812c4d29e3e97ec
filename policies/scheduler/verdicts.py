"""What the scheduler can conclude about a request, once it has asked the policies."""

from enum import Enum, auto
from typing import NamedTuple

from policies.api.decisions import Choice, Refusal
from policies.api.request import Request


class Scope(Enum):
    """Which other requests a wait applies to."""

    GROUP = auto()
    """All requests that compete for the same backends."""
    FLOW = auto()
    REQUEST = auto()
    """No other request, as far as is known."""


class Wait(NamedTuple):
    """The request stays in the queue until something changes."""

    held_by: str
    """The name of the policy that said so, or of what the scheduler itself lacks."""
    reason: str | None = None
    scope: Scope = Scope.GROUP


class Split(NamedTuple):
    """The two stages of a disaggregated request, and the backend for each."""

    prefill: Request
    prefill_choice: Choice
    decode: Request
    decode_choice: Choice


class Pause(NamedTuple):
    """A policy's `Hold`, applied to the request as a whole."""

    for_s: float
    wait: Wait
    otherwise: Choice | Split | Refusal


Verdict = Choice | Split | Refusal | Pause | Wait

NO_BACKEND = Refusal("no_backend", "No backend that can serve this request is up.", status=503)
QUEUE_FULL = Refusal("queue_full", "Every backend is busy and the queue is full.")
QUEUE_TIMEOUT = Refusal("queue_timeout", "No backend came free within the queue's time limit.")

WAIT_FOR_BACKEND = Wait(NO_BACKEND.code)
WAIT_FOR_MORE_BACKENDS = Wait(NO_BACKEND.code, "those that are back have their share of the queue")
WAIT_FOR_DECODE_ROOM = Wait("decode_room")
CACHE_ROOM = "cache_room"
"""What a request that a routing policy has deferred is held by."""
WAIT_FOR_SLOT = Wait("slots")
WAIT_FOR_PERMIT = Wait("concurrency")
