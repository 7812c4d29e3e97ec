"""Holds each tenant's rate limits over all replicas.

Redis keeps the allowances. A replica spends credit that it drew from them ahead of time, and a
request that finds none waits for the next batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import msgspec

from policies.api import Pending, RateLimiter, Rates, Reservation
from policies.api.rates import Buckets
from proxy.replicas.script import Script
from proxy.replicas.settings import RedisSettings

_SCRIPT = files(__package__).joinpath("rates.lua").read_text()
# Of a minute's allowance. So much may lie unspent in each replica for a heartbeat or two.
_CREDIT_SHARE = 0.01


@dataclass(slots=True)
class _Purse:
    """The credit that this replica has drawn for one key, and the claims that wait for more."""

    buckets: Buckets
    own_rates: Rates
    """The limits in this replica's config."""
    others_per_minute: Sequence[int] = (0, 0)
    """The lowest limits that other replicas have, with 0 for none."""
    credit: list[int] = field(default_factory=lambda: [0, 0])
    """Requests and tokens. Below zero is debt."""
    claims: list[Reservation] = field(default_factory=list)
    claims_sent: list[Reservation] = field(default_factory=list)
    is_in_use: bool = True
    """Since the last heartbeat."""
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
        self._purses: dict[str, _Purse] = {}
        self._is_falling_back = False

    def reserve(self, key: str, rates: Rates, tokens: int, now: float) -> Reservation:
        """The local buckets follow those in Redis, so most refusals need no asking."""
        if self._is_falling_back:
            return super().reserve(key, rates, tokens, now)
        purse = self._purse_of(key)
        purse.own_rates = rates
        reservation = super().reserve(key, purse.lowest_rates, tokens, now)
        if reservation.is_granted and purse.covers(1, tokens):
            purse.spend(1, tokens)
        elif reservation.is_granted:
            reservation.is_granted, reservation.pending = False, Pending()
            purse.claims.append(reservation)
            self._wake()
        return reservation

    def settle(self, reservation: Reservation, used_tokens: int) -> None:
        super().settle(reservation, used_tokens)
        if reservation.is_granted and not self._is_falling_back:
            self._purse_of(reservation.key).spend(0, used_tokens - reservation.tokens)

    def fall_back(self, share: float | None) -> None:
        """Goes on alone with that share of each limit, or with None works through Redis again."""
        self._is_falling_back, self._share = share is not None, share or 1.0
        if share is None:
            return
        for purse in self._purses.values():
            for claim in (*purse.claims_sent, *purse.claims):
                purse.buckets.requests.used -= 1
                purse.buckets.tokens.used -= claim.tokens
                self._answer(claim, is_granted=False)
        self._purses.clear()

    def sync(self, is_heartbeat: bool) -> Script | None:
        due = {
            name: purse
            for name, purse in self._purses.items()
            if is_heartbeat or purse.claims or (purse.may_top_up and purse.is_low)
        }
        if not due:
            return None
        orders = [self._order(purse) for purse in due.values()]
        if is_heartbeat:
            self._purses = {name: purse for name, purse in due.items() if purse.is_in_use}
            for purse in self._purses.values():
                purse.is_in_use = bool(purse.claims_sent)

        def take(replies: Sequence[Any]) -> None:
            for purse, order, reply in zip(due.values(), orders, replies, strict=True):
                self._take(purse, order["wished"], *reply)

        keys = [self._settings.key("rates", name) for name in due]
        return Script(_SCRIPT, keys, [msgspec.json.encode(order) for order in orders], take)

    def _purse_of(self, key: str) -> _Purse:
        if (purse := self._purses.get(key)) is None:
            buckets = self._buckets_of(key)
            rates = Rates(buckets.requests.per_minute, buckets.tokens.per_minute)
            self._purses[key] = purse = _Purse(buckets, rates)
        purse.is_in_use = True
        return purse

    def _answer(self, claim: Reservation, is_granted: bool) -> None:
        claim.is_granted, pending, claim.pending = is_granted, claim.pending, None
        if claim.used_tokens is not None:  # its client has left in the meantime
            self.settle(claim, claim.used_tokens)
        elif pending:
            pending.resolve()

    def _order(self, purse: _Purse) -> dict[str, Any]:
        """With claims to make, it first gives all credit back, or that could be what they lack."""
        purse.claims_sent, purse.claims, full = purse.claims, [], purse.full_credit
        before, most = purse.credit, [0, 0] if purse.claims_sent else full
        purse.credit = [min(max(have, 0), cap) for have, cap in zip(before, most, strict=True)]
        return {
            "replica": self._replica,
            "lease_s": self._settings.expiry_s,
            "per_minute": purse.own_per_minute,
            "owed": [kept - had for kept, had in zip(purse.credit, before, strict=True)],
            "claims": [claim.tokens for claim in purse.claims_sent],
            "wished": [cap - kept for cap, kept in zip(full, purse.credit, strict=True)],
        }

    def _take(
        self,
        purse: _Purse,
        wished: list[int],
        granted: list[int],
        has_credit: int,
        others_per_minute: list[int],
        *used: bytes,
    ) -> None:
        purse.may_top_up, purse.others_per_minute = bool(has_credit), others_per_minute
        if has_credit:
            purse.spend(*(-amount for amount in wished))
        unsent = len(purse.claims), sum(claim.tokens for claim in purse.claims)
        for kind, allowance in enumerate([purse.buckets.requests, purse.buckets.tokens]):
            allowance.used = float(used[kind]) - purse.credit[kind] + unsent[kind]
            allowance.at = self._clock()
        for claim, is_granted in zip(purse.claims_sent, granted, strict=True):
            self._answer(claim, bool(is_granted))
        purse.claims_sent = []
