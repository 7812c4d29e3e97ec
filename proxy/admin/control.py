"""The routes under /admin."""

from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from policies.api.policy import Choice, Refusal
from policies.api.request import Request
from policies.builtin import BUILT_IN
from policies.scheduler.candidates import preferred
from policies.scheduler.placement import Pause, Split, Verdict
from policies.scheduler.rules import QueueLimits
from proxy.admin.status import Json, backend_status, json_reply, status_of
from proxy.config.schema import Config
from proxy.ingress.inspection import inspect
from proxy.ingress.routes import CHAT, Api
from proxy.ingress.tokenizing import with_tokens
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError, bad_request
from proxy.server.service import Service
from proxy.server.workers.merging import merged_status, with_all_in_flight
from proxy.server.workers.siblings import Worker

_UNKNOWN_BACKEND = bad_request("backend_not_found", "No backend has that name.", 404)
_NO_CONFIG_FILE = bad_request("no_config_file", "The proxy has no --config file.", 409)
_CONFIG_REFUSED = bad_request("config_refused", "The last good config stays.", 422)
_UNKNOWN_ROUTE = bad_request("unknown_route", "`route` is not a route of this proxy.")
_HIDDEN = "(hidden)"
_BUILT_IN_NAMES = {None, *(name for policies in BUILT_IN.values() for name in policies)}


class Admin:
    def __init__(self, service: Service, worker: Worker | None) -> None:
        """With `worker`, it speaks for that one's siblings too."""
        self._service = service
        self._worker = worker

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/status", self._status),
            web.get("/admin/config", self._config),
            web.get("/admin/backends/{name}", self._backend),
            web.post("/admin/backends/{name}/{action:drain|undrain}", self._backend),
            web.post("/admin/reload", self._reload),
            web.post("/admin/explain", self._explain),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        status = status_of(self._service)
        if self._worker:
            others = await self._worker.ask_others("GET", request.path)
            status = merged_status(status, list(others.values()))
        return json_reply(status)

    async def _config(self, request: web.Request) -> web.Response:
        return json_reply(_without_secrets(self._service.config))

    async def _backend(self, request: web.Request) -> web.Response:
        service = self._service
        if (server := service.server_named(request.match_info["name"])) is None:
            return _error(_UNKNOWN_BACKEND)
        if action := request.match_info.get("action"):
            service.set_draining(server, action == "drain")
            if service.replica:
                service.replica.share_drain(server)
        status = backend_status(server)
        if self._worker:  # directly, since Redis may be out of reach
            others = await self._worker.ask_others(request.method, request.path)
            status = with_all_in_flight([status, *others.values()])
        return json_reply(status)

    async def _reload(self, request: web.Request) -> web.Response:
        if self._service.reload is None:
            return _error(_NO_CONFIG_FILE)
        if self._worker:
            await self._worker.ask_others("POST", request.path)
        if error := await self._service.reload():
            return _error(_CONFIG_REFUSED.saying(f"The last good config stays: {error}"))
        return json_reply({"status": "applied"})

    async def _explain(self, http: web.Request) -> web.Response:
        """The body is one that a client would send to `?route=`."""
        service = self._service
        if (route := service.routes.find("POST", http.query.get("route", CHAT.path))) is None:
            return _error(_UNKNOWN_ROUTE)
        wants_tokens = bool(service.fleet.feeds and route.operation)
        look = inspect(route, await http.read(), service.clock(), wants_tokens)
        if isinstance(look, RequestError):
            return _error(look)
        request = msgspec.structs.replace(look.request, headers=http.headers)
        if wants_tokens:
            request = await with_tokens(service, request, look.token_query)
        request = service.scheduler.classify(request)
        return json_reply(
            {
                "class": request.request_class.name,
                "prompt_tokens": request.prompt_tokens,
                "expected_output_tokens": request.expected_output_tokens,
                "targets": request.targets._asdict(),
                "decision": _decision(service.scheduler.consider(request)),
                "backends": self._prospects(request),
            }
        )

    def _prospects(self, request: Request) -> list[Json]:
        service = self._service
        candidates = preferred(service.scheduler.candidates(request), request, service.clock())
        return [
            {
                "name": server.name,
                "is_candidate": server in candidates,
                "load": server.view.load,
                "cached_tokens": server.view.cached_tokens(request),
                "predicted_ttft_ms": forecast and forecast.ttft_s * 1000,
            }
            for server in service.fleet.servers
            for forecast in [server.view.forecast(request, service.clock())]
        ]


def _decision(verdict: Verdict) -> Json:
    if isinstance(verdict, Choice):
        return {"action": "send", "backend": verdict.backend.name, "reason": verdict.reason}
    if isinstance(verdict, Split):
        parts = {"prefill": verdict.prefill_choice, "decode": verdict.decode_choice}
        return {"action": "split"} | {name: _decision(choice) for name, choice in parts.items()}
    if isinstance(verdict, Refusal):
        return {"action": "refuse", "code": verdict.code, "reason": verdict.message}
    if isinstance(verdict, Pause):
        return {"action": "hold", "reason": verdict.reason, "then": _decision(verdict.otherwise)}
    return {"action": "wait", "reason": verdict}


def _without_secrets(config: Config) -> Json:
    tree: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(config))
    for section, key in [
        (tree["admin"], "key"),
        *((backend, "api_key") for backend in tree["backends"]),
        *((source, "api_key") for kind in tree["discovery"].values() for source in kind),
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
    for section in (*tree["admission"], tree["queue"], tree["routing"], *pools):
        if section.get("policy") not in _BUILT_IN_NAMES:  # any of a plugin's options may be secret
            options = section.keys() - {"policy", *QueueLimits.__struct_fields__}
            section |= dict.fromkeys(options, _HIDDEN)
    return tree


def _error(error: RequestError) -> web.Response:
    return errors.error_response(error, Api.OPENAI, {})
