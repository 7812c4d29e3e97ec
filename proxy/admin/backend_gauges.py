"""The Prometheus metrics that have a series for each backend, or for each of its ranks."""

from collections.abc import Callable, Collection, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from backends.fleet import Fleet
from backends.kv_events.feed import Feed
from backends.server import Server

_BY_BACKEND: dict[str, tuple[str, Callable[[Server], float]]] = {
    "up": ("1 if the backend passes its probes", lambda server: server.backend.is_up),
    "asleep": ("1 if the engine says that it is asleep", lambda server: server.endpoint.is_asleep),
    "unlisted_models": (
        "Models that the config gives the backend, and that it does not list",
        lambda server: len(server.endpoint.models.unlisted),
    ),
    "ejected": (
        "1 if the backend is ejected for faults in real traffic",
        lambda server: server.health.is_ejected,
    ),
    "draining": (
        "1 if an admin has drained the backend",
        lambda server: server.backend.is_draining,
    ),
    "in_flight": (
        "Requests that this proxy has on the backend",
        lambda server: server.backend.num_own,
    ),
    "pending_prefill_tokens": (
        "Uncached prompt tokens that the backend has yet to compute",
        lambda server: server.backend.pending_prefill_tokens,
    ),
    "shadow_tokens": (
        "Tokens in the approximate index of the backend's cache",
        lambda server: server.backend.approximate.num_tokens,
    ),
    "reporting": (
        "1 if the backend's metrics are readable",
        lambda server: server.backend.report is not None,
    ),
}
_REPORTED = {
    "engine_running": ("num_running", "Requests that the backend says it is running"),
    "engine_waiting": ("num_waiting", "Requests that the backend says are in its own queue"),
    "kv_usage": ("kv_usage", "Share of its KV cache that the backend says is in use"),
    "kv_capacity_tokens": ("kv_capacity_tokens", "Size of the backend's KV cache, in tokens"),
}


def backend_metrics(fleet: Fleet) -> Iterator[Metric]:
    for name, (description, read) in _BY_BACKEND.items():
        yield _backend_gauge(name, description, {server: read(server) for server in fleet.servers})
    reports = {server: server.backend.report for server in fleet.servers}
    for name, (field, description) in _REPORTED.items():
        values = {server: getattr(each, field) for server, each in reports.items() if each}
        yield _backend_gauge(name, description, values)
    if fleet.feeds:
        yield from _feed_metrics(fleet.feeds.values())


def _feed_metrics(feeds: Collection[Feed]) -> Iterator[Metric]:
    trusted = {feed.server: feed.cache.fallback is None for feed in feeds}
    yield _backend_gauge(
        "kv_events_trusted", "1 if the backend's KV events are complete and current", trusted
    )
    matches = CounterMetricFamily(
        "tokenlane_cache_lookups",
        "Cache lookups at dispatch, by whether they used KV events or why they did not",
    )
    waits = SummaryMetricFamily(
        "tokenlane_tokenize_seconds", "Time that requests waited for the backend's /tokenize"
    )
    for feed in feeds:
        labels = _labels_of(feed.server)
        for basis, count in feed.cache.dispatches.items():
            matches.add_sample(f"{matches.name}_total", labels | {"basis": basis}, count)
        waits.add_sample(f"{waits.name}_count", labels, feed.tokens.num_calls)
        waits.add_sample(f"{waits.name}_sum", labels, feed.tokens.total_s)
    yield from (matches, waits)


def _labels_of(server: Server) -> dict[str, str]:
    return {"backend": server.name} | ({} if server.rank is None else {"rank": str(server.rank)})


def _backend_gauge(name: str, description: str, values: Mapping[Server, float | None]) -> Metric:
    family = GaugeMetricFamily(f"tokenlane_backend_{name}", description)
    for server, value in values.items():
        if value is not None:
            family.add_sample(family.name, _labels_of(server), value)
    return family
