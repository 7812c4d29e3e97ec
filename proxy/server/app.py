"""The HTTP surface: the proxy's own routes, and those that it relays to backends."""

import asyncio
import socket
from collections.abc import Awaitable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import generate_latest

from policies.api.classes import UNMATCHED
from proxy.admin import access
from proxy.admin.control import Admin
from proxy.admin.dashboard.routes import Dashboard
from proxy.admin.engine_control import control_engines
from proxy.admin.explain import Explain
from proxy.admin.gauges import StateCollector, as_families, merged_metrics
from proxy.admin.state import json_reply
from proxy.admin.workers import Worker
from proxy.ingress.model_names import not_found, with_aliases
from proxy.protocol import errors
from proxy.protocol.error_replies import error_response
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api, Route, api_of
from proxy.relay.headers import cors_headers
from proxy.server.exchange import Exchange
from proxy.server.listener import Listener, open_listener
from proxy.server.service import Service
from tracing.usage import for_strangers

# Codex falls back to HTTP at once on this status, and reconnects five times on any other.
_NO_WEBSOCKET = errors.bad_request(
    "websocket_not_supported", "WebSockets are not served. Send the request by HTTP POST.", 426
)


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._registry.register(StateCollector(service.state))
        ProcessCollector(registry=self._registry)

    async def root(self, request: web.Request) -> web.Response:
        """Answers at the root, which some clients check before they send anything."""
        return web.Response(text="Tokenlane is running. Its API is under /v1.\n")

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def ready(self, request: web.Request) -> web.Response:
        if self._service.state.is_ready:
            return web.json_response({"status": "ready"})
        status = "draining" if self._service.shutdown.is_draining else "no backend is up"
        return web.json_response({"status": status}, status=503)

    async def metrics(self, request: web.Request) -> web.Response:
        # The figures are read at one moment, but printing those of a large fleet takes a while.
        metrics = self._collect()
        if worker := self._service.worker:
            families = await worker.ask_others("GET", "/metrics")
            families[worker.number] = await asyncio.to_thread(as_families, metrics)
            metrics = await asyncio.to_thread(merged_metrics, families)
        if access.refusal(request, self._service.config, self._service.bound.host):
            hidden = partial(for_strangers, public_name=self._service.fleet.public_names())
            metrics = await asyncio.to_thread(list, map(hidden, metrics))
        page = await asyncio.to_thread(generate_latest, _Snapshot(metrics))
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_LATEST})

    async def own_metrics(self, request: web.Request) -> web.Response:
        return json_reply(await asyncio.to_thread(as_families, self._collect()))

    def _collect(self) -> list[Metric]:
        classes = [each.name for each in (*self._service.setup.rules.classes, UNMATCHED)]
        self._service.recorder.flush()
        self._service.recorder.metrics.keep_only_classes(classes)
        return list(self._registry.collect())

    async def models(self, request: web.Request) -> web.Response:
        service = self._service
        cors = cors_headers(request, service.config.cors_origins)
        if isinstance(tenant := service.setup.tenants.identify(request.headers), RequestError):
            return error_response(tenant, Api.OPENAI, cors)
        names = () if service.config.keeps_credentials else ("authorization", "x-api-key")
        credentials = {name: request.headers[name] for name in names if name in request.headers}
        with_hosted = tenant.name not in service.setup.rules.local_tenants
        cards = await service.fleet.model_cards(credentials, with_hosted)
        cards = with_aliases(cards, service.config.models)
        if allowed := service.setup.tenants.models.get(tenant.name or ""):
            cards = [card for card in cards if card["id"] in allowed]
        if (wanted := request.match_info.get("model")) is None:
            return web.json_response({"object": "list", "data": cards}, headers=cors)
        for card in cards:
            if card["id"] == wanted:
                return web.json_response(card, headers=cors)
        return error_response(
            not_found(wanted, [str(card["id"]) for card in cards], None), Api.OPENAI, cors
        )

    async def relay(self, request: web.Request) -> web.StreamResponse:
        route = self._service.setup.routes.find(request.method, request.path)
        if route is None:
            return self._off_route(request)
        if route.is_control:
            service = self._service
            if error := access.refusal(request, service.config, service.bound.host, is_change=True):
                return error_response(error, Api.OPENAI, {})
            return await control_engines(request, service.state, service.config)
        return await self._exchange(request, route)

    def shortcut(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse] | None:
        """Serves an inference request without aiohttp's router, unless it needs a 100 Continue."""
        route = self._service.setup.routes.find(request.method, request.path)
        if route and route.operation and "expect" not in request.headers:
            return self._exchange(request, route)
        return None

    def _exchange(self, request: web.BaseRequest, route: Route) -> Awaitable[web.StreamResponse]:
        if request.transport is None:
            raise asyncio.CancelledError
        return Exchange(self._service.pipeline, request, request.transport, route).run()

    def _off_route(self, request: web.Request) -> web.Response:
        cors = cors_headers(request, self._service.config.cors_origins)
        if cors and request.method == "OPTIONS" and not request.path.startswith(("/admin", "/ui")):
            asked = request.headers.get("access-control-request-headers", "")
            cors |= {"access-control-allow-headers": asked, "access-control-max-age": "600"}
            return web.Response(status=204, headers=cors | {"access-control-allow-methods": "*"})
        if request.headers.get("upgrade", "").lower() == "websocket":
            response = error_response(_NO_WEBSOCKET, api_of(request.path), cors)
            response.force_close()
            return response
        message = (
            f"{request.method} {request.rel_url.raw_path} is not a route of this proxy. Most "
            "start with /v1, and more can be listed under extra_routes in its config."
        )
        error = errors.UNKNOWN_ROUTE.saying(message)
        return error_response(error, api_of(request.path), cors)


