"""The engine's metrics, under vLLM's names, and its part of each request's trace."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from backends.engine.api.generation import Generation
from backends.engine.engine import Engine, EngineError
from tracing.destination import find_destination
from tracing.metrics import WAIT_BOUNDS_S
from tracing.otlp import SpanWriter, Trace
from tracing.settings import TracingSettings
from tracing.tracer import Tracer


class Telemetry:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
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
                f"vllm:request_{phase}_time_seconds",
                f"Time in the {phase} phase",
                ["model_name"],
                buckets=WAIT_BOUNDS_S,
                registry=self.registry,
            ).labels(engine.model_name)
            for phase in ("queue", "prefill", "decode")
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
        self.tracer.export(trace, spans.encode)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        blocks, totals = scheduler.blocks, scheduler.totals
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - blocks.num_free / blocks.num_blocks,
        }
        counters = {
            "prompt_tokens": totals.prompt_tokens,
            "generation_tokens": totals.output_tokens,
            "prefix_cache_queries": totals.prompt_tokens,
            "prefix_cache_hits": totals.cached_tokens,
            "num_preemptions": totals.preemptions,
        }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value in values.items():
                family = kind(f"vllm:{name}", name.replace("_", " "), labels=["model_name"])
                family.add_metric([self._engine.model_name], value)
                yield family
        labels = ["block_size", "num_gpu_blocks", "enable_prefix_caching"]
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache", labels=labels)
        info.add_metric([str(blocks.block_tokens), str(blocks.num_blocks), "True"], 1)
        yield info
