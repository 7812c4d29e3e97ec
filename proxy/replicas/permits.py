"""Tracks this replica's share of each concurrency limit, as permits leased from Redis.

Replicas publish their demand, and each computes the same fair shares from it. A share only says
what to ask for: Redis grants a permit once another replica has given it up, or its lease has ended.
Where the replicas' configs differ, as during a rollout, all keep to the lowest limit.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from operator import attrgetter

from policies.api.request import Request
from policies.builtin import Concurrency
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.rules import Rules
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import WAIT_FOR_PERMIT, Scope, Ticket, Wait
from proxy.config.schema import RedisSettings
from proxy.replicas.link import Script
from proxy.replicas.messages import Demand

_SCRIPT = files(__package__).joinpath("permits.lua").read_text()
_ALL = "all"
# When more replicas need permits than there are, permits change hands about this often.
_ROTATION_S = 0.1
# A waiting request asks for permits on only this many backends, to bound the messages.
_BACKENDS_ASKED = 8


def fair_shares(limit: int, demands: Mapping[str, Demand]) -> dict[str, int]:
    """Divides a limit evenly among the replicas that need permits.

    A remainder goes to those that have waited longest. What nobody needs is spread over all.
    """
    by_wait = sorted(demands, key=lambda name: (demands[name].waiting_since_unix_s, name))
    shares, left = dict.fromkeys(by_wait, 0), limit
    while left:
        takers = [name for name in by_wait if shares[name] < demands[name].needed]
        each = max(1, left // len(takers or by_wait))
        for name in takers or by_wait:
            taken = min(each, left, demands[name].needed - shares[name] if takers else left)
            shares[name] += taken
            left -= taken
    return shares


@dataclass(slots=True)
class _Scope:
    """The state of one limit, which covers all requests, a class, a tenant or a backend."""

    own: Demand
    """This replica's demand, as it was last published."""
    own_limit: int = 0
    """The limit in this replica's config, or 0 if only others have one."""
    others: dict[str, Demand] = field(default_factory=dict)
    limit: int = 0
    """The lowest limit that any replica has. It is 0 if none has one, and the scope is dropped."""
    allowed: int = 0
    """The number of requests that this replica may have in flight."""
    recorded: int = 0
    """The number of permits that Redis has under this replica's name."""
    is_share_stale: bool = True

    def update_limit(self) -> None:
        limits = [self.own_limit, *(other.limit for other in self.others.values())]
        self.limit = min(filter(None, limits), default=0)
        self.allowed, self.is_share_stale = min(self.allowed, self.limit), True


