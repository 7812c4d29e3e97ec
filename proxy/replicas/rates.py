"""Enforces each tenant's rate limits over all replicas.

Redis keeps the token buckets. A replica spends credit that it drew from them ahead of time, and a
request that finds none waits for the next round trip.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import msgspec

from policies.api import Pending, RateLimiter, Rates, Reservation
from policies.api.rates import Buckets
from proxy.config.schema import RedisSettings
from proxy.replicas.link import Script

_SCRIPT = files(__package__).joinpath("rates.lua").read_text()
# The share of a minute's allowance that a replica draws ahead. It may lie unspent for a heartbeat
# or two.
_CREDIT_SHARE = 0.01


@dataclass(slots=True)
class _Account:
    """The credit that this replica has drawn for one key, and the claims that wait for more."""

    buckets: Buckets
    own_rates: Rates
    """The limits in this replica's config."""
    others_per_minute: Sequence[int] = (0, 0)
    """The lowest limits that other replicas have, with 0 for none."""
    credit: list[int] = field(default_factory=lambda: [0, 0])
    """The requests and the tokens that it may still spend. A negative amount is a debt."""
    claims: list[Reservation] = field(default_factory=list)
    claims_sent: list[Reservation] = field(default_factory=list)
    is_in_use: bool = True
    """Whether a request has used it since the last heartbeat."""
    may_top_up: bool = True

    @property
    def own_per_minute(self) -> list[int]:
        return [self.own_rates.requests_per_minute or 0, self.own_rates.tokens_per_minute or 0]

    @property
    def lowest_rates(self) -> Rates:
        if not any(self.others_per_minute):
            return self.own_rates
        kinds = zip(self.own_per_minute, self.others_per_minute, strict=True)
        return Rates(*(min(filter(None, limits), default=None) for limits in kinds))

    @property
    def per_minute(self) -> list[int]:
        return [self.buckets.requests.per_minute or 0, self.buckets.tokens.per_minute or 0]

    @property
    def full_credit(self) -> list[int]:
        return [int(limit * _CREDIT_SHARE) * self.is_in_use for limit in self.per_minute]

    @property
    def is_low(self) -> bool:
        return any(
            have < full / 2 for have, full in zip(self.credit, self.full_credit, strict=True)
        )

    def covers(self, *amounts: int) -> bool:
        kinds = zip(self.per_minute, self.credit, amounts, strict=True)
        return all(have >= amount for limit, have, amount in kinds if limit)

    def spend(self, *amounts: int) -> None:
        kinds = zip(self.per_minute, self.credit, amounts, strict=True)
        self.credit = [have - amount if limit else 0 for limit, have, amount in kinds]


class SharedRateLimiter(RateLimiter):
    """A rate limiter whose buckets are in Redis. In an outage it uses local ones."""

    def __init__(
        self,
        replica: str,
        settings: RedisSettings,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        super().__init__()
        self._replica = replica
        self._settings = settings
        self._clock = clock
        self._wake = wake
        self._accounts: dict[str, _Account] = {}
        self._is_falling_back = False

    def reserve(self, key: str, rates: Rates, tokens: int, now: float) -> Reservation:
        """Reserves from local credit.

        The local buckets follow those in Redis, so refusals are quick.
        """
        if self._is_falling_back:
            return super().reserve(key, rates, tokens, now)
        account = self._account_of(key)
        account.own_rates = rates
        reservation = super().reserve(key, account.lowest_rates, tokens, now)
        if reservation.is_granted and account.covers(1, tokens):
            account.spend(1, tokens)
        elif reservation.is_granted:
            reservation.is_granted, reservation.pending = False, Pending()
            account.claims.append(reservation)
            self._wake()
        return reservation

    def settle(self, reservation: Reservation, used_tokens: int) -> None:
        super().settle(reservation, used_tokens)
        if reservation.is_granted and not self._is_falling_back:
            self._account_of(reservation.key).spend(0, used_tokens - reservation.tokens)

    def fall_back(self, share: float | None) -> None:
        """Goes on alone with that share of each limit, or with None works through Redis again."""
        self._is_falling_back, self._share = share is not None, share or 1.0
        if share is None:
            return
        for account in self._accounts.values():
            for claim in (*account.claims_sent, *account.claims):
                account.buckets.requests.used -= 1
                account.buckets.tokens.used -= claim.tokens
                self._resolve(claim, is_granted=False)
        self._accounts.clear()

    def sync(self, is_heartbeat: bool) -> Script | None:
        """The script that settles claims and tops up credit, or None if nothing is due."""
        due = {
            name: account
            for name, account in self._accounts.items()
            if is_heartbeat or account.claims or (account.may_top_up and account.is_low)
        }
        if not due:
            return None
        orders = [self._order(account) for account in due.values()]
        if is_heartbeat:
            self._accounts = {name: account for name, account in due.items() if account.is_in_use}
            for account in self._accounts.values():
                account.is_in_use = bool(account.claims_sent)

        def on_reply(replies: Sequence[Any]) -> None:
            for account, order, reply in zip(due.values(), orders, replies, strict=True):
                self._apply_reply(account, order["wanted"], *reply)

        keys = [self._settings.key("rates", name) for name in due]
        return Script(_SCRIPT, keys, [msgspec.json.encode(order) for order in orders], on_reply)

    def _account_of(self, key: str) -> _Account:
        if (account := self._accounts.get(key)) is None:
            buckets = self._buckets_of(key)
            rates = Rates(buckets.requests.per_minute, buckets.tokens.per_minute)
            self._accounts[key] = account = _Account(buckets, rates)
        account.is_in_use = True
        return account

    def _resolve(self, claim: Reservation, is_granted: bool) -> None:
        claim.is_granted, pending, claim.pending = is_granted, claim.pending, None
        if claim.used_tokens is not None:  # its client has left in the meantime
            self.settle(claim, claim.used_tokens)
        elif pending:
            pending.resolve()

    def _order(self, account: _Account) -> dict[str, Any]:
        """The account's argument for the script.

        If it has claims, it first gives all its credit back, which may be just what they lack.
        """
        account.claims_sent, account.claims, full = account.claims, [], account.full_credit
        before, caps = account.credit, [0, 0] if account.claims_sent else full
        account.credit = [min(max(have, 0), cap) for have, cap in zip(before, caps, strict=True)]
        return {
            "replica": self._replica,
            "lease_s": self._settings.expiry_s,
            "per_minute": account.own_per_minute,
            "owed": [kept - had for kept, had in zip(account.credit, before, strict=True)],
            "claims": [claim.tokens for claim in account.claims_sent],
            "wanted": [cap - kept for cap, kept in zip(full, account.credit, strict=True)],
        }

    def _apply_reply(
        self,
        account: _Account,
        wanted: list[int],
        granted: list[int],
        has_credit: int,
        others_per_minute: list[int],
        *used: bytes,
    ) -> None:
        account.may_top_up, account.others_per_minute = bool(has_credit), others_per_minute
        if has_credit:
            account.spend(*(-amount for amount in wanted))
        unsent = len(account.claims), sum(claim.tokens for claim in account.claims)
        for kind, allowance in enumerate([account.buckets.requests, account.buckets.tokens]):
            allowance.used = float(used[kind]) - account.credit[kind] + unsent[kind]
            allowance.at = self._clock()
        for claim, is_granted in zip(account.claims_sent, granted, strict=True):
            self._resolve(claim, bool(is_granted))
        account.claims_sent = []
