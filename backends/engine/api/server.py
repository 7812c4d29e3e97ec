"""The engine's routes, and the start and stop of its server."""

import asyncio
import contextlib
import logging
import signal
import time
from array import array
from collections.abc import AsyncIterator
from http import HTTPStatus

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from backends.chat_apis.fields import InvalidRequestError, read_fields
from backends.engine.api.handler import APIS, GenerationHandler
from backends.engine.api.kv_events import Publisher
from backends.engine.api.leases import ROUTE, Leases
from backends.engine.api.messages import MessagesReply
from backends.engine.api.peers import TransferPeers
from backends.engine.api.preparation import tokenize
from backends.engine.api.replies import Reply
from backends.engine.api.requests import (
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
    check_tokens,
    parse,
)
from backends.engine.api.telemetry import Telemetry
from backends.engine.engine import Engine, EngineError
from backends.engine.settings import KvSettings

log = logging.getLogger("tokenlane.engine")

_MAX_BODY_BYTES = 32 << 20
# The routes that only count tokens accept this many, or twice the context if that is more.
_MAX_COUNTED_TOKENS = 1 << 17
_NO_SHARING = KvSettings()


class _Handlers:
    """The routes that generate nothing."""

    def __init__(self, engine: Engine, telemetry: Telemetry, events: Publisher | None) -> None:
        self._engine = engine
        self._telemetry = telemetry
        self._events = events
        self._created = int(time.time())
        self._max_counted_tokens = max(_MAX_COUNTED_TOKENS, 2 * engine.max_model_len)

    async def tokenize(self, http: web.Request) -> web.Response:
        request = parse(read_fields(await http.read()), TokenizeRequest, self._engine.model_name)
        tokens = await self._tokens_of(request)
        limit = {"max_model_len": self._engine.max_model_len}
        return web.json_response({"count": len(tokens), **limit, "tokens": tokens.tolist()})

    async def detokenize(self, http: web.Request) -> web.Response:
        request = parse(read_fields(await http.read()), DetokenizeRequest, self._engine.model_name)
        check_tokens(request.tokens, "tokens", self._engine.tokenizer.vocab_size)
        if len(request.tokens) > self._max_counted_tokens:
            raise InvalidRequestError(
                "tokens", f"`tokens` holds over {self._max_counted_tokens} ids."
            )
        text = await asyncio.to_thread(self._engine.tokenizer.decode, request.tokens)
        return web.json_response({"prompt": text})

    async def count_tokens(self, http: web.Request) -> web.Response:
        fields = MessagesReply.translate(read_fields(await http.read()))
        tokens = await self._tokens_of(parse(fields, GenerateRequest, self._engine.model_name))
        return web.json_response({"input_tokens": len(tokens)})

    async def _tokens_of(self, request: TokenizeRequest) -> "array[int]":
        tokenizer, limit = self._engine.tokenizer, self._max_counted_tokens
        prompts = await asyncio.to_thread(tokenize, request, tokenizer, limit)
        if len(prompts.tokens) > 1:
            raise InvalidRequestError("prompt", "`prompt` must be one prompt here.")
        return prompts.tokens[0]

    async def models(self, http: web.Request) -> web.Response:
        card = {
            "id": self._engine.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenlane",
            "max_model_len": self._engine.max_model_len,
        }
        return web.json_response({"object": "list", "data": [card]})

    async def kv_event_sources(self, http: web.Request) -> web.Response:
        return web.json_response({"0": self._events.source} if self._events else {})

    async def reset_prefix_cache(self, http: web.Request) -> web.Response:
        return web.json_response({"success": self._engine.scheduler.blocks.forget_prefixes()})

    async def health(self, http: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, http: web.Request) -> web.Response:
        page = generate_latest(self._telemetry.registry)
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_LATEST})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InvalidRequestError as error:
        refusal = error
    except web.HTTPClientError as error:
        message = f"{request.path}: {error.text}"
        if error.status == HTTPStatus.NOT_FOUND:
            message = f"This engine serves {', '.join(APIS)}, but not {request.path}."
        refusal = InvalidRequestError(None, message, error.status)
    api = MessagesReply if request.path.startswith("/v1/messages") else Reply
    return web.json_response(api.error(refusal), status=refusal.status)


@contextlib.asynccontextmanager
async def listening(
    engine: Engine, host: str, port: int, kv: KvSettings = _NO_SHARING
) -> AsyncIterator[int]:
    """Runs the server and yields its port. A failed step ends it, as the cache may be corrupt."""
    leases, peers = Leases(engine, kv.lease_s), TransferPeers(engine, kv.peers)
    telemetry = Telemetry(engine, leases, peers)
    generator = GenerationHandler(engine, telemetry, leases, peers)
    events = Publisher(engine.scheduler.blocks) if kv.events else None
    handlers = _Handlers(engine, telemetry, events)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_BODY_BYTES)
    for path in APIS:
        app.router.add_post(path, generator.generate)
    app.router.add_post("/v1/messages/count_tokens", handlers.count_tokens)
    app.router.add_get(ROUTE, leases.read)
    app.router.add_delete(ROUTE, leases.release)
    app.router.add_post("/tokenize", handlers.tokenize)
    app.router.add_post("/detokenize", handlers.detokenize)
    app.router.add_get("/v1/models", handlers.models)
    app.router.add_get("/health", handlers.health)
    app.router.add_get("/metrics", handlers.metrics)
    app.router.add_get("/kv_event_sources", handlers.kv_event_sources)
    if events:
        app.router.add_post("/reset_prefix_cache", handlers.reset_prefix_cache)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(telemetry.tracer.close)
        if events:
            cleanup.callback(events.close)
        await cleanup.enter_async_context(peers)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            raise EngineError(f"cannot listen: {error.strerror or error}") from None
        if events:
            events.bind([host for host, *_ in runner.addresses], kv.events_port, kv.replay_port)
        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(part.run()) for part in (engine, events) if part]
            yield runner.addresses[0][1]
            for loop in loops:
                loop.cancel()


def serve(engine: Engine, host: str, port: int, kv: KvSettings) -> None:
    """Runs the server until SIGTERM or Ctrl-C."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with listening(engine, host, port, kv) as bound_port:
            log.info("listening on http://%s:%d (%s)", host, bound_port, engine.model_name)
            await stop.wait()

    uvloop.run(run())
