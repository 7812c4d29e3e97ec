"""Queues encoded spans and sends them in batches, bounded in bytes as well as in number.

A batch of long answers bounded only by count outgrows what a collector takes, and is lost whole.
"""

import asyncio
import contextlib
import logging
from collections import Counter, deque

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource

from tracing.collectors import open_collector
from tracing.destination import Destination
from tracing.otlp import EncodedSpans, set_attributes

log = logging.getLogger("tokenlane.tracing")

_RETRY_DELAYS_S = (0.5, 2.0, 8.0)


class ExportQueue:
    def __init__(self, destination: Destination, resource: Resource, traces: Counter[str]) -> None:
        """`traces` counts what became of each: exported, failed, or dropped at a full queue."""
        self._destination = destination
        self._resource = resource
        self._traces = traces
        self._collector = open_collector(destination)
        self._pending: deque[EncodedSpans] = deque()
        self._num_spans = self._num_bytes = 0
        self._wake = asyncio.Event()
        self._is_closing = self._is_failing = False
        self._task = asyncio.create_task(self._run())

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
                is_sent = await self._send(self._encode(batch))
                self._traces["exported" if is_sent else "failed"] += len(batch)

    def _take_batch(self, max_traces: int) -> list[bytes]:
        limits = self._destination
        batch: list[bytes] = []
        num_spans = num_bytes = 0
        while len(batch) < max_traces:
            spans = self._pending[0]
            num_spans, num_bytes = num_spans + spans.num_spans, num_bytes + len(spans.data)
            if batch and (num_spans > limits.batch_spans or num_bytes > limits.batch_bytes):
                break
            batch.append(self._pending.popleft().data)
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

    async def _send(self, payload: bytes) -> bool:
        delays_s = iter(_RETRY_DELAYS_S)
        while failure := await self._collector.send(payload):
            if not self._is_failing:
                self._is_failing = True
                log.warning("the trace collector is not taking spans (%s)", failure.why)
            delay_s = next(delays_s, None)
            if delay_s is None or not failure.is_passing or self._is_closing:
                return False
            await asyncio.sleep(delay_s)
        if self._is_failing:
            self._is_failing = False
            log.info("the trace collector is taking spans again")
        return True
