"""The engine's metrics, under vLLM's names, and its part of each request's trace."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from backends.engine.api.generation import Generation
from backends.engine.api.leases import Leases
from backends.engine.api.peers import TransferPeers
from backends.engine.engine import Engine, EngineError
from tracing.destination import find_destination
from tracing.metrics import WAIT_BOUNDS_S
from tracing.otlp import SpanWriter, Trace
from tracing.settings import TracingSettings
from tracing.tracer import Tracer

_PHASE_HISTOGRAMS = {
    "queue": "vllm:request_queue_time_seconds",
    "kv_transfer": "vllm:nixl_xfer_time_seconds",
    "prefill": "vllm:request_prefill_time_seconds",
    "decode": "vllm:request_decode_time_seconds",
}
_HELP = {
    "num_requests_running": "Requests in the running batch",
    "num_requests_waiting": "Requests that wait to start, or for a KV transfer",
    "kv_cache_usage_perc": "Share of the KV cache that requests hold, from 0 to 1",
    "prompt_tokens": "Prompt tokens of the requests that have started",
    "generation_tokens": "Output tokens that were generated",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache",
    "prefix_cache_hits": "Prompt tokens that were found in the prefix cache",
    "external_prefix_cache_queries": "Prompt tokens asked of another engine or the CPU tier",
    "external_prefix_cache_hits": "Prompt tokens received from another engine or the CPU tier",
    "nixl_num_failed_transfers": "KV transfers to this engine that failed",
    "nixl_num_kv_expired_reqs": "Leases on KV blocks that expired before a decoder released them",
    "num_preemptions": "Times that a running request was stopped to free KV blocks",
}


class Telemetry:
    def __init__(self, engine: Engine, leases: Leases, peers: TransferPeers) -> None:
        self._engine = engine
        self._leases = leases
        self._peers = peers
        settings = TracingSettings()
        try:
            destination = find_destination(settings)
        except ValueError as error:
            raise EngineError(str(error)) from None
        self.tracer = Tracer(settings, destination, Counter(), default_service="tokenlane-engine")
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._phase_times = {
            phase: Histogram(
                name,
                f"Time in the {phase} phase",
                ["model_name"],
                buckets=WAIT_BOUNDS_S,
                registry=self.registry,
            ).labels(engine.model_name)
            for phase, name in _PHASE_HISTOGRAMS.items()
        }

    def record(self, generation: Generation, trace: Trace) -> None:
        now = time.monotonic()
        spans = SpanWriter(trace, now, time.time_ns())
        attributes: dict[str, object] = {
            "gen_ai.request.model": self._engine.model_name,
            "gen_ai.usage.input_tokens": generation.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": generation.cached_tokens,
            "gen_ai.usage.output_tokens": generation.output_tokens,
            "gen_ai.response.finish_reasons": [
                choice.finish_reason or "abort" for choice in generation.choices
            ],
        }
        spans.server("engine", generation.arrived_at, now, attributes, error=None)
        for phase, (start, end) in generation.phases.items():
            self._phase_times[phase].observe(end - start)
            spans.child(f"engine {phase}", start, end, {})
        if trace.is_sampled:
            self.tracer.export(spans.encode())

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        blocks, totals = scheduler.blocks, scheduler.totals
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting) + len(scheduler.receiving),
            "kv_cache_usage_perc": 1 - blocks.num_free / blocks.num_blocks,
        }
        counters = {
            "prompt_tokens": totals.prompt_tokens,
            "generation_tokens": totals.output_tokens,
            "prefix_cache_queries": totals.prompt_tokens,
            "prefix_cache_hits": totals.cached_tokens,
            "external_prefix_cache_queries": totals.wanted_tokens,
            "external_prefix_cache_hits": totals.received_tokens,
            "nixl_num_failed_transfers": self._peers.num_failed,
            "nixl_num_kv_expired_reqs": self._leases.num_expired,
            "num_preemptions": totals.preemptions,
        }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value in values.items():
                family = kind(f"vllm:{name}", _HELP[name], labels=["model_name"])
                family.add_metric([self._engine.model_name], value)
                yield family
        yield self._prompt_tokens_by_source()
        yield self._leased_blocks()
        yield self._cache_config()

    def _cache_config(self) -> Metric:
        blocks = self._engine.scheduler.blocks
        config = {
            "block_size": str(blocks.block_tokens),
            "num_gpu_blocks": str(blocks.num_blocks),
            "enable_prefix_caching": "True",
        }
        if offload_bytes := self._engine.offload_bytes:
            config["kv_offloading_size"] = f"{offload_bytes / 2**30:.6g}"
        info = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's settings, as labels", labels=list(config)
        )
        info.add_metric(list(config.values()), 1)
        return info

    def _prompt_tokens_by_source(self) -> Metric:
        totals, labels = self._engine.scheduler.totals, ["model_name", "source"]
        family = CounterMetricFamily(
            "vllm:prompt_tokens_by_source",
            "Prompt tokens, by where their KV came from",
            labels=labels,
        )
        for source, value in (
            ("local_compute", totals.computed_prompt_tokens),
            ("local_cache_hit", totals.cached_tokens),
            ("external_kv_transfer", totals.received_tokens),
        ):
            family.add_metric([self._engine.model_name, source], value)
        return family

    def _leased_blocks(self) -> Metric:
        leased = {block for sequence in self._engine.scheduler.leased for block in sequence.blocks}
        name, meaning = "tokenlane_engine_leased_blocks", "Blocks held for a decoder to read"
        family = GaugeMetricFamily(name, meaning, labels=["model_name"])
        family.add_metric([self._engine.model_name], len(leased))
        return family
