"""The four kinds of policy. A policy's fields are its options, and it decides in one method."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Any, ClassVar

from msgspec import Struct

from policies.api.backend import BackendView
from policies.api.classes import RequestClass
from policies.api.decisions import Choice, Defer, Hold, Pending, Refusal
from policies.api.rates import RateLimiter
from policies.api.request import Request, Tenant


class CacheLoad(Struct, frozen=True):
    """What live sessions ask of the caches of the backends in service, over all replicas."""

    cache_tokens: int
    """The size of the caches, as far as it is known."""
    num_live: int
    """The sessions that are running, are expected back soon, or wait for room."""
    live_tokens: int
    num_waiting: int
    resident_tokens: Mapping[Tenant, int]
    """The tokens of those that do not wait, by tenant. A key's `priority` includes the class's."""
    prefill_share: float
    """The share of the backends' recent time that went on prefill."""


class Context(Struct, frozen=True):
    """The state of the scheduler at the moment when a policy is asked."""

    now: float
    """Seconds on a monotonic clock, as is a request's `arrived_at`."""
    rng: Random
    num_in_flight: int
    in_flight_by_class: Mapping[str, int]
    held: Sequence[Request]
    """The other requests that are on hold."""
    held_prefill_s: Mapping[BackendView, float]
    """The prefill time of held requests, by the backend that each is waiting for."""
    long_prefill_share: float
    """The share of the backends' recent time that went on prefills long enough to interfere."""
    in_flight_by_tenant: Mapping[str | None, int]
    is_saturated: bool
    """Whether the proxy is short of CPU, so that a cheap decision is better than a good one."""
    rate_limiter: RateLimiter
    cache_load: Callable[[], CacheLoad]
    """Gives the load that sessions put on the caches, as of the last quarter second."""


class Result(Struct, frozen=True, kw_only=True):
    """How a request ended. A figure that is unknown or undefined is None."""

    outcome: str
    """`ok`, or the kind of failure, as in the metrics."""
    error: str | None
    backend: str | None
    is_good: bool
    used_tokens: int
    """The prompt and output tokens to charge for. They are estimated where usage is missing."""
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    queue_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float


class State(dict[Any, Any]):
    """The dict that a policy hands to its successor at a reload."""


# dict=True lets a policy set attributes of its own in __post_init__.
class Policy(Struct, forbid_unknown_fields=True, dict=True):
    """What all kinds of policy can do beside their one decision. All of it is optional."""

    body_fields: ClassVar[tuple[str, ...]] = ()
    """The top-level keys of the body that it wants to find in `request.fields`."""

    @cached_property
    def state(self) -> State:
        """A dict whose items survive a reload."""
        return State()

    def on_arrival(self, request: Request, context: Context) -> Refusal | Pending | None:
        """Called once the request has its class. After a `Pending` resolves, it is called again."""
        return None

    def on_dispatch(self, request: Request, backend: BackendView, context: Context) -> None:
        """Called for each backend that is reserved for the request, so again for a retry."""

    def on_finish(self, request: Request, result: Result, context: Context) -> None:
        """Called once for every request that was classified, however it ended."""


class Classifier(Policy):
    def classify(
        self,
        request: Request,
        classes: Mapping[str, RequestClass],
        backends: Sequence[BackendView],
        context: Context,
    ) -> RequestClass | None:
        """One of the config's `classes`, or None for the class `other`."""
        raise NotImplementedError


class AdmissionPolicy(Policy):
    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView] | Refusal | Hold:
        """The backends that may take the request now. With none, it waits."""
        return backends

    def flow_key(self, request: Request) -> Hashable:
        """Groups the requests that wait together: when one has to, so do those behind it.

        None stands for all requests. A policy that does not define this is asked about each.
        """
        raise NotImplementedError


class QueuePolicy(Policy):
    def rank(self, request: Request) -> tuple[float, ...]:
        """The lowest rank goes first. Asked once, when the request starts to wait."""
        raise NotImplementedError

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        """Orders flows, ahead of `rank`. `service` is the flow's tokens so far over its weight."""
        return ()

    def flow_key(self, request: Request) -> Hashable:
        """Divides a tenant's requests into flows, each with a `service` of its own."""
        return None


class RoutingPolicy(Policy):
    binds_late: ClassVar[bool] = False
    """Whether a request should wait in the proxy while every backend is full."""

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Choice | BackendView | Hold | Defer:
        """One of `backends`, which come longest unused first, so that `min` rotates ties."""
        raise NotImplementedError
