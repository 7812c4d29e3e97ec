"""The dashboard's page and the data that it polls."""

from collections.abc import Callable
from importlib.resources import files

from aiohttp import web

from proxy.admin.dashboard.figures import Figures
from proxy.admin.dashboard.snapshot import snapshot_of
from proxy.admin.lookup.routes import Lookup
from proxy.admin.merging import ask_promptly
from proxy.admin.replies import json_reply
from proxy.admin.state import ProxyState
from proxy.admin.workers import Worker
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
        self._clock = state.scheduler.clock
        self._figures = Figures(state)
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
        return json_reply(snapshot_of(self._figures.take(), others, self._clock()))

    async def _own_figures(self, request: web.Request) -> web.Response:
        return json_reply(self._figures.take())
