"""The admission policies that keep to a limit."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from policies.api import (
    AdmissionPolicy,
    BackendView,
    Context,
    Pending,
    Rates,
    Refusal,
    Request,
    Reservation,
    Result,
)
from policies.api.settings import Count, PositiveInt

_RATE_LIMITED = Refusal("rate_limited", "This tenant is over its rate limit.")
_NOTE = "rate_limit"


class Concurrency(AdmissionPolicy):
    """Caps the requests in flight. The excess waits in the queue."""

    limit: Annotated[PositiveInt | None, Meta(description="over all backends")] = None
    per_backend: Annotated[PositiveInt | None, Meta(description="on each backend")] = None
    per_class: Annotated[dict[str, PositiveInt], Meta(description="by class name")] = {}
    per_tenant: Annotated[dict[str, PositiveInt], Meta(description="by tenant name")] = {}

    def __post_init__(self) -> None:
        if not (self.limit or self.per_backend or self.per_class or self.per_tenant):
            raise ValueError("set at least one of limit, per_backend, per_class and per_tenant")

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView]:
        if self.limit and context.num_in_flight >= self.limit:
            return ()
        name = request.request_class.name
        if (
            name in self.per_class
            and context.in_flight_by_class.get(name, 0) >= self.per_class[name]
        ):
            return ()
        tenant_limit = self.per_tenant.get(request.tenant.name or "")
        if tenant_limit and context.in_flight_by_tenant.get(request.tenant.name, 0) >= tenant_limit:
            return ()
        if self.per_backend:
            return [backend for backend in backends if backend.num_in_flight < self.per_backend]
        return backends

    def flow_key(self, request: Request) -> str | None:
        """Gives a tenant with its own limit its own flow, so that it delays no other."""
        return request.tenant.name if request.tenant.name in self.per_tenant else None


class KvPressure(AdmissionPolicy):
    """Keeps requests off backends whose KV cache is nearly full, where they would pre-empt."""

    max_usage: Annotated[
        float, Meta(gt=0, le=1, description="share of the cache in use, with this request")
    ] = 0.9
    max_engine_waiting: Annotated[Count, Meta(description="requests in the engine's queue")] = 4

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView]:
        return [backend for backend in backends if self._has_room(backend, request)]

    def flow_key(self, request: Request) -> None:
        return None

    def _has_room(self, backend: BackendView, request: Request) -> bool:
        # An idle backend takes anything, or a prompt as large as the cache would wait for ever.
        if backend.report is None or backend.load == 0:
            return True
        return (
            backend.report.num_waiting <= self.max_engine_waiting
            and (backend.kv_usage_with(request) or 0) <= self.max_usage
        )


class RateLimit(AdmissionPolicy):
    """Refuses a tenant that is over its requests or tokens a minute."""

    requests_per_minute: Annotated[PositiveInt | None, Meta(description="for each tenant")] = None
    tokens_per_minute: Annotated[PositiveInt | None, Meta(description="prompt and answer")] = None
    per_tenant: Annotated[dict[str, Rates], Meta(description="other rates, by tenant name")] = {}

    def __post_init__(self) -> None:
        if not (self.requests_per_minute or self.tokens_per_minute or self.per_tenant):
            raise ValueError("set requests_per_minute, tokens_per_minute or per_tenant")

    def on_arrival(self, request: Request, context: Context) -> Refusal | Pending | None:
        """Reserves on arrival, so that requests sent together cannot all pass the same check."""
        reservation: Reservation | None = request.notes.get(_NOTE)
        if reservation is None or not reservation.is_granted:
            name = request.tenant.name or ""
            reservation = request.notes[_NOTE] = context.rate_limiter.reserve(
                name, self._rates_of(name), request.expected_tokens, context.now
            )
        request.reply_headers.update(reservation.headers)
        if reservation.wait_s:
            message = f"This tenant is over its limit of {reservation.lacks} a minute."
            return replace(_RATE_LIMITED, message=message, retry_after_s=reservation.wait_s)
        return reservation.pending

    def on_finish(self, request: Request, result: Result, context: Context) -> None:
        if reservation := request.notes.get(_NOTE):
            context.rate_limiter.settle(reservation, result.used_tokens)

    def _rates_of(self, tenant_name: str) -> Rates:
        own = self.per_tenant.get(tenant_name, Rates())
        return Rates(
            own.requests_per_minute or self.requests_per_minute,
            own.tokens_per_minute or self.tokens_per_minute,
        )
