"""The proxy's present state, as the dashboard and the admin routes give it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from backends.discovery.sources import SourceStatus
from backends.endpoint import Endpoint
from backends.kv_events.feed import Feed
from backends.server import Server
from backends.simulated.learnt_profile import learnt_profile
from policies.scheduler.waits import Reason
from proxy.admin.state import ProxyState
from proxy.config.reload import Reload

T = TypeVar("T")
BackendState = Literal["up", "ejected", "down", "draining", "drained"]


class FeedStatus(Struct):
    matching: Literal["exact", "shadow"]
    reason: str | None
    detail: str | None
    tokens: int
    dispatches: dict[str, int]
    mean_tokenize_ms: float | None


class BackendStatus(Struct, kw_only=True):
    """One backend or rank. A backend with ranks has their totals, and each one under `ranks`."""

    name: str
    rank: int | None = None
    state: BackendState
    asleep: bool
    hosted: bool
    role: str
    models: list[str] | None
    unlisted_models: list[str]
    in_flight: int
    own_in_flight: int
    pending_prefill_tokens: int
    engine_waiting: int | None
    kv_usage: float | None
    kv_capacity_tokens: int | None
    shadow_tokens: int
    cache_tokens: int | None
    step_ms: float | None
    slowness: float | None
    prefill_tokens_per_s: float | None
    profile: dict[str, object]
    kv_events: FeedStatus | None
    ranks: "list[BackendStatus] | None" = None


class ClassStatus(Struct):
    name: str
    waiting: int = 0
    in_flight: int = 0
    own_in_flight: int = 0


class QueueStatus(Struct):
    waiting: int
    held: int
    longest_wait_ms: float | None


class SessionStatus(Struct):
    live: int
    live_tokens: int
    cache_tokens: int
    waiting: int
    waiting_tokens: int
    waits: int
    waits_at_bound: int
    later_turns: int
    cold_turns: int
    """The turns after a session's first, and those that had to compute its history again."""


class RedisStatus(Struct):
    state: str
    error: str | None
    replicas: int
    fallback_share: float


class PolicyNames(Struct):
    admission: list[str]
    queue: str
    routing: str
    since_unix_s: float
    """When the config that chose them came into force."""


class ProxyStatus(Struct, kw_only=True):
    ready: bool
    saturated: bool
    workers: int = 1
    backends: list[BackendStatus]
    queue: QueueStatus
    classes: list[ClassStatus]
    sessions: SessionStatus
    policies: PolicyNames
    discovery: list[SourceStatus]
    redis: RedisStatus | None
    last_reload: Reload | None


def status_of(state: ProxyState) -> ProxyStatus:
    scheduler, replica, now = state.scheduler, state.replica, state.scheduler.clock()
    waiting = Counter(ticket.request.request_class.name for ticket in scheduler.waiting)
    oldest = min(scheduler.waiting, key=attrgetter("queued_at"), default=None)
    in_flight, rules, residency = scheduler.in_flight.by_class, scheduler.rules, scheduler.residency
    own = in_flight - scheduler.in_flight.remote_by_class
    names = dict.fromkeys([*(each.name for each in rules.classes), *waiting, *+in_flight])
    load, link = residency.load(), replica and replica.link
    return ProxyStatus(
        ready=state.is_ready,
        saturated=state.recorder.loop_watch.is_saturated,
        backends=[endpoint_status(each, state.fleet.feeds) for each in state.fleet.endpoints],
        queue=QueueStatus(
            len(scheduler.waiting),
            len(scheduler.waiting.timed[Reason.HOLD]),
            (now - oldest.queued_at) * 1000 if oldest else None,
        ),
        classes=[ClassStatus(name, waiting[name], in_flight[name], own[name]) for name in names],
        sessions=SessionStatus(
            *(load.num_live, load.live_tokens, load.cache_tokens),
            *residency.own_deferred_tokens,
            *(residency.num_waits, residency.num_waits_at_bound),
            *(
                scheduler.estimates.sessions.num_later_turns,
                scheduler.estimates.sessions.num_cold_turns,
            ),
        ),
        policies=PolicyNames(
            [each.name for each in rules.admission],
            rules.queue.name,
            rules.routing.name,
            state.reloads.applied_unix_s,
        ),
        discovery=state.discovery.status,
        redis=RedisStatus(link.state, link.error, replica.num_replicas, replica.fallback_share)
        if replica and link
        else None,
        last_reload=state.reloads.last,
    )


