"""Places each request in a trace, and hands it to the exporter when it has ended."""

import os
from collections import Counter
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.sampling import Decision, ParentBasedTraceIdRatio, Sampler
from opentelemetry.trace import SpanContext, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tracing.export import ExportLimits, ExportQueue
from tracing.settings import TracingSettings
from tracing.spans import RequestSpans, Trace, new_id
from tracing.timeline import Timeline

_PROPAGATOR = TraceContextTextMapPropagator()
_SAMPLED, _NOT_SAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)


class TracingError(Exception):
    """The settings, or the OTEL_* variables beside them, cannot work."""


class Tracer:
    def __init__(self, settings: TracingSettings, traces: Counter[str]) -> None:
        self.settings = settings
        self._sampler = _sampler(settings)
        self._resource = _resource(settings)
        exporter = _exporter(settings)
        self._queue = ExportQueue(exporter, _limits(settings), traces) if exporter else None

    def begin(self, headers: Mapping[str, str]) -> Trace:
        """Continues the caller's trace if its `traceparent` is valid, and else starts one."""
        context = parent = None
        if "traceparent" in headers:
            context = _PROPAGATOR.extract(headers)
            if (caller := get_current_span(context).get_span_context()).is_valid:
                parent = caller
        trace_id = parent.trace_id if parent else new_id(128)
        is_sampled = (
            self._queue is not None
            and self._sampler.should_sample(context, trace_id, "request").decision
            is Decision.RECORD_AND_SAMPLE
        )
        flags = _SAMPLED if is_sampled else _NOT_SAMPLED
        state = parent.trace_state if parent else None
        return Trace(SpanContext(trace_id, new_id(64), False, flags, state), parent)

    def traceparent(self, trace: Trace) -> str | None:
        """For the backend. With no exporter, the caller's span stays the backend's parent."""
        span = trace.span if self._queue else trace.parent
        return span and f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"

    def end(self, trace: Trace, timeline: Timeline) -> None:
        if self._queue and trace.span.trace_flags.sampled:
            self._queue.put(RequestSpans(timeline, trace, self.settings, self._resource))

    def close(self, wait_s: float) -> None:
        if self._queue:
            self._queue.close(wait_s)


def _sampler(settings: TracingSettings) -> Sampler:
    if settings.sample_ratio is not None:
        return ParentBasedTraceIdRatio(settings.sample_ratio)
    return TracerProvider(shutdown_on_exit=False).sampler  # as OTEL_TRACES_SAMPLER says


def _resource(settings: TracingSettings) -> Resource:
    name = settings.service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    return Resource.create({SERVICE_NAME: name or "tokenlane"})


def _otlp_variable(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(settings: TracingSettings) -> SpanExporter | None:
    endpoint, headers = settings.endpoint, settings.headers or None
    if (
        not (endpoint or _otlp_variable("ENDPOINT"))
        or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true"
        or os.getenv("OTEL_TRACES_EXPORTER") == "none"
    ):
        return None
    protocol = settings.protocol or _otlp_variable("PROTOCOL") or "http/protobuf"
    if protocol == "http/protobuf":
        if endpoint:
            endpoint = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        return OTLPSpanExporter(endpoint, headers=headers)
    if protocol != "grpc":
        raise TracingError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol}")
    try:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter
    except ImportError:
        raise TracingError("OTLP over gRPC needs Tokenlane's `grpc` extra installed") from None
    return trace_exporter.OTLPSpanExporter(endpoint, headers=headers)


def _limits(settings: TracingSettings) -> ExportLimits:
    delay_ms = settings.schedule_delay_ms or _count_variable("OTEL_BSP_SCHEDULE_DELAY") or 5000
    return ExportLimits(
        delay_s=delay_ms / 1000,
        batch_spans=_count_variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or 512,
        batch_bytes=int(settings.max_export_mb * 2**20),
        queue_spans=_count_variable("OTEL_BSP_MAX_QUEUE_SIZE"),
        queue_bytes=int(settings.max_queue_mb * 2**20),
    )


def _count_variable(name: str) -> int | None:
    value = os.getenv(name, "").strip()
    if value and not value.isdecimal():
        raise TracingError(f"{name} must be a whole number, not {value!r}")
    return max(1, int(value)) if value else None
