"""`serve --workers`."""

import asyncio
import os
import re
import signal

import aiohttp

from tests.support.commands import run
from tests.support.lab import Front, config_text
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import chat
from tokenlane.lab.record_files import RecordReader

ADMIN = {"authorization": "Bearer k"}


def test_workers_need_redis():
    result = run("serve", "--backend", "http://127.0.0.1:1", "--workers", "2")
    assert result.exit_code and "--workers needs it" in result.output


async def test_two_workers_serve_as_one(lab, replicas):
    servers, path = await lab.servers(None, None), lab.folder / "workers.yaml"
    sections = {"redis": {"url": replicas.redis.url}, "admin": {"key": "k"}}
    path.write_text(config_text(servers, **sections))
    records = lab.folder / "run.jsonl"
    started = await lab.command("--config", path, "--workers", "2", "--records", records)
    each_anew = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
    front = Front(await lab.stack.enter_async_context(each_anew), started.port)

    def pids():
        return [int(pid) for pid in re.findall(r"is process (\d+)", started.log.read_text())]

    async def by_worker(name):
        samples = [s for s in await front.samples() if s.name == f"tokenlane_{name}"]
        return [sum(s.value for s in samples if s.labels["worker"] == n) for n in "01"]

    async def both(name, value):
        async def has_reached():
            return await by_worker(name) == [value, value]

        await eventually(has_reached)

    await both("backend_up", 2)
    assert all([(await front.ask(chat("long " * 99))).is_ok for _ in range(30)])
    await front.metric_reaches("requests_total", 30)
    assert all(await by_worker("requests_total"))
    state = (await front.get("/ui/state", headers=ADMIN)).json
    assert (state["workers"], sum(point["requests"] for point in state["history"])) == (2, 30)

    await front.ask({}, "/admin/backends/a/drain", headers=ADMIN)
    assert await by_worker("backend_draining") == [1, 1]
    path.write_text(config_text(servers, classes=[{"name": "renamed"}], **sections))
    assert (await front.ask({}, "/admin/reload", headers=ADMIN)).is_ok
    assert {(await front.ask()).headers["x-tokenlane-class"] for _ in range(12)} == {"renamed"}
    started.process.send_signal(signal.SIGHUP)
    await eventually(lambda: started.log.read_text().count("reloaded") >= 4)

    # A replacement starts from the last good config, and takes the connections that waited for it.
    path.write_text("backends: [")
    await both("config_current", 0)
    os.kill(pids()[0], signal.SIGKILL)
    await eventually(lambda: len(pids()) == 3)
    replies = await asyncio.gather(*(front.ask() for _ in range(12)))
    assert {reply.headers["x-tokenlane-class"] for reply in replies if reply.is_ok} == {"renamed"}
    assert all(reply.is_ok for reply in replies)
    await both("backend_draining", 1)

    servers[1].script = gated(gate := asyncio.Event())
    streams = [front.start() for _ in range(6)]
    await eventually(lambda: servers[1].num_active == 6)
    os.kill(pids()[1], signal.SIGTERM)  # as systemd does
    await eventually(lambda: "requests for up to" in started.log.read_text())
    started.process.terminate()
    await eventually(lambda: started.log.read_text().count("requests for up to") == 2)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))
    assert await started.process.wait() == 0
    assert "Traceback" not in started.log.read_text()
    assert "worker=1" in started.log.read_text()
    files = [list(RecordReader([path])) for path in lab.folder.glob("run.[01].jsonl*")]
    prefixes = [{tuple(record.prefix_hashes) for record in file} - {()} for file in files]
    assert len(set.union(*prefixes)) == 1 < sum(map(bool, prefixes))


async def test_a_frozen_worker_is_replaced_and_orders_outlive_all_workers_and_redis(lab, replicas):
    drained, listed, added = await lab.servers(None, None, None)
    path, sections = lab.folder / "workers.yaml", {"redis": {"url": replicas.redis.url}}
    routing = {"policy": "round_robin"}
    path.write_text(config_text([drained, listed], admin={"key": "k"}, routing=routing, **sections))
    front = await lab.command("--config", path, "--workers", "2")
    await eventually(lambda: front.log.read_text().count("sharing state through Redis") == 2)
    closing = {"connection": "close"}
    await front.ask({}, "/admin/backends/a/drain", headers=ADMIN | closing)
    await front.ask({"url": added.url}, "/workers", headers=ADMIN | closing)
    await replicas.redis.stop()
    frozen, killed = map(int, re.findall(r"is process (\d+)", front.log.read_text()))
    os.kill(frozen, signal.SIGSTOP)
    os.kill(killed, signal.SIGKILL)
    replies = await asyncio.gather(*(front.ask(headers=closing) for _ in range(30)))
    assert all(reply.is_ok for reply in replies) and added.calls and not drained.calls
    assert "worker 0 has been frozen" in front.log.read_text()