def endpoint_status(endpoint: Endpoint, feeds: Mapping[Server, Feed]) -> BackendStatus:
    first, *_ = ranks = [_rank_status(server, feeds.get(server)) for server in endpoint.servers]
    if len(ranks) == 1:
        return first

    def over_ranks(name: str, combine: Callable[[list[float]], float] = sum) -> float | None:
        known = [value for each in ranks if (value := getattr(each, name)) is not None]
        return combine(known) if known else None

    summed = "in_flight", "own_in_flight", "pending_prefill_tokens", "engine_waiting"
    return replace(
        first,
        rank=None,
        ranks=ranks,
        state=min((each.state for each in ranks), key=get_args(BackendState).index),
        kv_usage=over_ranks("kv_usage", max),
        **{name: over_ranks(name) for name in (*summed, "kv_capacity_tokens", "shadow_tokens")},
    )


def _rank_status(server: Server, feed: Feed | None) -> BackendStatus:
    backend, report, costs = server.backend, server.backend.report, server.backend.batch.model.costs
    state: BackendState = (
        "down" if not backend.is_up else "ejected" if server.health.is_ejected else "up"
    )
    if backend.is_draining:
        state = "draining" if backend.num_in_flight else "drained"
    return BackendStatus(
        name=server.name,
        rank=server.rank,
        state=state,
        asleep=server.endpoint.is_asleep,
        hosted=backend.is_hosted,
        role=backend.role,
        models=None if backend.models is None else sorted(backend.models),
        unlisted_models=server.endpoint.models.unlisted,
        in_flight=backend.num_in_flight,
        own_in_flight=backend.num_own,
        pending_prefill_tokens=backend.pending_prefill_tokens,
        engine_waiting=report.num_waiting if report else None,
        kv_usage=report.kv_usage if report else None,
        kv_capacity_tokens=report.kv_capacity_tokens if report else None,
        shadow_tokens=backend.approximate.num_tokens,
        cache_tokens=backend.cache_tokens,
        step_ms=costs.decode_s(1, 0) * 1000 if costs else None,
        slowness=backend.batch.model.slowness,
        prefill_tokens_per_s=1 / costs.token_s if costs else None,
        profile=learnt_profile(backend),
        kv_events=_feed_status(feed) if feed else None,
    )


def _feed_status(feed: Feed) -> FeedStatus:
    fallback, tokens = feed.fallback, feed.tokens
    return FeedStatus(
        "shadow" if fallback else "exact",
        fallback,
        fallback and feed.explain(fallback),
        sum(rank.num_blocks * rank.block_tokens for rank in feed.cache.ranks),
        feed.cache.dispatches,
        tokens.total_s / tokens.num_calls * 1000 if tokens.num_calls else None,
    )


# One view of all workers.


def merged_status(everyone: Sequence[ProxyStatus]) -> ProxyStatus:
    own, queues = everyone[0], [each.queue for each in everyone]
    # The live sessions and their tokens are shared through Redis, but each counts its waits.
    counted = "waiting", "waiting_tokens", "waits", "waits_at_bound", "later_turns", "cold_turns"
    reloads = [each.last_reload for each in everyone if each.last_reload]
    return replace(
        own,
        workers=len(everyone),
        saturated=any(each.saturated for each in everyone),
        last_reload=max(reloads, key=attrgetter("unix_s"), default=None),
        queue=replace(
            own.queue,
            longest_wait_ms=max(each.longest_wait_ms or 0 for each in queues) or None,
            **sums(queues, "waiting", "held"),
        ),
        sessions=replace(own.sessions, **sums([each.sessions for each in everyone], *counted)),
        classes=[
            replace(alike[0], **sums(alike, "waiting"), **_all_in_flight(alike))
            for alike in grouped((each.classes for each in everyone), attrgetter("name"))
        ],
        backends=[
            merged_backend(alike)
            for alike in grouped((each.backends for each in everyone), attrgetter("name"))
        ],
    )


def merged_backend(alike: Sequence[BackendStatus]) -> BackendStatus:
    merged = replace(alike[0], **_all_in_flight(alike))
    is_busy = merged.own_in_flight and merged.state == "drained"
    return replace(merged, state="draining") if is_busy else merged


def _all_in_flight(alike: Sequence[BackendStatus] | Sequence[ClassStatus]) -> dict[str, int]:
    """All workers' requests in flight, which no one of them has while Redis is down."""
    own = sum(each.own_in_flight for each in alike)
    return {"own_in_flight": own, "in_flight": max(own, alike[0].in_flight)}


def grouped(lists: Iterable[list[T]], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in (item for each in lists for item in each):
        groups[key(item)].append(item)
    return list(groups.values())


def sums(items: Sequence[object], *names: str) -> dict[str, Any]:
    return {name: sum(getattr(each, name) for each in items) for name in names}