class _Snapshot:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _for_admins(service: Service, handler: Any) -> Handler:
    async def guarded(request: web.Request) -> web.StreamResponse:
        if error := access.refusal(request, service.config, service.bound.host):
            challenge = {"www-authenticate": 'Basic realm="Tokenlane admin key"'}
            return error_response(error, Api.OPENAI, challenge)
        response: web.StreamResponse = await handler(request)
        return response

    return guarded


def _admin_routes(service: Service, siblings: Worker | None) -> list[web.RouteDef]:
    """The admin routes. With `siblings`, they cover all workers."""
    state = service.state
    return [
        *Dashboard(state, lambda: service.config, siblings).routes(),
        *Admin(state, lambda: service.config, siblings).routes(),
        *Explain(service.scheduler, lambda: service.pipeline.ingress).routes(),
    ]


async def listen_to_siblings(service: Service, worker: Worker) -> web.AppRunner:
    """Serves the admin routes of this worker alone, on a socket that only its siblings reach."""
    app = web.Application()
    app.router.add_get("/metrics", Handlers(service).own_metrics)
    app.add_routes(_admin_routes(service, None))
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
    await web.UnixSite(runner, worker.socket_of(worker.number)).start()
    return runner


async def listen(service: Service, bound: socket.socket | None = None) -> Listener:
    handlers, app = Handlers(service), web.Application()
    app.router.add_get("/", handlers.root)
    app.router.add_get("/health", handlers.health)
    app.router.add_get("/ready", handlers.ready)
    app.router.add_get("/metrics", handlers.metrics)
    app.router.add_get("/v1/models", handlers.models)
    app.router.add_get("/v1/models/{model:.+}", handlers.models)
    for route in _admin_routes(service, service.worker):
        app.router.add_route(route.method, route.path, _for_admins(service, route.handler))
    app.router.add_route("*", "/{path:.*}", handlers.relay)
    return await open_listener(
        app, handlers.shortcut, service.bound, lambda: service.config.timeouts.request_head_s, bound
    )
