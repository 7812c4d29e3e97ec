"""Replacing and stopping a proxy that is under load, as processes of their own."""

import asyncio
import os
import socket
from collections import Counter

import aiohttp
import pytest

from proxy.config.reader import ConfigError
from proxy.config.schema import Listen
from proxy.server.handover import Handover
from tests.support.commands import run
from tests.support.counting_server import CountingServer, counted, text_of
from tests.support.lab import config_text
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually
from tests.support.wire import chat

NUM_STREAMS = 200
GAP_S = 1 / 50


async def set_up(lab, **sections):
    """A backend on which long answers wait half way for the gate, and the flags of its proxy."""
    gate = asyncio.Event()

    async def wait_half_way(call, number):
        if number == 4:
            await gate.wait()

    server, config = await lab.start(CountingServer(wait_half_way)), lab.folder / "c.yaml"
    config.write_text(config_text([server], **sections))
    return server, gate, ["--config", str(config)]


@pytest.mark.parametrize("num_workers", [(1, 1), (2, 2)])
async def test_an_upgrade_loses_no_stream_and_no_new_request(lab, num_workers, tmp_path_factory):
    listen = {"handover_socket": str(tmp_path_factory.mktemp("run") / "s")}
    redis = {}
    if num_workers[1] > 1:
        redis["redis"] = {"url": (await lab.start(RedisServer(lab.folder))).url}
    server, gate, flags = await set_up(lab, listen=listen, **redis)
    old = await lab.command(*flags, "--workers", str(num_workers[0]))
    # A few of their connections stay open, and carry new requests to the old process.
    headers = [{"connection": "close"} if n % 20 else {} for n in range(NUM_STREAMS)]
    streams = [
        old.start(chat(user=f"s{n}", max_tokens=8), headers=each) for n, each in enumerate(headers)
    ]
    await eventually(lambda: server.num_active == NUM_STREAMS)
    arrivals = []

    async def arrive():
        while True:
            arrivals.append(old.start(chat(user="new", max_tokens=2)))
            await asyncio.sleep(GAP_S)

    arriving = asyncio.create_task(arrive())
    lab.stack.callback(arriving.cancel)
    new = await lab.command(*flags, "--workers", str(num_workers[1]))
    await eventually(lambda: "draining" in old.log.read_text())
    old.process.terminate()  # as an operator's script may, which must not cut the drain short
    await asyncio.sleep(0.3)
    gate.set()
    assert (new.port, await old.process.wait()) == (old.port, 0)
    await asyncio.sleep(0.2)
    arriving.cancel()

    for number, reply in enumerate(await asyncio.gather(*streams)):
        assert reply.is_ok and text_of(reply) == counted(f"s{number}", 8)
    texts = {text_of(reply) or reply.body for reply in await asyncio.gather(*arrivals)}
    assert texts == {counted("new", 2)}
    assert "Traceback" not in old.log.read_text() + new.log.read_text()
    new.process.terminate()
    assert await new.process.wait() == 0


async def test_a_successor_that_cannot_start_changes_nothing(lab, tmp_path_factory):
    listen = {"handover_socket": str(tmp_path_factory.mktemp("run") / "s")}
    _, _, flags = await set_up(lab, listen=listen)
    old = await lab.command(*flags)
    result = await asyncio.to_thread(run, "serve", *flags, "--port", str(free_ports(1)[0]))
    assert result.exit_code and f"listens on 127.0.0.1:{old.port}" in " ".join(
        result.output.split()
    )
    assert (await old.ask(chat(max_tokens=2))).is_ok and "draining" not in old.log.read_text()


async def test_during_a_shutdown_a_request_is_served_or_gets_a_503(lab):
    _, _, flags = await set_up(lab)
    proxy, results = await lab.command(*flags), Counter()

    async def keep_asking():
        while True:
            try:
                reply = await proxy.ask(chat("x" * 100_000, max_tokens=1))
            except aiohttp.ClientConnectorError:  # the port has closed, so nothing was sent
                return
            results["served" if reply.is_ok else reply.code] += 1
            await asyncio.sleep(0.01)

    clients = asyncio.gather(*(keep_asking() for _ in range(8)))
    await eventually(lambda: results["served"] > 20)
    proxy.process.terminate()
    await clients
    assert results.keys() == {"served", "shutting_down"} and await proxy.process.wait() == 0


async def test_no_port_is_taken_over_from_another_user(lab, monkeypatch, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "s"
    with socket.socket(socket.AF_UNIX) as foreign:
        foreign.bind(str(path))
        if user := os.geteuid():
            monkeypatch.setattr(os, "geteuid", lambda: user + 1)
            foreign.listen()
        else:  # a socket is of the user who listened on it
            os.seteuid(12345)
            foreign.listen()
            os.seteuid(0)
        with pytest.raises(ConfigError, match="another user"):
            Handover(Listen(handover_socket=str(path)), 1).inherit()
