"""The room that live sessions take in the fleet's caches, for policies and for operators."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from policies.api import CacheLoad, Tenant
from policies.kv_cache.sessions import Sessions, TurnKind
from policies.scheduler.backend import Backend
from policies.scheduler.peers import Peers
from policies.scheduler.waits import Ticket

_VALID_S = 0.25


class Residency:
    def __init__(self, sessions: Sessions, clock: Callable[[], float]) -> None:
        self.backends: Sequence[Backend] = ()
        self.peers: Peers | None = None
        self.num_waits = self.num_waits_at_bound = 0
        """The turns that have waited for room here, and those that reached the bound."""
        self._sessions = sessions
        self._clock = clock
        self._deferred: dict[Ticket, int] = {}
        self._deferred_tokens = 0
        self._counted = self.load()
        self._counted_at = -math.inf

    @property
    def own_deferred_tokens(self) -> tuple[int, int]:
        return len(self._deferred), self._deferred_tokens

    def note_deferred(self, ticket: Ticket, now: float) -> None:
        if ticket not in self._deferred:
            ticket.first_deferred_at = now
            self._deferred[ticket] = ticket.request.own_tokens
            self._deferred_tokens += self._deferred[ticket]
            self.num_waits += 1

    def note_gone(self, ticket: Ticket) -> None:
        """Notes that a ticket has left the queue."""
        if ticket in self._deferred:
            self._deferred_tokens -= self._deferred.pop(ticket)
            self.num_waits_at_bound += self._clock() >= ticket.request.may_defer_until

    def recent_load(self) -> CacheLoad:
        if (now := self._clock()) - self._counted_at > _VALID_S:
            self._counted, self._counted_at = self.load(), now
        return self._counted

    def load(self) -> CacheLoad:
        sized = [each for each in self.backends if each.is_usable and each.cache_tokens]

        def keep_s(kind: TurnKind) -> float:
            return sized[0].keep_s(kind) if sized else 0.0

        now, resident_tokens, num_resident = self._clock(), Counter[Tenant](), 0
        for context in self._sessions.live(keep_s, now):
            resident_tokens[context.tenant] += context.tokens
            num_resident += bool(context.tokens)
        num_remote, remote_tokens = self.peers.deferred_tokens if self.peers else (0, 0)
        num_waiting = num_remote + len(self._deferred)
        return CacheLoad(
            cache_tokens=sum(each.cache_tokens or 0 for each in sized),
            num_live=num_resident + num_waiting,
            live_tokens=resident_tokens.total() + remote_tokens + self._deferred_tokens,
            num_waiting=num_waiting,
            resident_tokens=resident_tokens,
            prefill_share=sum(each.prefill_share.at(now) for each in sized) / (len(sized) or 1),
        )
