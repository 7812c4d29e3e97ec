"""The routes that list requests and show one, for all workers."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from msgspec import Struct

from proxy.admin.lookup.detail import Detail
from proxy.admin.lookup.finder import Finder
from proxy.admin.lookup.record_search import MAX_SEARCH_S
from proxy.admin.lookup.rows import Query, Row
from proxy.admin.state import ProxyState, error_reply, json_reply
from proxy.admin.workers import SIBLING_WAIT_S, Worker, ask_promptly
from proxy.config.schema import Config
from proxy.protocol.errors import bad_request

_NOT_FOUND = bad_request(
    "request_not_found", "No such request is running, in memory or in the record files.", 404
)
_INVALID_QUERY = bad_request("invalid_query", "The query is not valid.")


class _Listing(Struct):
    requests: list[Row]
    complete: bool
    """False if a worker did not answer, or time ran out in the record files."""


class _Wanted(Struct, forbid_unknown_fields=True, omit_defaults=True):
    id: str
    at: int | None = None
    """The request's arrival time, in Unix milliseconds."""
    source: Literal["memory", "records"] | None = None


class Lookup:
    def __init__(
        self, state: ProxyState, current_config: Callable[[], Config], worker: Worker | None
    ) -> None:
        self._finder = Finder(state, current_config)
        self._current_config = current_config
        self._worker = worker

    def routes(self) -> list[web.RouteDef]:
        """The routes.

        The page has its own under /ui, so that a gateway can expose only that path.
        """
        return [
            web.get("/admin/requests", self._list),
            web.get("/admin/requests/{id:.+}", self._show),
            web.get("/ui/requests", self._list),
            web.get("/ui/request", self._show),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        given = {key: value.strip() for key, value in request.query.items() if value.strip()}
        try:
            query = msgspec.convert(given, Query, strict=False)
        except msgspec.ValidationError as error:
            return error_reply(_INVALID_QUERY.saying(f"The query is not valid: {error}."))
        wait_s = SIBLING_WAIT_S + (MAX_SEARCH_S if query.q else 0)
        (rows, is_complete), others = await asyncio.gather(
            self._finder.rows(query),
            ask_promptly(self._worker, f"/ui/requests?{urlencode(given)}", wait_s),
        )
        for other in others:
            listing = msgspec.convert(other, _Listing) if other else _Listing([], False)
            rows += listing.requests
            is_complete &= listing.complete
        rows.sort(key=lambda row: getattr(row, query.sort) or 0, reverse=True)
        return json_reply(_Listing(rows[: query.limit], is_complete))

    async def _show(self, request: web.Request) -> web.Response:
        try:
            wanted = msgspec.convert({**request.query, **request.match_info}, _Wanted, strict=False)
        except msgspec.ValidationError as error:
            return error_reply(_INVALID_QUERY.saying(f"The query is not valid: {error}."))
        # No worker reads its files for a request that another still has in memory.
        for source in [wanted.source] if wanted.source else ["memory", "records"]:
            if found := await self._find(wanted, source):
                detail = max(found, key=lambda each: _preference(each, wanted.at))
                if trace_id := detail.record.trace_id:
                    template = self._current_config().admin.trace_url
                    detail.trace_url = template.replace("{trace_id}", trace_id)
                return json_reply(detail)
        return error_reply(_NOT_FOUND)

    async def _find(self, wanted: _Wanted, source: str) -> list[Detail]:
        path = f"/ui/request?{urlencode(msgspec.to_builtins(wanted) | {'source': source})}"
        others: list[Any]
        if source == "memory":
            own = self._finder.in_memory(wanted.id, wanted.at)
            others = await ask_promptly(self._worker, path)
        else:
            own, others = await asyncio.gather(
                self._finder.in_files(wanted.id, wanted.at),
                ask_promptly(self._worker, path, SIBLING_WAIT_S + MAX_SEARCH_S),
            )
        return [*filter(None, [own]), *(msgspec.convert(each, Detail) for each in others if each)]


def _preference(detail: Detail, at: int | None) -> int:
    """A score that prefers the request that arrived nearest to `at`, or else the latest."""
    arrived_unix_ms = detail.request.arrived_unix_ms
    return arrived_unix_ms if at is None else -abs(arrived_unix_ms - at)
