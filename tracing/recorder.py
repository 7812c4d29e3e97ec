"""Turns ended timelines into metrics, spans and records, a few at a time and a moment later.

Done on the spot, the work would delay the same client's next request; done together, it also
runs on warm processor caches.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tracing.destination import Destination
from tracing.figures import record_of, with_gaps
from tracing.judge import grade_of, tokens_of
from tracing.loop_watch import LoopWatch
from tracing.metrics import RequestMetrics
from tracing.otlp import Trace
from tracing.recent import Recent, SeenRequest
from tracing.record_log import RecordLog
from tracing.records import BackendRecord, new_header
from tracing.settings import RecordSettings, TracingSettings
from tracing.spans import encode_spans
from tracing.tasks import Background
from tracing.timeline import Timeline
from tracing.tracer import Tracer
from tracing.usage import NONE, UsageMeter
from tracing.usage_store import UsageStore, store_path

log = logging.getLogger("tokenlane.tracing")

_DELAY_S = 0.02
# These bound how long one turn keeps the event loop from the streams.
_MAX_TIMELINES = 16
_MAX_EVENTS = 8000


class Recorder:
    def __init__(
        self, settings: TracingSettings, destination: Destination | None, clock: Callable[[], float]
    ) -> None:
        self.trace_counts: Counter[str] = Counter(exported=0, failed=0, dropped=0)
        self.record_counts: Counter[str] = Counter(written=0, failed=0, dropped=0)
        self.tracer = Tracer(settings, destination, self.trace_counts)
        self.started_unix_s, self.started_at = time.time(), clock()
        self._closing = Background()
        self.metrics = RequestMetrics()
        self.usage = UsageMeter()
        self.recent = Recent()
        self.running: dict[int, tuple[int, Timeline]] = {}
        """The trace id and timeline of each request that has not ended, oldest first."""
        self.record_log: RecordLog | None = None
        self._usage_store: UsageStore | None = None
        self.loop_watch = LoopWatch(clock)
        self._ended: list[tuple[Trace, Timeline]] = []
        self._num_events = 0
        self._timer: asyncio.TimerHandle | None = None

    def configure_tracing(self, settings: TracingSettings, destination: Destination | None) -> None:
        if settings != self.tracer.settings:
            self._closing.start(self.tracer.close())
            self.tracer = Tracer(settings, destination, self.trace_counts)

    def configure_records(
        self,
        settings: RecordSettings,
        setup: dict[str, Any],
        secret: int,
        take_fleet: Callable[[], list[BackendRecord]],
    ) -> None:
        """`setup` goes into the header, and `secret` is mixed into the hashes of prompts."""
        old_log = self.record_log
        if old_log and old_log.settings.path == settings.path:
            old_log.settings = settings
            if setup != old_log.header.setup:
                old_log.header = replace(old_log.header, setup=setup, reloaded_unix_s=time.time())
            return
        self._close_files()
        if settings.path:
            header = new_header("serve", {}, setup, self.started_unix_s)
            self.record_log = RecordLog(settings, header, self.record_counts, secret, take_fleet)
            self._usage_store = UsageStore(store_path(Path(settings.path)))

    def _close_files(self) -> None:
        for each in (self.record_log, self._usage_store):
            if each:
                self._closing.start(asyncio.to_thread(each.close))
        self.record_log = self._usage_store = None

    def begin(self, headers: Mapping[str, str], timeline: Timeline) -> Trace:
        self.loop_watch.enter()
        trace = self.tracer.begin(headers)
        self.running[id(timeline)] = trace.trace_id, timeline
        return trace

    def end(self, trace: Trace, timeline: Timeline) -> None:
        self.running.pop(id(timeline), None)
        self.loop_watch.leave()
        self._ended.append((trace, timeline))
        self._num_events += timeline.answer.num_events
        if len(self._ended) >= _MAX_TIMELINES or self._num_events >= _MAX_EVENTS:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        ended, self._ended, self._num_events, self._timer = self._ended, [], 0, None
        for trace, timeline in ended:
            try:
                self._record(trace, timeline)
            except Exception:
                log.exception("could not record request %s", timeline.request_id)

    def _record(self, trace: Trace, timeline: Timeline) -> None:
        ended_at = timeline.ended_at
        timeline.loop_lags = self.loop_watch.lags_between(timeline.arrived_at, ended_at)
        record = with_gaps(record_of(timeline, self.started_at), timeline)
        grade, tokens = grade_of(record), tokens_of(record)
        self.metrics.add(record, grade, tokens, ended_at)
        self.usage.add(record, grade, tokens)
        seen = SeenRequest(record, trace.trace_id, timeline.arrived_unix_ns // 10**6)
        self.recent.add(seen, grade, ended_at, timeline.operation is not None)
        if trace.is_sampled:
            record.trace_id = f"{trace.trace_id:032x}"
            self.tracer.export(encode_spans(timeline, record, trace, self.tracer.settings))
        if self.record_log:
            self.record_log.put(record, timeline.prefix, ended_at)
        if self._usage_store:
            # Only a request that used tokens adds a model's name, so that typos cannot fill a disk.
            model = record.model if tokens.prompt else self.usage.models.label(record.model, False)
            self._usage_store.add(record, model or NONE, grade, tokens, seen.arrived_unix_ms / 1000)

    async def close(self) -> None:
        self.flush()
        self._close_files()
        await asyncio.gather(self.tracer.close(), self._closing.finish())