class Permits:
    """Counts the permits in use, and decides how many to ask of Redis."""

    def __init__(
        self, replica: str, settings: RedisSettings, scheduler: Scheduler, wake: Callable[[], None]
    ) -> None:
        self._replica = replica
        self._settings = settings
        self._scheduler = scheduler
        self._wake = wake
        self._scopes: dict[str, _Scope] = {}
        self._used: Counter[str] = Counter()
        self._counted: dict[Lease, list[str]] = {}
        """The scopes that each lease counts in.

        They are kept because a reload may rename a backend.
        """
        self._outage_share: float | None = None

    def configure(self, rules: Rules, backends: Collection[Backend]) -> None:
        limits: dict[str, int] = {}
        for named in rules.admission:
            if isinstance(policy := named.policy, Concurrency):
                found = {f"backend:{backend.key}": policy.per_backend for backend in backends}
                found |= {f"class:{name}": limit for name, limit in policy.per_class.items()}
                found |= {f"tenant:{name}": limit for name, limit in policy.per_tenant.items()}
                for name, limit in (found | {_ALL: policy.limit}).items():
                    if limit:
                        limits[name] = min(limit, limits.get(name, limit))
        for name in self._scopes.keys() | limits.keys():
            scope = self._scope(name)
            scope.own_limit = limits.get(name, 0)
            scope.update_limit()
        self.fall_back(self._outage_share)

    def fall_back(self, share: float | None) -> None:
        """Goes on alone with that share of each limit, or with None works through Redis again.

        Until the other replicas report again, each is assumed to need the whole limit.
        """
        self._outage_share = share
        if share is not None:
            for name, scope in self._scopes.items():
                scope.allowed, scope.is_share_stale = max(1, int(scope.limit * share + 1e-9)), True
                scope.others = {
                    replica: Demand(name, scope.limit, 0, other.limit)
                    for replica, other in scope.others.items()
                }

    def narrow(self, request: Request, backends: Sequence[Backend]) -> Sequence[Backend]:
        """The backends on which the request has a permit of every limit that applies."""
        if not self._scopes:
            return backends
        left = [b for b in backends if all(map(self._has_room, _scopes_of(request, b)))]
        if len(left) < len(backends):
            self._wake()
        return left

    def wait_for(self, request: Request) -> Wait:
        """The wait of a request that has no permit. A tenant with a limit waits apart."""
        has_own_limit = f"tenant:{request.tenant.name}" in self._scopes
        return WAIT_FOR_PERMIT._replace(scope=Scope.FLOW) if has_own_limit else WAIT_FOR_PERMIT

    def take(self, lease: Lease) -> None:
        self._counted[lease] = names = _scopes_of(lease.request, lease.backend)
        self._used.update(names)

    def give_back(self, lease: Lease) -> None:
        for name in self._counted.pop(lease):
            self._used[name] -= 1
            if not self._used[name]:
                del self._used[name]

    def receive(self, replica: str, demand: Demand) -> None:
        if demand.limit or demand.scope in self._scopes:
            scope = self._scope(demand.scope)
            scope.others[replica] = demand
            scope.update_limit()
            self._wake()

    def forget(self, replica: str) -> None:
        for scope in self._scopes.values():
            scope.others.pop(replica, None)
            scope.update_limit()

    def give_up(self) -> None:
        for scope in self._scopes.values():
            scope.limit = scope.own_limit = 0

    def sync(self, is_heartbeat: bool) -> tuple[Script | None, list[Demand]]:
        """The script that renews or changes the permits, and the demands to publish after it."""
        asked: dict[str, tuple[int, int, int]] = {}
        demands, waiting = [], self._waiting() if self._scopes else {}
        for name, scope in self._scopes.items():
            used, published = self._used[name], scope.own
            # While it has permits to spare, whatever waits is waiting for something else.
            num_waiting, since = waiting.get(name, (0, math.inf))
            needed = used + (num_waiting if used >= scope.allowed else min(1, num_waiting))
            needed = min(needed, scope.limit)
            all_needed = published.needed + sum([other.needed for other in scope.others.values()])
            is_tight = used >= scope.allowed or num_waiting or all_needed >= scope.limit
            has_changed = (
                needed != published.needed
                or abs(since - published.waiting_since_unix_s) > _ROTATION_S
            )
            if is_heartbeat or (is_tight and has_changed) or published.limit != scope.own_limit:
                scope.own, scope.is_share_stale = Demand(name, needed, since, scope.own_limit), True
            wanted = scope.allowed
            if scope.is_share_stale:
                shares = fair_shares(scope.limit, scope.others | {self._replica: scope.own})
                wanted = shares[self._replica]
                scope.allowed, scope.is_share_stale = min(scope.allowed, wanted), False
            held = max(scope.allowed, used)
            if is_heartbeat or wanted > scope.allowed or held != scope.recorded:
                asked[name] = scope.limit, held, wanted
            if scope.own is not published or held < scope.recorded:
                demands.append(scope.own)
        script = self._script(asked) if asked else None
        self._scopes = {name: scope for name, scope in self._scopes.items() if scope.limit}
        return script, demands

    def _scope(self, name: str) -> _Scope:
        return self._scopes.setdefault(name, _Scope(Demand(name, 0, math.inf)))

    def _script(self, asked: Mapping[str, tuple[int, int, int]]) -> Script:
        scopes = [(self._scopes[name], held) for name, (_, held, _) in asked.items()]

        def on_reply(granted: Sequence[int]) -> None:
            for (scope, held), permits in zip(scopes, granted, strict=True):
                scope.allowed, scope.recorded = min(permits, scope.limit), max(held, permits)

        keys = [self._settings.key("permits", name) for name in asked]
        lease_ms = round(self._settings.expiry_s * 1000)
        figures = [figure for each in asked.values() for figure in each]
        return Script(_SCRIPT, keys, [self._replica, lease_ms, *figures], on_reply)

    def _waiting(self) -> dict[str, tuple[int, float]]:
        """For each scope, the number of requests that wait for a permit, and since when."""
        found: dict[str, tuple[int, float]] = {}
        unix_offset_s = time.time() - self._scheduler.clock()
        for head, length, wait in self._scheduler.waiting.flows():
            lacks_permit = wait is not None and wait.held_by == WAIT_FOR_PERMIT.held_by
            for name in self._wanted_by(head) if lacks_permit else ():
                count, since = found.get(name, (0, math.inf))
                found[name] = count + length, min(since, head.queued_at + unix_offset_s)
        return found

    def _wanted_by(self, ticket: Ticket) -> list[str]:
        """The scopes in which a waiting request needs a permit.

        If some limits are reached over all replicas, only those count, as other permits would lie
        unused.
        """
        in_flight, class_name = self._scheduler.in_flight, ticket.request.request_class.name
        tenant_name = ticket.request.tenant.name
        able = self._scheduler.candidates(ticket.request, ticket.avoid, ticket.only)
        idlest = heapq.nsmallest(_BACKENDS_ASKED, able, key=attrgetter("num_in_flight"))
        kinds = [
            {_ALL: in_flight.total},
            {f"tenant:{tenant_name}": in_flight.by_tenant[tenant_name]},
            {f"class:{class_name}": in_flight.by_class[class_name]},
            {f"backend:{backend.key}": backend.num_in_flight for backend in idlest},
        ]
        reached = [kind for kind in kinds if all(map(self._is_reached, kind, kind.values()))]
        return [name for kind in reached or kinds for name in kind]

    def _is_reached(self, name: str, num_in_flight: int) -> bool:
        return name in self._scopes and 0 < self._scopes[name].limit <= num_in_flight

    def _has_room(self, name: str) -> bool:
        scope = self._scopes.get(name)
        return scope is None or not scope.limit or self._used[name] < scope.allowed


def _scopes_of(request: Request, backend: Backend) -> list[str]:
    shared = [_ALL, f"class:{request.request_class.name}", f"tenant:{request.tenant.name}"]
    shared = [] if request.stage == "prefill" else shared
    return [*shared, f"backend:{backend.key}"]
