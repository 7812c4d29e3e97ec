"""The admin routes that show and change the proxy's state."""

from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from policies.builtin import BUILT_IN
from policies.scheduler.rules import QueueLimits
from proxy.admin.state import Json, ProxyState, error_reply, json_reply
from proxy.admin.status import (
    BackendStatus,
    ProxyStatus,
    endpoint_status,
    merged_backend,
    merged_status,
    status_of,
)
from proxy.admin.worker_routes import WorkerRoutes
from proxy.admin.workers import Worker
from proxy.config.schema import Config
from proxy.protocol.errors import bad_request

_UNKNOWN_BACKEND = bad_request("backend_not_found", "No backend has that name.", 404)
_NO_CONFIG_FILE = bad_request("no_config_file", "The proxy has no --config file.", 409)
_CONFIG_REFUSED = bad_request("config_refused", "The last good config stays.", 422)
_BAD_DEADLINE = bad_request("invalid_deadline", "`deadline_s` must be from 0 to 86400 seconds.")
_Deadline = Annotated[float, msgspec.Meta(ge=0, le=86_400)] | None
_HIDDEN = "(hidden)"
_BUILT_IN_NAMES = {None, *(name for policies in BUILT_IN.values() for name in policies)}


class Admin:
    def __init__(
        self, state: ProxyState, current_config: Callable[[], Config], worker: Worker | None
    ) -> None:
        self._state = state
        self._current_config = current_config
        self._worker = worker

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/status", self._status),
            web.get("/admin/config", self._config),
            web.get("/admin/backends/{name}", self._backend),
            web.post("/admin/backends/{name}/{action:drain|undrain|forget_cache}", self._backend),
            web.post("/admin/reload", self._reload),
            *WorkerRoutes(self._state, self._current_config, self._worker).routes(),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        status = status_of(self._state)
        if self._worker:
            others = await self._worker.ask_others("GET", request.path)
            status = merged_status(
                [status, *msgspec.convert([*others.values()], list[ProxyStatus])]
            )
        return json_reply(status)

    async def _config(self, request: web.Request) -> web.Response:
        return json_reply(_without_secrets(self._current_config()))

    async def _backend(self, request: web.Request) -> web.Response:
        if (server := self._state.fleet.named(request.match_info["name"])) is None:
            return error_reply(_UNKNOWN_BACKEND)
        if (action := request.match_info.get("action")) == "forget_cache":
            self._state.forget_cache(server.name)
        elif action:
            try:
                deadline_s = msgspec.convert(
                    request.query.get("deadline_s"), _Deadline, strict=False
                )
            except msgspec.ValidationError:
                return error_reply(_BAD_DEADLINE)
            for rank in server.endpoint.servers:
                rank.health.set_draining(action == "drain", deadline_s)
            if self._state.replica:
                self._state.replica.share_drain(server.backend, deadline_s)
        status = endpoint_status(server.endpoint, self._state.fleet.feeds)
        if self._worker:  # directly, since Redis may be out of reach
            others = await self._worker.ask_others(request.method, request.path_qs)
            status = merged_backend(
                [status, *msgspec.convert([*others.values()], list[BackendStatus])]
            )
        return json_reply(status)

    async def _reload(self, request: web.Request) -> web.Response:
        if self._state.reloads.now is None:
            return error_reply(_NO_CONFIG_FILE)
        if self._worker:
            await self._worker.ask_others("POST", request.path)
        if error := await self._state.reloads.now():
            return error_reply(_CONFIG_REFUSED.saying(f"The last good config stays: {error}"))
        last = self._state.reloads.last
        return json_reply({"status": "applied", "needs_restart": last and last.needs_restart})


def _without_secrets(config: Config) -> Json:
    tree: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(config))
    backends = [*tree["backends"], *(each for kind in tree["discovery"].values() for each in kind)]
    for backend in backends:
        url, _, query = backend["url"].partition("?")
        backend["url"] = f"{url}?{_HIDDEN}" if query else url
    for section, key in [
        (tree["admin"], "key"),
        (tree["auth"], "secret"),
        (tree["auth"], "gateway_keys"),
        *((backend, "api_key") for backend in backends),
        *((backend["headers"], name) for backend in backends for name in backend["headers"]),
        *((tenant, "keys") for tenant in tree["tenants"]),
        *((tree["tracing"]["headers"], name) for name in tree["tracing"]["headers"]),
    ]:
        section[key] = section[key] and _HIDDEN
    if redis := tree["redis"]:
        for section in filter(None, [redis, redis["sentinel"]]):
            section["password"] = section["password"] and _HIDDEN
    for section, key in (tree["tracing"], "endpoint"), (tree["admin"], "trace_url"), (redis, "url"):
        if section and section[key]:
            url = urlsplit(section[key])
            section[key] = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    pools = [tree["disaggregation"][f"{stage}_routing"] or {} for stage in ("prefill", "decode")]
    for section in (*tree["admission"], tree["classifier"], tree["queue"], tree["routing"], *pools):
        if section.get("policy") not in _BUILT_IN_NAMES:  # any of a plugin's options may be secret
            options = section.keys() - {"policy", *QueueLimits.__struct_fields__}
            section |= dict.fromkeys(options, _HIDDEN)
    return tree
