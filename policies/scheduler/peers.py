"""The interface through which a scheduler works together with those of other replicas."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from policies.api.backend import BackendView
from policies.api.rates import RateLimiter
from policies.api.request import Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import LeaseObserver
from policies.scheduler.rules import Rules
from policies.scheduler.waits import Wait


class Peers(LeaseObserver, ABC):
    """The other replicas, which observe this one's leases."""

    rate_limiter: RateLimiter

    @property
    @abstractmethod
    def num_replicas(self) -> int:
        """How many replicas there are, with this one."""

    @property
    @abstractmethod
    def held_prefill_s(self) -> Mapping[BackendView, float]:
        """The prefill time of their held requests, by the backend that each is waiting for."""

    @property
    @abstractmethod
    def deferred_tokens(self) -> tuple[int, int]:
        """The number of their turns that wait for cache room, and the tokens of those."""

    @abstractmethod
    def configure(self, rules: Rules, backends: Collection[Backend]) -> None:
        """The policies or the fleet have changed."""

    @abstractmethod
    def permitted(self, request: Request, backends: Sequence[Backend]) -> Sequence[Backend] | Wait:
        """The backends on which this replica's part of the concurrency limits leaves room."""

    @abstractmethod
    def on_hold(self) -> None:
        """A request has been put on hold or deferred here."""
