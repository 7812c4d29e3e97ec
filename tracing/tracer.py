"""Places each request in a trace, and has its spans exported when it has ended."""

from collections import Counter
from collections.abc import Callable, Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tracing.destination import Destination
from tracing.export import ExportQueue
from tracing.otlp import EncodedSpans, Trace, new_id
from tracing.sampling import find_sampler
from tracing.settings import TracingSettings
from tracing.spans import encode_spans
from tracing.timeline import Timeline

_PROPAGATOR = TraceContextTextMapPropagator()
_TRACEPARENT = "00-%032x-%016x-%02x"
_LAST_EXPORT_S = 5.0


class Tracer:
    def __init__(
        self,
        settings: TracingSettings,
        destination: Destination | None,
        traces: Counter[str],
        default_service: str = "tokenlane",
    ) -> None:
        self.settings = settings
        self._sampler = find_sampler(settings)
        self._queue = destination and ExportQueue(
            destination, _resource(settings, default_service), traces
        )

    def begin(self, headers: Mapping[str, str]) -> Trace:
        """Continues the caller's trace if its `traceparent` is valid, and else starts one."""
        parent = None
        if "traceparent" in headers:
            context = _PROPAGATOR.extract(headers)
            if (caller := get_current_span(context).get_span_context()).is_valid:
                parent = caller
        trace_id = parent.trace_id if parent else new_id(128)
        is_sampled = self._queue is not None and self._sampler.takes(trace_id, parent)
        return Trace(trace_id, new_id(64), is_sampled, parent)

    def traceparent(self, trace: Trace) -> str | None:
        """The header for the backend. With no export, the caller's span stays its parent."""
        if self._queue:
            return _TRACEPARENT % (trace.trace_id, trace.span_id, trace.is_sampled)
        span = trace.parent
        return _TRACEPARENT % (span.trace_id, span.span_id, span.trace_flags) if span else None

    def end(self, trace: Trace, timeline: Timeline) -> None:
        if trace.is_sampled:
            timeline.trace_id = trace.trace_id
        self.export(trace, lambda: encode_spans(timeline, trace, self.settings))

    def export(self, trace: Trace, encode: Callable[[], EncodedSpans]) -> None:
        if self._queue and trace.is_sampled:
            self._queue.put(encode())

    async def close(self) -> None:
        if self._queue:
            await self._queue.close(_LAST_EXPORT_S)


def _resource(settings: TracingSettings, default_service: str) -> Resource:
    name = settings.service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    return Resource.create({SERVICE_NAME: name or default_service})
