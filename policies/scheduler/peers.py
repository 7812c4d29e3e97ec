"""The interface through which a scheduler works together with those of other replicas."""

from collections.abc import Collection, Mapping, Sequence

from policies.api.backend import BackendView
from policies.api.rates import RateLimiter
from policies.api.request import Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import LeaseObserver
from policies.scheduler.rules import Rules
from policies.scheduler.verdicts import Wait


class Peers(LeaseObserver):
    """The other replicas, which observe this one's leases. This base class stands for none."""

    def __init__(self) -> None:
        self.rate_limiter = RateLimiter()

    @property
    def held_prefill_s(self) -> Mapping[BackendView, float]:
        """The prefill time of their held requests, by the backend that each is waiting for."""
        return {}

    @property
    def deferred_tokens(self) -> tuple[int, int]:
        """The number of their turns that wait for cache room, and the tokens of those."""
        return 0, 0

    def configure(self, rules: Rules, backends: Collection[Backend]) -> None:
        """The policies or the fleet are about to change."""

    def permitted(self, request: Request, backends: Sequence[Backend]) -> Sequence[Backend] | Wait:
        """The backends on which this replica's part of the concurrency limits leaves room."""
        return backends

    def on_hold(self) -> None:
        """A request has been put on hold or deferred here."""
