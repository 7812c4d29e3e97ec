"""The dashboard's page and the data that it polls."""

from collections.abc import Callable
from importlib.resources import files

import msgspec
from aiohttp import web

from proxy.admin.dashboard.figures import FigureReader, WorkerFigures
from proxy.admin.dashboard.reasons import mark_outliers
from proxy.admin.dashboard.snapshot import page_state
from proxy.admin.dashboard.verdict import verdict_of
from proxy.admin.lookup.routes import Lookup
from proxy.admin.state import ProxyState, json_reply
from proxy.admin.workers import Worker, ask_promptly
from proxy.config.schema import Config

_STATIC = files(__package__) / "static"
_TYPES = {"html": "text/html", "svg": "image/svg+xml", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # If a client's text ever got into the page as markup, it still could not run or load anything.
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


class Dashboard:
    def __init__(
        self,
        state: ProxyState,
        current_config: Callable[[], Config],
        worker: Worker | None,
    ) -> None:
        self._clock, self._is_shutting_down = state.scheduler.clock, state.is_shutting_down
        self._figures = FigureReader(state)
        self._lookup = Lookup(state, current_config, worker)
        self._worker = worker

    def routes(self) -> list[web.RouteDef]:
        names = [each.name for each in _STATIC.iterdir() if each.name != "index.html"]
        return [
            *(web.get(path, self._file) for path in ("/ui", "/ui/", *(f"/ui/{n}" for n in names))),
            web.get("/ui/state", self._state),
            web.get("/ui/figures", self._own_figures),
            *self._lookup.routes(),
        ]

    async def _file(self, request: web.Request) -> web.Response:
        if request.path == "/ui/":
            raise web.HTTPFound("../ui")  # the page's links are relative to that
        name = request.path.removeprefix("/ui").removeprefix("/") or "index.html"
        text, kind = (_STATIC / name).read_text(encoding="utf-8"), _TYPES[name.rpartition(".")[2]]
        return web.Response(text=text, content_type=kind, headers=_HEADERS)

    async def _state(self, request: web.Request) -> web.Response:
        others = await ask_promptly(self._worker, "/ui/figures")
        answered = [
            self._figures.take(),
            *(msgspec.convert(each, WorkerFigures) for each in others if each),
        ]
        page = page_state(answered, others.count(None), self._is_shutting_down(), self._clock())
        mark_outliers(page.backends)
        page.verdict = verdict_of(page, [miss for each in answered for miss in each.misses])
        return json_reply(page)

    async def _own_figures(self, request: web.Request) -> web.Response:
        return json_reply(self._figures.take())
