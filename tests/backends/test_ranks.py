"""Servers that have several data-parallel ranks behind one URL."""

import asyncio
import json

import pytest

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, status
from tests.support.waiting import eventually
from tests.support.wire import chat, text

ADMIN = {"authorization": "Bearer k"}
VLLM = (
    'vllm:num_requests_running{{engine="{0}"}} 0\nvllm:kv_cache_usage_perc{{engine="{0}"}} 0.{0}\n'
)
SGLANG = 'sglang:num_running_reqs{{dp_rank="{0}"}} 0\n'


def show_ranks(server, num_ranks, lines=VLLM):
    page = "".join(map(lines.format, range(num_ranks)))
    server.pages["/metrics"] = status(200, page.encode(), "text/plain")
    return server


async def test_each_rank_is_a_backend_under_the_servers_name(lab):
    server = show_ranks(await lab.server(gated(gate := asyncio.Event())), 3)
    proxy = await lab.proxy([server], routing={"policy": "round_robin"}, admin={"key": "k"})
    streams = [proxy.start() for _ in range(3)]
    await eventually(lambda: server.num_active == 3)
    for rank in range(3):
        assert await proxy.metric("backend_in_flight", backend="a", rank=str(rank)) == 1
        assert await proxy.metric("backend_kv_usage", backend="a", rank=str(rank)) == rank / 10
    assert await proxy.metric("backends_usable") == 1

    [shown] = (await proxy.get("/admin/status", headers=ADMIN)).json["backends"]
    assert (shown["name"], shown["in_flight"], shown["kv_usage"]) == ("a", 3, 0.2)
    drained = (await proxy.ask({}, "/admin/backends/a/drain", headers=ADMIN)).json
    assert [rank["state"] for rank in drained["ranks"]] == ["draining"] * 3
    gate.set()
    assert {reply.backend for reply in await asyncio.gather(*streams)} == {"a"}


@pytest.mark.parametrize("lines", [VLLM, SGLANG], ids=["vllm", "sglang"])
async def test_a_conversation_is_sent_to_its_rank_whatever_the_client_asks(lab, lines):
    server = show_ranks(await lab.server(), 3, lines)
    proxy = await lab.proxy([server], routing={"policy": "prefix_load"})

    async def rank_of(prompt):
        reply = await proxy.ask(chat(prompt), headers={"X-Data-Parallel-Rank": "9"})
        [sent] = server.calls[-1].headers.getall("x-data-parallel-rank")
        assert (reply.backend, reply.headers["x-tokenlane-rank"]) == ("a", sent)
        return sent

    homes = [await rank_of(text(8000, seed)) for seed in range(3)]
    assert sorted(homes) == ["0", "1", "2"]
    assert [await rank_of(text(8000, seed) + " more") for seed in (2, 1, 0)] == homes[::-1]


async def test_a_dead_servers_ranks_cost_a_request_only_one_try(lab):
    dead, alive = show_ranks(await lab.server(), 8), await lab.server()
    proxy = await lab.proxy([dead, alive], routing={"policy": "round_robin"})
    await dead.stop()
    assert {(await proxy.ask()).backend for _ in range(3)} == {"b"}


async def test_ranks_come_and_go_and_can_be_turned_off(lab):
    server = show_ranks(await lab.server(gated(gate := asyncio.Event())), 2)
    proxy = await lab.proxy([server], health=QUICK_HEALTH, routing={"policy": "round_robin"})
    streams = [proxy.start() for _ in range(2)]
    await eventually(lambda: server.num_active == 2)
    for num_ranks in (4, 1, 3):
        show_ranks(server, num_ranks)
        await proxy.metric_reaches("backend_up", num_ranks)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))

    proxy.apply([(server, {"ranks": False})], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_kv_usage", 0.2)
    await proxy.ask(headers={"x-data-parallel-rank": "1"})
    assert server.calls[-1].headers["x-data-parallel-rank"] == "1"
    assert await proxy.metric("backend_up") == 1


async def test_sglangs_own_account_gives_its_ranks_and_its_limits(lab, caplog):
    server = show_ranks(await lab.server(), 2, SGLANG)
    info = {"version": "0.5.23", "dp_size": 4, "enable_cache_report": False}
    server.pages["/server_info"] = status(200, json.dumps(info).encode())
    proxy = await lab.proxy([server], health=QUICK_HEALTH, auth={"cache_salt_per_tenant": True})
    await proxy.metric_reaches("backend_up", 4)
    assert await proxy.metric("backend_reporting") == 2
    assert "--enable-cache-report" in caplog.text and "may ignore cache_salt" in caplog.text


async def test_the_session_policy_keeps_each_session_on_one_rank(lab):
    server = show_ranks(await lab.server(), 4)
    proxy = await lab.proxy([server], routing={"policy": "session"})

    async def rank_of(session):
        return (await proxy.ask(headers={"x-session-id": str(session)})).headers["x-tokenlane-rank"]

    homes = [await rank_of(session) for session in range(21)]
    assert set(homes) == set("0123") and homes == [await rank_of(n) for n in range(21)]


@pytest.mark.parametrize(
    "page", [status(200, b"<html>"), status(404), status(200, VLLM.format(0).encode())]
)
async def test_one_bad_page_of_metrics_costs_no_rank_and_no_later_read(lab, page):
    server = show_ranks(await lab.server(), 3)
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    ranks, good, reads = proxy.service.fleet.backends, server.pages["/metrics"], []
    server.pages["/metrics"] = lambda call: (
        reads.append(call) or (good if reads[1:] else page)(call)
    )
    await eventually(lambda: len(reads) > 2, limit_s=10)
    assert proxy.service.fleet.backends == ranks and len(ranks) == 3
    server.pages["/metrics"] = page
    await eventually(lambda: len(proxy.service.fleet.backends) == 1)
