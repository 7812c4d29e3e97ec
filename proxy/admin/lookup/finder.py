"""Finds the requests of one process: in its memory, and else in its record files."""

import asyncio
import heapq
from collections.abc import Callable, Iterator
from functools import cache, partial

from policies.kv_cache.sessions import hashed_name
from proxy.admin.lookup import record_search
from proxy.admin.lookup.detail import Detail, detail_of
from proxy.admin.lookup.rows import Query, Row, row_of
from proxy.admin.state import ProxyState
from proxy.config.schema import Config
from tracing.figures import record_of, with_gaps
from tracing.recent import SeenRequest
from tracing.records import Record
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
        found = [each for each in self._in_memory(query.q) if query.admits(each)]
        rows = [*map(row_of, heapq.nlargest(query.limit, found, key=partial(_figure, query.sort)))]
        if not query.q:
            return rows, True
        # The files repeat most of what is in memory. The duration tells apart two of one id.
        known = {(each.record.id, each.record.ended_ms) for each in found}

        def admits(seen: SeenRequest) -> bool:
            return (seen.record.id, seen.record.ended_ms) not in known and query.admits(seen)

        older = await self._in_files(query.q, admits, query.limit)
        return [*rows, *map(row_of, older.requests)], older.is_complete

    def in_memory(self, text: str, arrived_unix_ms: int | None) -> Detail | None:
        """The request that arrived at that time, or else the latest."""
        found = [e for e in self._in_memory(text) if arrived_unix_ms in (None, e.arrived_unix_ms)]
        if not found:
            return None
        seen = max(found, key=lambda each: each.record.arrived_s)
        if seen.is_running and seen.record.attempts and not (last := seen.record.attempts[-1]).legs:
            for ticket in self._scheduler.waiting:
                if ticket.request.id == seen.record.id and ticket.wait:
                    last.held_by, last.hold_reason = ticket.wait.held_by, ticket.wait.detail
        return detail_of(seen, "memory")

    async def in_files(self, text: str, arrived_unix_ms: int | None) -> Detail | None:
        def off_ms(seen: SeenRequest) -> int:
            return abs(seen.arrived_unix_ms - (arrived_unix_ms or seen.arrived_unix_ms))

        limit = 1 if arrived_unix_ms is None else 1000
        found = await self._in_files(text, lambda each: off_ms(each) <= _CLOCK_SLACK_MS, limit)
        return detail_of(min(found.requests, key=off_ms), "records") if found.requests else None

    def _in_memory(self, text: str | None) -> Iterator[SeenRequest]:
        wanted_trace_id, session_in = (
            _as_trace_id(text or ""),
            cache(partial(hashed_name, text or "")),
        )

        def matches(request_id: str, trace_id: int, request: Record | Timeline) -> bool:
            is_named = request.session and request.session in (text, session_in(request.tenant))
            return bool(is_named) or text == request_id or trace_id == wanted_trace_id

        self._recorder.flush()
        for trace_id, timeline in self._recorder.running.values():
            if not text or matches(timeline.request_id, trace_id, timeline):
                record = record_of(timeline, self._recorder.started_at, self._scheduler.clock())
                record = with_gaps(record, timeline) if text else record
                yield SeenRequest(record, trace_id, timeline.arrived_unix_ns // 10**6, True)
        for seen in self._recorder.recent.requests:
            if not text or matches(seen.record.id, seen.trace_id, seen.record):
                yield seen

    async def _in_files(
        self, text: str, admits: Callable[[SeenRequest], bool], limit: int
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


def _figure(name: str, seen: SeenRequest) -> float:
    fields = {"arrived_unix_ms": "arrived_s", "total_ms": "ended_ms"}
    return getattr(seen.record, fields.get(name, name)) or 0.0
