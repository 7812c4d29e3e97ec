"""An LLM server on a real socket, whose answers a test writes."""

import asyncio
import json

from aiohttp import web

from tests.support.wire import ROLE, STOP, WORD


class Call:
    """One inference request. A script answers it with `send`, or by returning a response."""

    def __init__(self, request, body):
        self.request, self.body = request, body
        self.headers, self.path = request.headers, request.path_qs
        self.peer = request.transport.get_extra_info("peername")
        self.stream = None

    @property
    def json(self):
        return json.loads(self.body)

    async def send(self, *chunks):
        if self.stream is None:
            self.stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await self.stream.prepare(self.request)
        for chunk in chunks:
            await self.stream.write(chunk)

    def cut(self):
        self.request.transport.abort()


def words(count=3):
    async def script(call):
        await call.send(ROLE, *[WORD] * count, STOP)

    return script


def status(code, body=b'{"error":{"message":"marked"}}', kind="application/json", **headers):
    async def script(call):
        return web.Response(status=code, body=body, content_type=kind, headers=headers)

    return script


def gated(gate, before=(ROLE, WORD), after=(WORD, STOP)):
    """Streams that stay open until the test sets `gate`."""

    async def script(call):
        if before:
            await call.send(*before)
        await gate.wait()
        await call.send(*after)

    return script


async def silence(call):
    await asyncio.Event().wait()


class ScriptedServer:
    def __init__(
        self, script=None, models=("tiny",), prefix="", api_key=None, tls=None, owner=None
    ):
        self.script = script or words()
        self.models = list(models)
        self.prefix, self.api_key, self.tls, self.owner = prefix, api_key, tls, owner
        self.pages = {"/health": status(200)}
        """Scripts for the routes that are not inference."""
        self.calls = []
        self.num_active = self.peak_active = self.port = 0

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}{self.prefix}"

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        site = web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls, backlog=1024)
        await site.start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        """As a kill would: no reply is finished."""
        for site in self._runner.sites:
            await site.stop()
        while self._runner.server and self._runner.server.connections:
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
                else:
                    self._runner.server.connection_lost(connection)
            await asyncio.sleep(0.001)
        await self._runner.cleanup()

    async def _handle(self, request):
        call = Call(request, await request.content.read())
        if not request.path.startswith(self.prefix + "/"):
            return web.Response(status=500)
        path = request.path.removeprefix(self.prefix)
        is_allowed = request.headers.get("authorization") == f"Bearer {self.api_key}"
        if self.api_key and path.startswith("/v1") and not is_allowed:
            return web.json_response({"error": "Unauthorized"}, status=401)
        if path in self.pages:
            return await self.pages[path](call)
        if path == "/v1/models":
            card = {"object": "model", "max_model_len": 8192, "owned_by": self.owner}
            cards = [
                card | (each if isinstance(each, dict) else {"id": each}) for each in self.models
            ]
            return web.json_response({"object": "list", "data": cards})
        if path in ("/health", "/tokenize", "/server_info") or path.endswith("/metrics"):
            return web.Response(status=404)
        self.calls.append(call)
        self.num_active += 1
        self.peak_active = max(self.peak_active, self.num_active)
        try:
            response = await self.script(call)
        except ConnectionError:
            response = None
        finally:
            self.num_active -= 1
        return next(r for r in (response, call.stream, web.Response()) if r is not None)
