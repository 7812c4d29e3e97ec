"""The Prometheus metrics of the proxy's present state, which are read at each scrape."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.samples import Sample

from backends.fleet import Fleet
from backends.kv_events.feed import Feed
from backends.server import Server
from policies.scheduler.demand import Trend, backends_needed
from policies.scheduler.residency import Residency
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import WAIT_FOR_BACKEND
from proxy.admin.state import ProxyState
from tracing.tasks import failure_counts

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica


_MAX_UNKNOWN_MODELS, _MAX_NAME_LENGTH = 16, 256
Trends = dict[Hashable, Trend]
Family = tuple[str, str, str, list[tuple[str, dict[str, str], str]]]
"""Name, description, type and samples. Values are text, as JSON has no NaN."""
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


class StateCollector:
    def __init__(self, state: ProxyState) -> None:
        self._state = state
        self._trends: Trends = {}

    def collect(self) -> Iterator[Metric]:
        state = self._state
        state.recorder.flush()
        yield from state.recorder.metrics.collect()
        yield from state.recorder.usage.collect()
        yield from backend_metrics(state.fleet)
        yield from _fleet_metrics(state, self._trends)
        yield from _scheduler_metrics(state.scheduler)
        yield from _process_metrics(state)
        yield from _session_metrics(state.scheduler.residency)
        if state.replica:
            yield from _redis_metrics(state.replica)


def _scheduler_metrics(scheduler: Scheduler) -> Iterator[Metric]:
    zeros = {request_class.name: 0 for request_class in scheduler.rules.classes}
    waiting = Counter(ticket.request.request_class.name for ticket in scheduler.waiting)
    in_flight = scheduler.in_flight.by_class - scheduler.in_flight.remote_by_class
    yield _gauge(
        "tokenlane_waiting", "Requests in the proxy's queue", "class", {**zeros, **waiting}
    )
    yield _gauge(
        "tokenlane_in_flight",
        "Requests that this proxy has on backends",
        "class",
        {**zeros, **in_flight},
    )
    yield GaugeMetricFamily(
        "tokenlane_prefix_index_blocks",
        "Blocks in the approximate index, over all backends",
        scheduler.estimates.prefix_index.num_blocks,
    )


def _process_metrics(state: ProxyState) -> Iterator[Metric]:
    is_current = not (state.reloads.last and state.reloads.last.error)
    yield GaugeMetricFamily(
        "tokenlane_config_current",
        "1 if the config in force is the file's, and 0 while the file is invalid",
        is_current,
    )
    yield CounterMetricFamily(
        "tokenlane_loop_lag_seconds",
        "Time by which the event loop ran late",
        state.recorder.loop_watch.total_lag_s,
    )
    is_saturated = state.recorder.loop_watch.is_saturated
    yield GaugeMetricFamily(
        "tokenlane_saturated", "1 while the proxy is short of CPU", is_saturated
    )
    buffered_bytes = state.body_memory.size_bytes
    yield GaugeMetricFamily(
        "tokenlane_buffered_bytes", "Bytes of request bodies held in memory", buffered_bytes
    )
    yield _counter(
        "tokenlane_config_reloads", "Config reloads, by result", "result", state.reloads.counts
    )
    yield _counter(
        "tokenlane_policy_errors",
        "Calls to a policy that failed",
        "policy",
        state.policy_errors,
    )
    yield _counter(
        "tokenlane_traces",
        "Traces of sampled requests, by what became of them",
        "result",
        state.recorder.trace_counts,
    )
    yield _counter(
        "tokenlane_records",
        "Records of requests, by what became of them",
        "result",
        state.recorder.record_counts,
    )
    yield _counter(
        "tokenlane_task_failures", "Times that a background task failed", "task", failure_counts
    )


def _session_metrics(residency: Residency) -> Iterator[Metric]:
    load, num_waiting = residency.load(), residency.own_deferred_tokens[0]
    for name, description, value in [
        ("sessions_live", "Sessions that run, wait or are expected to return", load.num_live),
        ("session_tokens", "Tokens of the live sessions, over all replicas", load.live_tokens),
        ("cache_tokens", "Tokens that the usable backends' caches hold", load.cache_tokens),
        ("room_waiting", "Turns that wait for cache room in this proxy", num_waiting),
    ]:
        yield GaugeMetricFamily(f"tokenlane_{name}", description, value)
    yield CounterMetricFamily(
        "tokenlane_room_waits", "Turns that waited for cache room", residency.num_waits
    )
    yield CounterMetricFamily(
        "tokenlane_room_waits_at_bound",
        "Turns whose wait for cache room reached sessions.max_wait_s",
        residency.num_waits_at_bound,
    )


def _fleet_metrics(state: ProxyState, trends: Trends) -> Iterator[Metric]:
    sources, now = state.discovery.status, state.scheduler.clock()
    # An autoscaler counts servers, so a rank counts as its share of one.
    needed: defaultdict[str, float] = defaultdict(float)
    by_model: defaultdict[tuple[str, str], float] = defaultdict(float)
    usable: Counter[str] = Counter()
    for endpoint in (each for each in state.fleet.endpoints if not each.settings.hosted):
        ranks, role = [server.backend for server in endpoint.servers], endpoint.settings.role
        needed[role] += (share := backends_needed(ranks, now)[role] / len(ranks))
        for model in ranks[0].models or ():
            by_model[model, role] += share
        usable[role] += any(rank.is_usable for rank in ranks)
    for gone in trends.keys() - needed.keys() - by_model.keys():
        del trends[gone]

    def led(key: Hashable, count: float) -> float:
        return trends.setdefault(key, Trend()).lead(count, state.scheduler.rules.start_s, now)

    needed.update({role: led(role, count) for role, count in needed.items()})
    yield _gauge(
        "tokenlane_backends_needed", "Backends that the offered load needs", "role", needed
    )
    for_models = GaugeMetricFamily(
        "tokenlane_model_backends_needed",
        "The same, of the backends that serve a model",
        labels=("model", "role"),
    )
    for labels, count in by_model.items():
        for_models.add_metric(labels, led(labels, count))
    yield for_models
    by_role = {role: usable[role] for role in needed}
    yield _gauge(
        "tokenlane_backends_usable", "Backends that are up and not draining", "role", by_role
    )
    found = {source.name: source.backends for source in sources}
    yield _gauge(
        "tokenlane_discovered_backends",
        "Backends that a discovery source last found",
        "source",
        found,
    )
    is_up = {source.name: source.error is None for source in sources}
    yield _gauge(
        "tokenlane_discovery_up",
        "1 if a discovery source works, and 0 while it has an error",
        "source",
        is_up,
    )
    yield _gauge(
        "tokenlane_waiting_for_backend",
        "Requests that wait because no backend of their model is up",
        "model",
        _waiting_for_backend(state),
    )


def _waiting_for_backend(state: ProxyState) -> dict[str, int]:
    """The waiting requests by model. Every known model has a series, for autoscalers to query."""
    counts = Counter[str]()
    for head, length, wait in state.scheduler.waiting.flows():
        if wait is WAIT_FOR_BACKEND:
            counts[head.request.model or ""] += length
    known = {name: counts.pop(name, 0) for name in state.fleet.model_names}
    # A backend that has never been up may serve any name, and clients choose those.
    others = [
        (name, count) for name, count in counts.most_common() if len(name) <= _MAX_NAME_LENGTH
    ]
    return known | dict(others[:_MAX_UNKNOWN_MODELS])


def _redis_metrics(replica: "Replica") -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "tokenlane_redis_up", "1 if Redis is reachable", replica.link.is_connected
    )
    yield GaugeMetricFamily(
        "tokenlane_replicas", "Replicas that share Redis, including this one", replica.num_replicas
    )
    yield CounterMetricFamily(
        "tokenlane_redis_outages", "Times that Redis became unreachable", replica.link.num_outages
    )
    yield CounterMetricFamily(
        "tokenlane_redis_commands", "Commands sent to Redis", replica.link.num_commands
    )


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


def as_families(metrics: Iterable[Metric]) -> list[Family]:
    return [
        (each.name, each.documentation, each.type, [*map(_as_text, each.samples)])
        for each in metrics
    ]


def _as_text(sample: Sample) -> tuple[str, dict[str, str], str]:
    return sample.name, sample.labels, str(float(sample.value))


def merged_metrics(by_worker: Mapping[int, Sequence[Family]]) -> list[Metric]:
    """All workers' metrics, with a `worker` label. In a sum, a restart would look like a reset."""
    merged: dict[str, Metric] = {}
    for number, families in sorted(by_worker.items()):
        for name, description, kind, samples in families:
            metric = merged.setdefault(name, Metric(name, description, kind))
            for sample_name, labels, value in samples:
                metric.add_sample(sample_name, labels | {"worker": str(number)}, float(value))
    return list(merged.values())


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
