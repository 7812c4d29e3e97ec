"""The proxy's present state, as JSON for the dashboard and the admin routes."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from backends.endpoint import Endpoint
from backends.kv_events.feed import Feed
from backends.server import Server
from backends.simulated.learnt_profile import learnt_profile
from policies.scheduler.residency import Residency
from proxy.admin.replies import Json
from proxy.admin.state import ProxyState

_STATES = ("up", "ejected", "down", "draining", "drained")
_OVER_RANKS: Mapping[str, Callable[[list[Any]], object]] = {
    "state": partial(min, key=_STATES.index),
    "in_flight": sum,
    "own_in_flight": sum,
    "pending_prefill_tokens": sum,
    "engine_waiting": sum,
    "kv_usage": max,
    "kv_capacity_tokens": sum,
    "shadow_tokens": sum,
}


def status_of(state: ProxyState) -> Json:
    scheduler, now = state.scheduler, state.scheduler.clock()
    waiting = Counter(ticket.request.request_class.name for ticket in scheduler.waiting)
    oldest = min(scheduler.waiting, key=attrgetter("queued_at"), default=None)
    in_flight, rules = scheduler.in_flight.by_class, scheduler.rules
    names = dict.fromkeys([*(each.name for each in rules.classes), *waiting, *+in_flight])
    return {
        "ready": state.is_ready,
        "saturated": state.recorder.loop_watch.is_saturated,
        "backends": [
            endpoint_status(endpoint, state.fleet.feeds) for endpoint in state.fleet.endpoints
        ],
        "queue": {
            "waiting": len(scheduler.waiting),
            "held": len(scheduler.waiting.held_until),
            "longest_wait_ms": oldest and (now - oldest.queued_at) * 1000,
        },
        "classes": [
            {"name": name, "waiting": waiting[name], "in_flight": in_flight[name]}
            | {"own_in_flight": in_flight[name] - scheduler.in_flight.remote_by_class[name]}
            for name in names
        ],
        "sessions": _session_status(scheduler.residency),
        "policies": {
            "admission": [each.name for each in rules.admission],
            "queue": rules.queue.name,
            "routing": rules.routing.name,
        },
        "discovery": [source._asdict() for source in state.discovery.status],
        "redis": _redis_status(state),
        "last_reload": state.reloads.last and state.reloads.last._asdict(),
    }


def endpoint_status(endpoint: Endpoint, feeds: Mapping[Server, Feed] | None = None) -> Json:
    """The status of one backend. With ranks, it has their totals and each one under `ranks`."""
    ranks = [_backend_status(server) for server in endpoint.servers]
    if feeds is not None:
        for status, server in zip(ranks, endpoint.servers, strict=True):
            status["kv_events"] = _feed_status(feeds.get(server))
    status = ranks[0] | {
        "name": endpoint.name,
        "asleep": endpoint.is_asleep,
        "unlisted_models": endpoint.models.unlisted,
        "ranks": None,
    }
    if len(ranks) > 1:
        for key, combine in _OVER_RANKS.items():
            known = [each[key] for each in ranks if each[key] is not None]
            status[key] = combine(known) if known else None
        status["ranks"] = [{"rank": number} | each for number, each in enumerate(ranks)]
    return status


def _backend_status(server: Server) -> Json:
    report, costs = server.backend.report, server.backend.batch.model.costs
    return {
        "state": _state(server),
        "role": server.backend.role,
        "models": server.backend.models and sorted(server.backend.models),
        "in_flight": server.backend.num_in_flight,
        "own_in_flight": server.backend.num_own,
        "pending_prefill_tokens": server.backend.pending_prefill_tokens,
        "engine_waiting": report and report.num_waiting,
        "kv_usage": report and report.kv_usage,
        "kv_capacity_tokens": report and report.kv_capacity_tokens,
        "shadow_tokens": server.backend.approximate.num_tokens,
        "cache_tokens": server.backend.cache_tokens,
        "reload_tokens_per_s": (token_s := server.backend.cpu_tier.reload_token_s) and 1 / token_s,
        "step_ms": costs and (costs.step_s + costs.answer_s) * 1000,
        "prefill_tokens_per_s": costs and 1 / costs.prefill_token_s,
        "profile": learnt_profile(server.backend),
    }


def _session_status(residency: Residency) -> Json:
    load, (num_waiting, waiting_tokens) = residency.load(), residency.own_deferred_tokens
    return {
        "live": load.num_live,
        "live_tokens": load.live_tokens,
        "cache_tokens": load.cache_tokens,
        "waiting": num_waiting,
        "waiting_tokens": waiting_tokens,
        "waits": residency.num_waits,
        "waits_at_bound": residency.num_waits_at_bound,
    }


def _redis_status(state: ProxyState) -> Json | None:
    if (replica := state.replica) is None:
        return None
    return {
        "state": replica.link.state,
        "error": replica.link.error,
        "replicas": replica.num_replicas,
        "fallback_share": replica.fallback_share,
    }


def _feed_status(feed: Feed | None) -> Json | None:
    if feed is None:
        return None
    fallback, tokens = feed.fallback, feed.tokens
    return {
        "matching": "shadow" if fallback else "exact",
        "reason": fallback,
        "detail": fallback and feed.explain(fallback),
        "tokens": sum(rank.num_blocks * rank.block_tokens for rank in feed.cache.ranks),
        "dispatches": feed.cache.dispatches,
        "mean_tokenize_ms": tokens.total_s / tokens.num_calls * 1000 if tokens.num_calls else None,
    }


def _state(server: Server) -> str:
    if server.backend.is_draining:
        return "draining" if server.backend.num_in_flight else "drained"
    return "down" if not server.backend.is_up else "ejected" if server.health.is_ejected else "up"
