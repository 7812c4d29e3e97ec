"""The three kinds of policy. A policy's fields are its options, and it decides in one method."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

from msgspec import Struct

from policies.api.request import Request
from policies.scheduler.backend import BackendView


class Context(Struct, frozen=True):
    """The moment at which a policy is asked."""

    now: float
    """Seconds on a monotonic clock, as is a request's `arrived_at`."""
    rng: Random
    num_in_flight: int
    in_flight_by_class: Mapping[str, int]
    held: Sequence[Request]
    """The others that are on hold."""
    held_prefill_s: Mapping[BackendView, float]
    """Their prefill time, by the backend that each is waiting for."""
    long_prefill_share: float
    """Of the backends' recent time, how much went on prefills that endanger answers."""


class Choice(NamedTuple):
    backend: BackendView
    reason: str = ""


class Refusal(Struct, frozen=True):
    code: str
    message: str
    status: int = 429
    retry_after_s: float | None = 1.0

    def __post_init__(self) -> None:
        if not (400 <= self.status < 500 or self.status == 503):
            raise ValueError("a refusal's status must be 4xx or 503")


class Hold(NamedTuple):
    """Asks to be asked again later, while the requests behind this one go ahead."""

    for_s: float
    reason: str
    otherwise: Choice | Refusal
    """What happens at once if the queue's limits leave no room to hold it."""


# dict=True lets a policy keep state of its own, set up in __post_init__.
class Policy(Struct, forbid_unknown_fields=True, dict=True):
    pass


class AdmissionPolicy(Policy):
    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView] | Refusal | Hold:
        """The backends that may take the request now. With none, it waits."""
        raise NotImplementedError


class QueuePolicy(Policy):
    def rank(self, request: Request) -> tuple[float, ...]:
        """The lowest rank goes first. Asked once, when the request starts to wait."""
        raise NotImplementedError

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        """Orders tenants ahead of `rank`, anew each time. `service` is their tokens over weight."""
        return ()


class RoutingPolicy(Policy):
    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Choice | BackendView | Hold:
        """One of `backends`, which come longest unused first, so that `min` rotates ties."""
        raise NotImplementedError
