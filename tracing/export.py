"""Queues encoded spans and sends them in batches, bounded in bytes as well as in number.

A batch of long answers bounded only by count outgrows what a collector takes, and is lost whole.
"""

import asyncio
import contextlib
import logging
import math
from collections import Counter, deque
from random import uniform

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
)
from opentelemetry.sdk.resources import Resource

from tracing.collectors import Failure, open_collector
from tracing.destination import Destination
from tracing.otlp import EncodedSpans, set_attributes
from tracing.tasks import supervise

log = logging.getLogger("tokenlane.tracing")

_RETRY_DELAYS_S = (0.5, 2.0, 8.0)
_MAX_RETRY_AFTER_S = 300.0
_TAKING = "is taking spans again"


class ExportQueue:
    def __init__(self, destination: Destination, resource: Resource, traces: Counter[str]) -> None:
        """`traces` counts what became of each: exported, rejected, failed, or dropped unsent."""
        self._destination = destination
        self._resource = resource
        self._traces = traces
        self._collector = open_collector(destination)
        self._pending: deque[EncodedSpans] = deque()
        self._num_spans = self._num_bytes = 0
        self._wake = asyncio.Event()
        self._is_closing = False
        self._state = _TAKING
        self._task = supervise("traces", self._run)

    def put(self, spans: EncodedSpans) -> None:
        limits = self._destination
        num_spans, num_bytes = self._num_spans + spans.num_spans, self._num_bytes + len(spans.data)
        if num_bytes > limits.queue_bytes or num_spans > (limits.queue_spans or num_spans):
            self._traces["dropped"] += 1
            return
        self._pending.append(spans)
        self._num_spans, self._num_bytes = num_spans, num_bytes
        if num_spans >= limits.batch_spans or num_bytes >= limits.batch_bytes:
            self._wake.set()

    async def close(self, wait_s: float) -> None:
        """Sends what is left, for at most `wait_s`."""
        self._is_closing = True
        self._wake.set()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._task, wait_s)
        finally:
            self._traces["dropped"] += len(self._pending)
            await self._collector.close()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending or not self._is_closing:
            if not self._is_closing:
                timer = loop.call_later(self._destination.delay_s, self._wake.set)
                await self._wake.wait()
                timer.cancel()
                self._wake.clear()
            num_due = len(self._pending)  # later ones wait to fill a batch of their own
            while num_due:
                batch = self._take_batch(num_due)
                num_due -= len(batch)
                await self._export(batch)

    def _take_batch(self, max_traces: int) -> list[EncodedSpans]:
        limits = self._destination
        batch: list[EncodedSpans] = []
        num_spans = num_bytes = 0
        while len(batch) < max_traces:
            spans = self._pending[0]
            num_spans, num_bytes = num_spans + spans.num_spans, num_bytes + len(spans.data)
            if batch and (num_spans > limits.batch_spans or num_bytes > limits.batch_bytes):
                break
            batch.append(self._pending.popleft())
            self._num_spans -= spans.num_spans
            self._num_bytes -= len(spans.data)
        return batch

    def _encode(self, batch: list[bytes]) -> bytes:
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        set_attributes(resource_spans.resource.attributes, self._resource.attributes)
        scope_spans = resource_spans.scope_spans.add()
        scope_spans.MergeFromString(b"".join(batch))
        scope_spans.scope.name = "tokenlane"
        return request.SerializeToString()

    async def _export(self, batch: list[EncodedSpans]) -> None:
        try:
            result = await self._send(self._encode([spans.data for spans in batch]))
        except Exception as error:  # such as a header that cannot be sent
            result = Failure(type(error).__name__, is_retryable=False)
        if isinstance(result, Failure):
            self._traces["failed"] += len(batch)
            self._note_state(f"is not taking spans ({result.why})")
            return
        # The collector says how many spans it rejected, but not whose.
        share = max(0, result.rejected_spans) / sum(spans.num_spans for spans in batch)
        num_rejected = min(len(batch), math.ceil(share * len(batch)))
        self._traces.update(exported=len(batch) - num_rejected, rejected=num_rejected)
        if num_rejected:
            self._note_state("is rejecting some spans", f": {result.error_message[:200]}")
        else:
            self._note_state(_TAKING)

    async def _send(self, payload: bytes) -> Failure | ExportTracePartialSuccess:
        delays_s = iter(_RETRY_DELAYS_S)
        while isinstance(result := await self._collector.send(payload), Failure):
            self._note_state(f"is not taking spans ({result.why})")
            delay_s = next(delays_s, None)
            if delay_s is None or not result.is_retryable or self._is_closing:
                break
            # The jitter keeps replicas from all coming back at once.
            delay_s = max(delay_s * uniform(0.8, 1.2), result.retry_after_s or 0)
            await asyncio.sleep(min(delay_s, _MAX_RETRY_AFTER_S))
        return result

    def _note_state(self, state: str, detail: str = "") -> None:
        """Logs the collector's state when it changes."""
        if state != self._state:
            self._state, level = state, logging.INFO if state == _TAKING else logging.WARNING
            log.log(level, "the trace collector %s%s", state, detail)
