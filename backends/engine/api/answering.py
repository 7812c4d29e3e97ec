"""Serves a request to generate: whole, or either step of vLLM's `kv_transfer_params` handshake."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec
from aiohttp import web

from backends.engine.api.generation import Generation
from backends.engine.api.leases import Leases
from backends.engine.api.peers import Peers, offer_in
from backends.engine.api.replies import Json, Reply
from backends.engine.api.requests import GenerateRequest, RequestError, parse, read_fields
from backends.engine.api.telemetry import Telemetry
from backends.engine.engine import Engine
from backends.engine.sequence import Sequence

CHAT = "/v1/chat/completions"


@dataclass
class Answering:
    engine: Engine
    telemetry: Telemetry
    leases: Leases
    peers: Peers

    async def generate(self, http: web.Request) -> web.StreamResponse:
        """aiohttp cancels it when the client leaves, so every `await` is a way out."""
        engine, arrived_at, is_chat = self.engine, time.monotonic(), http.path == CHAT
        fields = read_fields(await http.read())
        with contextlib.ExitStack() as at_end:
            remote_lease = at_end.enter_context(contextlib.ExitStack())
            if offer := offer_in(fields):  # first, so that a refusal releases it too
                remote_lease.callback(self.peers.release, offer)
            request = parse(fields, GenerateRequest, engine.model_name)
            if getattr(request, needed := "messages" if is_chat else "prompt") is None:
                raise RequestError(needed, f"`{needed}` is required.")
            prompts = await asyncio.to_thread(request.tokenize, engine)
            generation = Generation(engine, request, prompts, arrived_at)
            trace = self.telemetry.tracer.begin(http.headers)
            at_end.callback(self.telemetry.record, generation, trace)
            at_end.callback(generation.abort)
            if offer:  # before any header is sent, so that a failure is a 500
                await self.peers.receive(offer, generation.first)
                remote_lease.close()
                generation.cached_at_prefill = offer.remote_prefill_cached_tokens
            generation.start()
            reply = Reply(generation, engine.model_name, is_chat)
            if request.is_prefill_only:
                return await self._prefill(http, generation.first, reply)
            if request.stream:
                return await _stream(http, reply.events(request.stream_options))
            return _json(await reply.whole())

    async def _prefill(self, http: web.Request, sequence: Sequence, reply: Reply) -> web.Response:
        sequence.keeps_blocks = True
        try:
            fields = await reply.whole()
            return _json(fields | {"kv_transfer_params": self.leases.offer(sequence, http)})
        except BaseException:  # no one will learn of the blocks
            self.engine.end_lease(sequence)
            raise


def _json(fields: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(fields), content_type="application/json")


async def _stream(http: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        async for event in events:
            await response.write(event)
    return response
