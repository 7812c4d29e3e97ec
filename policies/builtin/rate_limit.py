"""The `rate_limit` admission policy."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from policies.api import (
    AdmissionPolicy,
    Context,
    Pending,
    Rates,
    Refusal,
    Request,
    Reservation,
    Result,
)
from policies.api.settings import PositiveInt

_RATE_LIMITED = Refusal("rate_limited", "This tenant is over its rate limit.")
_NOTE = "rate_limit"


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
