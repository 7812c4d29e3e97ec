"""The answers that a policy can give."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from policies.api.backend import BackendView


class Choice(NamedTuple):
    """The backend for a request. The reason goes into its span and its record."""

    backend: BackendView
    reason: str = ""


class Refusal(Struct, frozen=True):
    """The error that the client gets in place of an answer."""

    code: str
    message: str
    status: int = 429
    retry_after_s: float | None = 1.0
    is_overload: bool = False
    """Whether more backends would have served the request, so that autoscaling counts it."""

    def __post_init__(self) -> None:
        if not (400 <= self.status < 500 or self.status == 503):
            raise ValueError("a refusal's status must be 4xx or 503")


class Hold(NamedTuple):
    """Asks to be asked again later, while the requests behind this one go ahead."""

    for_s: float
    reason: str
    otherwise: Choice | Refusal
    """What happens at once if the queue's limits leave no room to hold it."""


class Defer(NamedTuple):
    """Makes a request wait for cache room, outside the queue's time limit.

    It is asked about again twice a second, in the queue's order, until `request.may_defer_until`.
    """

    reason: str


class Pending:
    """An answer that is on its way from outside the process. Several requests may share one."""

    def __init__(self) -> None:
        self.is_resolved = False
        self.waiters: list[Callable[[], None]] = []

    def resolve(self) -> None:
        self.is_resolved, waiters, self.waiters = True, self.waiters, []
        for wake in waiters:
            wake()
