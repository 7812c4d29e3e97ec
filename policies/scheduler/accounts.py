"""What each tenant has used. It outlives the policies that go by it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from policies.api.request import Request
from policies.lru import Lru

_MAX_TENANTS = 50_000
# Enough that a light tenant's few requests in a row need not take turns with a flood.
_MAX_CREDIT_TOKENS = 16_384


@dataclass(slots=True)
class Allowance:
    """A minute's worth, which refills evenly. It can go into debt."""

    per_minute: int | None = None
    used: float = 0.0
    at: float = 0.0

    def refill(self, per_minute: int | None, now: float) -> None:
        self.used = max(0.0, self.used - per_minute * (now - self.at) / 60) if per_minute else 0.0
        self.per_minute, self.at = per_minute, now

    def wait_s(self, amount: float) -> float:
        """More than the whole of it may be taken when it is full, or it could never be."""
        if not self.per_minute:
            return 0.0
        excess = self.used + min(amount, self.per_minute) - self.per_minute
        return max(0.0, excess * 60 / self.per_minute)


@dataclass(slots=True)
class Account:
    service: float = 0.0
    """Tokens over weight. Only its difference from other tenants' means anything."""
    requests: Allowance = field(default_factory=Allowance)
    tokens: Allowance = field(default_factory=Allowance)


@dataclass(slots=True)
class Reservation:
    account: Account
    tokens: int
    share: float = 1.0
    on_settle: Callable[[int], None] | None = None
    """Told how many more tokens it used than it reserved."""

    def settle(self, used_tokens: int) -> None:
        more_tokens, self.tokens = used_tokens - self.tokens, used_tokens
        self.account.tokens.used += more_tokens / self.share
        if self.on_settle:
            self.on_settle(more_tokens)


class Accounts:
    def __init__(self) -> None:
        self._accounts: Lru[str | None, Account] = Lru(_MAX_TENANTS)
        self._latest_service = 0.0
        self.share = 1.0
        """Of each rate limit. Less than all of it for a replica that is cut off from the rest."""

    def of(self, request: Request) -> Account:
        if (account := self._accounts.get(request.tenant.name)) is None:
            self._accounts.put(request.tenant.name, account := Account())
        return account

    def note_arrival(self, request: Request) -> None:
        """Time away earns little credit, or a tenant could come back and shut the others out."""
        account = self.of(request)
        account.service = max(account.service, self._latest_service - _MAX_CREDIT_TOKENS)

    def charge(self, request: Request) -> None:
        account = self.of(request)
        self._latest_service = max(self._latest_service, account.service)
        account.service += request.expected_tokens / request.tenant.weight

    def correct(self, request: Request, used_tokens: int) -> None:
        self.of(request).service += (used_tokens - request.expected_tokens) / request.tenant.weight
