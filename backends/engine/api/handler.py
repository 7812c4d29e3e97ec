"""Serves a generation request, or either step of vLLM's `kv_transfer_params` handshake."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import msgspec
from aiohttp import web

from backends.chat_apis.fields import InvalidRequestError, Json, read_fields
from backends.engine.api.completions import ChatReply, CompletionReply
from backends.engine.api.generation import Generation
from backends.engine.api.leases import Leases
from backends.engine.api.messages import MessagesReply
from backends.engine.api.peers import TransferPeers, offer_in
from backends.engine.api.preparation import prepare
from backends.engine.api.replies import Reply
from backends.engine.api.responses import ResponsesReply
from backends.engine.api.telemetry import Telemetry
from backends.engine.engine import Engine
from backends.engine.sequence import Sequence

APIS: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/messages": MessagesReply,
    "/v1/responses": ResponsesReply,
}


@dataclass
class GenerationHandler:
    engine: Engine
    telemetry: Telemetry
    leases: Leases
    peers: TransferPeers

    async def generate(self, http: web.Request) -> web.StreamResponse:
        """Serves one request. aiohttp cancels it at any `await` if the client leaves."""
        engine, arrived_at, api = self.engine, time.monotonic(), APIS[http.path]
        fields = read_fields(await http.read())
        with contextlib.ExitStack() as cleanup:
            remote_lease = cleanup.enter_context(contextlib.ExitStack())
            if offer := offer_in(fields):  # first, so that a refusal releases it too
                remote_lease.callback(self.peers.release, offer)
            prepared = await asyncio.to_thread(lambda: prepare(api.translate(fields), engine))
            request, generation = prepared.request, Generation(engine, prepared, arrived_at)
            reply = api(engine, generation, fields)
            trace = self.telemetry.tracer.begin(http.headers)
            cleanup.callback(self.telemetry.record, generation, trace)
            cleanup.callback(generation.abort)
            if offer:  # before any header is sent, so that a failure is a 500
                await self.peers.receive(offer, generation.first)
                remote_lease.close()
                generation.cached_at_prefill = offer.remote_prefill_cached_tokens
            generation.start()
            if request.is_prefill_only:
                return await self._prefill(http, generation.first, reply)
            if request.stream:
                return await _stream(http, reply)
            return _json(await reply.whole())

    async def _prefill(self, http: web.Request, sequence: Sequence, reply: Reply) -> web.Response:
        sequence.keeps_blocks = True
        try:
            fields = await reply.whole()
            return _json(fields | {"kv_transfer_params": self.leases.offer(sequence, http)})
        except BaseException:  # the offer is never sent, so nobody would release the blocks
            self.engine.end_lease(sequence)
            raise


def _json(fields: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(fields), content_type="application/json")


async def _stream(http: web.Request, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        try:
            async for event in reply.events():
                await response.write(event)
        except InvalidRequestError as error:
            await response.write(reply.error_event(error))
    return response
