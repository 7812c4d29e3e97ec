"""Finds the requests of one process: in its memory, and else in its record files."""

import asyncio
import heapq
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain

from policies.kv_cache.sessions import hashed_name
from proxy.admin.lookup import record_search
from proxy.admin.lookup.detail import Detail, detail_of
from proxy.admin.lookup.query import Query
from proxy.admin.lookup.rows import Row, as_of, result_at, row_of_record, row_of_timeline
from proxy.admin.state import ProxyState
from proxy.config.schema import Config
from tracing.misses import overdue_target
from tracing.records import Record, record_of
from tracing.timeline import Timeline

# A record's time comes from the monotonic clock, so it can be a little off the wall clock's.
_CLOCK_SLACK_MS = 1000


class Finder:
    def __init__(self, state: ProxyState, current_config: Callable[[], Config]) -> None:
        self._current_config = current_config
        self._scheduler, self._recorder = state.scheduler, state.recorder
        self._one_search_at_a_time = asyncio.Lock()

    async def rows(self, query: Query) -> tuple[list[Row], bool]:
        """The matching rows, and whether the search was complete. Only a `q` searches the files."""
        now = self._scheduler.clock()
        matches = [
            (trace_id, timeline)
            for trace_id, timeline in self._in_memory(query.q)
            if query.admits(timeline)
            and (not query.result or query.admits_result(result_at(timeline, now)))
        ]
        highest = heapq.nlargest(
            query.limit, matches, key=lambda match: _sort_value(match[1], query.sort, now)
        )
        rows = [row_of_timeline(trace_id, timeline, now) for trace_id, timeline in highest]
        if not query.q:
            return rows, True
        # The files repeat most of what is in memory. The duration tells apart two requests with one
        # id.
        in_memory = {
            (timeline.request_id, round((timeline.ended_at - timeline.arrived_at) * 1000, 3))
            for _, timeline in matches
        }

        def admits(record: Record, started_unix_s: float) -> bool:
            is_new = (record.id, record.ended_ms) not in in_memory
            result = row_of_record(record, started_unix_s).result
            return is_new and query.admits(record) and query.admits_result(result)

        found = await self._in_files(query.q, admits, query.limit)
        return rows + [row_of_record(*each) for each in found.records], found.is_complete

    def in_memory(self, text: str, arrived_unix_ms: int | None) -> Detail | None:
        """The request that arrived at that time, or else the latest."""
        matches = [
            (trace_id, timeline)
            for trace_id, timeline in self._in_memory(text)
            if arrived_unix_ms in (None, timeline.arrived_unix_ns // 10**6)
        ]
        if not matches:
            return None
        trace_id, timeline = max(matches, key=lambda match: match[1].arrived_at)
        now = self._scheduler.clock()
        record = record_of(as_of(timeline, now), timeline.arrived_at)
        if not timeline.ended_at and record.attempts and not record.attempts[-1].legs:
            for ticket in self._scheduler.waiting:
                if ticket.request.id == timeline.request_id and ticket.wait:
                    last = record.attempts[-1]
                    last.held_by, last.hold_reason = ticket.wait.held_by, ticket.wait.reason
        overdue = None if timeline.ended_at else overdue_target(timeline, now)
        row = row_of_timeline(trace_id, timeline, now)
        return detail_of(row, record, "memory", timeline.upload_s * 1000, overdue)

    async def in_files(self, text: str, arrived_unix_ms: int | None) -> Detail | None:
        def off_ms(record: Record, started_unix_s: float) -> int:
            if arrived_unix_ms is None:
                return 0
            return abs(row_of_record(record, started_unix_s).arrived_unix_ms - arrived_unix_ms)

        limit = 1 if arrived_unix_ms is None else 1000
        found = await self._in_files(text, lambda *each: off_ms(*each) <= _CLOCK_SLACK_MS, limit)
        if not found.records:
            return None
        record, started_unix_s = min(found.records, key=lambda each: off_ms(*each))
        return detail_of(row_of_record(record, started_unix_s), record, "records")

    def _in_memory(self, text: str | None) -> Iterator[tuple[int, Timeline]]:
        self._recorder.flush()
        everything = chain(self._recorder.running.values(), self._recorder.recent.timelines)
        if not text:
            return everything
        wanted_trace_id, session_in = _as_trace_id(text), cache(partial(hashed_name, text))
        return (
            (trace_id, timeline)
            for trace_id, timeline in everything
            if text == timeline.request_id
            or trace_id == wanted_trace_id
            or (timeline.session and timeline.session in (text, session_in(timeline.tenant)))
        )

    async def _in_files(
        self, text: str, admits: Callable[[Record, float], bool], limit: int
    ) -> record_search.Found:
        if (record_log := self._recorder.record_log) is None:
            return record_search.Found([], True)
        # A record has a session's id only as a hash, which differs from tenant to tenant.
        tenants = {None, *(each.name for each in self._current_config().tenants)}
        tenants |= {tenant for tenant, _ in self._recorder.usage.totals}
        values = {text, *(hashed_name(text, tenant) for tenant in tenants)}
        if (trace_id := _as_trace_id(text)) is not None:
            values.add(f"{trace_id:032x}")
        async with self._one_search_at_a_time:
            return await asyncio.to_thread(
                record_search.search, record_log.settings, values, admits, limit
            )


def _as_trace_id(text: str) -> int | None:
    try:
        return int(text, 16)
    except ValueError:
        return None


def _sort_value(timeline: Timeline, name: str, now: float) -> float:
    if name == "arrived_unix_ms":
        return timeline.arrived_at
    if name == "total_ms":
        return (timeline.ended_at or now) - timeline.arrived_at
    return getattr(as_of(timeline, now), name) or 0.0
