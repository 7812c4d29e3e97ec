"""Prometheus figures of the proxy's present state, read when /metrics is asked for."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from backends.kv_events.feed import Feed
from backends.server import Server
from policies.scheduler.demand import backends_needed
from proxy.server.service import Service

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica

_BY_BACKEND: dict[str, tuple[str, Callable[[Server], float]]] = {
    "up": ("Passing its probes", lambda server: server.is_up),
    "ejected": ("Set aside for faults in real traffic", lambda server: server.health.is_ejected),
    "draining": ("Taking no new requests, by an admin's order", lambda server: server.is_draining),
    "in_flight": ("This proxy's requests there", lambda server: server.num_own),
    "pending_prefill_tokens": (
        "Uncached prompt tokens with no first token yet",
        lambda server: server.pending_prefill_tokens,
    ),
    "shadow_tokens": (
        "Tokens taken to be in its cache",
        lambda server: server.approximate.num_tokens,
    ),
    "reporting": ("Its metrics are readable", lambda server: server.report is not None),
}
_REPORTED = {
    "engine_running": "num_running",
    "engine_waiting": "num_waiting",
    "kv_usage": "kv_usage",
    "kv_capacity_tokens": "kv_capacity_tokens",
}


class ServiceCollector:
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, scheduler = self._service, self._service.scheduler
        service.recorder.flush()
        yield from service.recorder.metrics.collect()
        for name, (description, read) in _BY_BACKEND.items():
            values = {server.name: read(server) for server in service.fleet.servers}
            yield _gauge(f"tokenlane_backend_{name}", description, "backend", values)
        reports = {server.name: server.report for server in service.fleet.servers if server.report}
        for name, field in _REPORTED.items():
            values = {backend: getattr(report, field) for backend, report in reports.items()}
            yield _gauge(f"tokenlane_backend_{name}", "By its own metrics", "backend", values)
        yield from _fleet_metrics(service)
        if service.replica:
            yield from _redis_metrics(service.replica)
        if service.fleet.feeds:
            yield from _feed_metrics(service.fleet.feeds.values())

        zeros = {request_class.name: 0 for request_class in scheduler.rules.classes}
        waiting = Counter(ticket.request.request_class.name for ticket in scheduler.waiting)
        in_flight = scheduler.knowledge.in_flight_by_class - scheduler.knowledge.remote_by_class
        yield _gauge("tokenlane_waiting", "In the queue", "class", {**zeros, **waiting})
        yield _gauge("tokenlane_in_flight", "On a backend", "class", {**zeros, **in_flight})
        yield GaugeMetricFamily(
            "tokenlane_prefix_index_blocks",
            "Held over all backends",
            scheduler.knowledge.prefix_index.num_blocks,
        )
        is_current = not (service.last_reload and service.last_reload.error)
        yield GaugeMetricFamily(
            "tokenlane_config_current", "0 while the file is refused", is_current
        )
        yield CounterMetricFamily(
            "tokenlane_loop_lag_seconds",
            "The event loop ran late",
            service.recorder.loop_watch.total_lag_s,
        )
        is_saturated = service.recorder.loop_watch.is_saturated
        yield GaugeMetricFamily("tokenlane_saturated", "1 while short of CPU", is_saturated)
        buffered_bytes = service.budgets.buffered_bytes
        yield GaugeMetricFamily("tokenlane_buffered_bytes", "Of request bodies", buffered_bytes)
        yield _counter("tokenlane_config_reloads", "Reloads", "result", service.reloads)
        yield _counter(
            "tokenlane_policy_errors", "Calls that failed", "policy", service.policy_errors
        )
        yield _counter("tokenlane_traces", "Sampled requests", "result", service.traces)
        yield _counter("tokenlane_records", "Requests to record", "result", service.records)


def _fleet_metrics(service: Service) -> Iterator[Metric]:
    servers, sources = service.fleet.servers, service.discovery.status
    needed = backends_needed(servers, service.clock())
    usable = Counter(server.role for server in servers if server.is_usable)
    yield _gauge("tokenlane_backends_needed", "For the present load", "role", needed)
    by_role = {role: usable[role] for role in needed}
    yield _gauge("tokenlane_backends_usable", "Up and not draining", "role", by_role)
    found = {source.name: source.backends for source in sources}
    yield _gauge("tokenlane_discovered_backends", "As last found", "source", found)
    is_up = {source.name: source.error is None for source in sources}
    yield _gauge("tokenlane_discovery_up", "0 while it has an error", "source", is_up)


def _redis_metrics(replica: "Replica") -> Iterator[Metric]:
    yield GaugeMetricFamily("tokenlane_redis_up", "0 when alone", replica.state == "connected")
    yield GaugeMetricFamily("tokenlane_replicas", "With this one", replica.num_replicas)
    yield CounterMetricFamily("tokenlane_redis_outages", "That began", replica.num_outages)
    yield CounterMetricFamily("tokenlane_redis_commands", "Sent", replica.num_commands)


def _feed_metrics(feeds: Collection[Feed]) -> Iterator[Metric]:
    trusted = {feed.server.name: feed.cache.fallback is None for feed in feeds}
    yield _gauge("tokenlane_backend_kv_events_trusted", "Whole and fresh", "backend", trusted)
    matches = CounterMetricFamily(
        "tokenlane_cache_lookups",
        "Dispatches, as exact or by why they fell back to the shadow cache",
        labels=["backend", "basis"],
    )
    waits = SummaryMetricFamily(
        "tokenlane_tokenize_seconds", "That requests waited for its /tokenize", labels=["backend"]
    )
    for feed in feeds:
        for basis, count in feed.cache.dispatches.items():
            matches.add_metric([feed.server.name, basis], count)
        waits.add_metric([feed.server.name], feed.tokens.num_calls, feed.tokens.total_s)
    yield from (matches, waits)


def _gauge(name: str, description: str, label: str, values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _counter(name: str, description: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
