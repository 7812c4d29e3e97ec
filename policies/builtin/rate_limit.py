"""The admission policy that limits each tenant's rate."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from policies.api.policy import AdmissionPolicy, Context, Refusal
from policies.api.request import Request
from policies.scheduler.accounts import Account, Reservation
from policies.scheduler.backend import BackendView
from policies.settings import PositiveInt, Settings

_RATE_LIMITED = Refusal("rate_limited", "This tenant is over its rate limit.")


class Rates(Settings, frozen=True):
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None


class RateLimit(AdmissionPolicy):
    """Refuses a tenant that is over its requests or tokens a minute."""

    requests_per_minute: Annotated[PositiveInt | None, Meta(description="for each tenant")] = None
    tokens_per_minute: Annotated[PositiveInt | None, Meta(description="prompt and answer")] = None
    per_tenant: Annotated[dict[str, Rates], Meta(description="other rates, by tenant name")] = {}

    def __post_init__(self) -> None:
        if not (self.requests_per_minute or self.tokens_per_minute or self.per_tenant):
            raise ValueError("set requests_per_minute, tokens_per_minute or per_tenant")

    def reserve(
        self, request: Request, account: Account, share: float, now: float
    ) -> Reservation | Refusal:
        """On arrival, so that requests sent together cannot all pass the same check."""
        own = self.per_tenant.get(request.tenant.name or "", Rates())
        account.requests.refill(own.requests_per_minute or self.requests_per_minute, now)
        account.tokens.refill(own.tokens_per_minute or self.tokens_per_minute, now)
        requests, tokens = 1 / share, request.expected_tokens / share
        waits_s = {
            "requests": account.requests.wait_s(requests),
            "tokens": account.tokens.wait_s(tokens),
        }
        if wait_s := waits_s[what := max(waits_s, key=waits_s.__getitem__)]:
            message = f"This tenant is over its limit of {what} a minute."
            return replace(_RATE_LIMITED, message=message, retry_after_s=wait_s)
        account.requests.used += requests
        account.tokens.used += tokens
        return Reservation(account, request.expected_tokens, share)

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView]:
        return backends
