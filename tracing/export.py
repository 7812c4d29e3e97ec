"""Sends spans from a thread of its own, bounded in bytes as well as in number.

The SDK's batch processor counts only spans, and a batch of long answers outgrows what a
collector accepts, which loses it whole.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

log = logging.getLogger("tokenlane.tracing")

_TYPICAL_SPANS_PER_TRACE = 4


class PendingTrace(Protocol):
    """Spans that are not made until the export thread asks for them."""

    @property
    def size_bytes(self) -> int: ...

    def __iter__(self) -> Iterator[ReadableSpan]: ...


@dataclass(frozen=True)
class ExportLimits:
    delay_s: float
    batch_spans: int
    batch_bytes: int
    queue_spans: int | None
    queue_bytes: int


class ExportQueue:
    def __init__(self, exporter: SpanExporter, limits: ExportLimits, traces: Counter[str]) -> None:
        """`traces` counts what became of each: exported, failed, or dropped at a full queue."""
        self._exporter = exporter
        self._limits = limits
        self._traces = traces
        self._pending: deque[PendingTrace] = deque()
        self._pending_bytes = 0
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="span-export", daemon=True)
        self._thread.start()

    def put(self, trace: PendingTrace) -> None:
        limits, size_bytes = self._limits, trace.size_bytes
        num_spans = (len(self._pending) + 1) * _TYPICAL_SPANS_PER_TRACE
        if self._pending_bytes + size_bytes > limits.queue_bytes or (
            limits.queue_spans and num_spans > limits.queue_spans
        ):
            self._traces["dropped"] += 1
            return
        with self._lock:
            self._pending.append(trace)
            self._pending_bytes += size_bytes
        if num_spans >= limits.batch_spans or self._pending_bytes >= limits.batch_bytes:
            self._wake.set()

    def close(self, wait_s: float) -> None:
        """Has what is left sent, and waits at most `wait_s` for that."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(wait_s)

    def _run(self) -> None:
        while self._pending or not self._is_closing:
            if not self._is_closing:
                self._wake.wait(self._limits.delay_s)
                self._wake.clear()
            try:
                self._send_pending()
            except Exception:
                log.exception("could not export a batch of spans")
        self._exporter.shutdown()

    def _send_pending(self) -> None:
        batch: list[ReadableSpan] = []
        batch_bytes = num_traces = 0
        for _ in range(len(self._pending)):
            with self._lock:
                trace = self._pending.popleft()
                self._pending_bytes -= trace.size_bytes
            spans = list(trace)
            size_bytes = sum(map(_encoded_bytes, spans))
            if batch and (
                batch_bytes + size_bytes > self._limits.batch_bytes
                or len(batch) + len(spans) > self._limits.batch_spans
            ):
                self._send(batch, num_traces)
                batch, batch_bytes, num_traces = [], 0, 0
            batch += spans
            batch_bytes += size_bytes
            num_traces += 1
        if batch:
            self._send(batch, num_traces)

    def _send(self, batch: list[ReadableSpan], num_traces: int) -> None:
        failed = self._exporter.export(batch) is not SpanExportResult.SUCCESS
        self._traces["failed" if failed else "exported"] += num_traces
        if failed and not self._is_failing:
            log.warning("the trace collector is not taking spans; they are lost until it does")
        elif self._is_failing and not failed:
            log.info("the trace collector is taking spans again")
        self._is_failing = failed


def _encoded_bytes(span: ReadableSpan) -> int:
    """An estimate on the high side, which saves encoding each span twice."""
    values = (span.attributes or {}).values()
    text_bytes = sum([len(value) for value in values if isinstance(value, str)])
    return 200 + 64 * len(values) + text_bytes + 24 * len(span.events)
