"""Servers that share a port, each on a loopback address of its own, and clients of theirs."""

import asyncio
import contextlib

from aiohttp import web

from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import eventually


class ServerAt(ScriptedServer):
    def __init__(self, ip, port, **options):
        super().__init__(**options)
        self.ip, self.port = ip, port

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.ip, self.port, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]


async def servers_at(lab, count, **options):
    servers = []
    for number in range(count):
        port = servers[0].port if servers else 0
        servers.append(await lab.start(ServerAt(f"127.0.0.{2 + number}", port, **options)))
    return servers


def fleet_of(proxy):
    return {server.name: server for server in proxy.service.fleet.servers}


async def fleet_becomes(proxy, *servers):
    """These and no others, and all of them up."""
    wanted = {(server.ip, True) for server in servers}
    await eventually(
        lambda: {(s.address.host, s.backend.is_up) for s in fleet_of(proxy).values()} == wanted
    )
    proxy.ever_served |= set(proxy.service.fleet.backends)


async def gets_requests(server):
    num_calls = len(server.calls)
    await eventually(lambda: len(server.calls) > num_calls)


async def error_of(proxy, words):
    await eventually(lambda: words in (proxy.service.discovery.status[0].error or ""))
    return proxy.service.discovery.status[0].error


@contextlib.asynccontextmanager
async def steady_load(proxy):
    """No request may fail while it lasts."""
    replies, is_over = [], False

    async def keep_asking():
        while not is_over:
            replies.append(await proxy.ask())
            await asyncio.sleep(0.05)

    clients = [asyncio.create_task(keep_asking()) for _ in range(3)]
    try:
        yield
    finally:
        is_over = True
        await asyncio.gather(*clients)
    assert replies and not [reply for reply in replies if not reply.is_ok]
