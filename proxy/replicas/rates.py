"""Holds each tenant's rate limits over all replicas.

Redis keeps the allowances. A replica spends credit that it drew from them ahead of time, and a
request that finds none waits for the next batch.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec

from policies.api.policy import Refusal
from policies.api.request import Request
from policies.scheduler.accounts import Account, Reservation
from policies.scheduler.scheduler import Scheduler
from proxy.replicas.script import Script
from proxy.replicas.settings import RedisSettings

_SCRIPT = files(__package__).joinpath("rates.lua").read_text()
# Of a minute's allowance. So much may lie unspent in each replica for a heartbeat or two.
_CREDIT_SHARE = 0.01


class _Claim(NamedTuple):
    tokens: int
    is_granted: asyncio.Future[bool]


@dataclass(slots=True)
class _Purse:
    account: Account
    credit: list[int] = field(default_factory=lambda: [0, 0])
    """Requests and tokens. Below zero is debt."""
    claims: list[_Claim] = field(default_factory=list)
    claims_sent: list[_Claim] = field(default_factory=list)
    is_in_use: bool = True
    """Since the last heartbeat."""
    may_top_up: bool = True

    @property
    def per_minute(self) -> list[int]:
        return [self.account.requests.per_minute or 0, self.account.tokens.per_minute or 0]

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


class Rates:
    def __init__(
        self, settings: RedisSettings, scheduler: Scheduler, wake: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._accounts = scheduler.knowledge.accounts
        self._wake = wake
        self._purses: dict[str | None, _Purse] = {}
        self._is_falling_back = False

    async def reserve(self, request: Request) -> Reservation | Refusal | None:
        """The local account follows the one in Redis, so most refusals need no asking."""
        while (reserved := self._scheduler.reserve(request)) and not self._is_falling_back:
            purse = self._purse_of(request)
            if isinstance(reserved, Refusal):
                break
            if purse.covers(1, reserved.tokens):
                purse.spend(1, reserved.tokens)
            else:
                claim = _Claim(reserved.tokens, asyncio.get_running_loop().create_future())
                purse.claims.append(claim)
                self._wake()
                try:
                    if not await asyncio.shield(claim.is_granted):
                        continue
                except asyncio.CancelledError:
                    claim.is_granted.add_done_callback(partial(self._refund, request, claim))
                    raise
            reserved.on_settle = lambda more_tokens: self._settle(request, more_tokens)
            break
        return reserved

    def fall_back(self, share: float | None) -> None:
        """None ends it."""
        self._is_falling_back, self._accounts.share = share is not None, share or 1.0
        if share is None:
            return
        for purse in self._purses.values():
            for claim in (*purse.claims_sent, *purse.claims):
                purse.account.requests.used -= 1
                purse.account.tokens.used -= claim.tokens
                claim.is_granted.set_result(False)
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

        keys = [self._settings.key("rates", name or "") for name in due]
        return Script(_SCRIPT, keys, [msgspec.json.encode(order) for order in orders], take)

    def _purse_of(self, request: Request) -> _Purse:
        if (purse := self._purses.get(request.tenant.name)) is None:
            self._purses[request.tenant.name] = purse = _Purse(self._accounts.of(request))
        purse.is_in_use = True
        return purse

    def _settle(self, request: Request, more_tokens: int) -> None:
        if not self._is_falling_back:
            self._purse_of(request).spend(0, more_tokens)

    def _refund(self, request: Request, claim: _Claim, _: object) -> None:
        if claim.is_granted.result():
            self._settle(request, -claim.tokens)

    def _order(self, purse: _Purse) -> dict[str, list[int]]:
        """With claims to make, it first gives all credit back, or that could be what they lack."""
        purse.claims_sent, purse.claims, full = purse.claims, [], purse.full_credit
        before, most = purse.credit, [0, 0] if purse.claims_sent else full
        purse.credit = [min(max(have, 0), cap) for have, cap in zip(before, most, strict=True)]
        return {
            "per_minute": purse.per_minute,
            "owed": [kept - had for kept, had in zip(purse.credit, before, strict=True)],
            "claims": [claim.tokens for claim in purse.claims_sent],
            "wished": [cap - kept for cap, kept in zip(full, purse.credit, strict=True)],
        }

    def _take(
        self, purse: _Purse, wished: list[int], granted: list[int], has_credit: int, *used: bytes
    ) -> None:
        purse.may_top_up = bool(has_credit)
        if has_credit:
            purse.spend(*(-amount for amount in wished))
        unsent = len(purse.claims), sum(claim.tokens for claim in purse.claims)
        for kind, allowance in enumerate([purse.account.requests, purse.account.tokens]):
            allowance.used = float(used[kind]) - purse.credit[kind] + unsent[kind]
            allowance.at = self._scheduler.ledger.clock()
        for claim, is_granted in zip(purse.claims_sent, granted, strict=True):
            claim.is_granted.set_result(bool(is_granted))
        purse.claims_sent = []
