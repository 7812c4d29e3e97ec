"""The dashboard's verdict and figures, as /ui/state gives them."""

import asyncio
import base64

import pytest
from aiohttp import web

from policies.predict.step_time import Work
from proxy.admin.dashboard import figures, reasons
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat

pytestmark = pytest.mark.usefixtures("punctual_loop")

LAX = {"name": "chat", "ttft_ms": 60_000, "tpot_ms": 60_000}
STRICT = LAX | {"ttft_ms": 1}
IN_TURN = {"policy": "round_robin"}


@pytest.fixture(autouse=True)
def short_silences(monkeypatch):
    monkeypatch.setattr(reasons, "SILENT_S", 0.2)


def paced(gap_s, first_s=0.0):
    async def script(call):
        await asyncio.sleep(first_s)
        await call.send(ROLE, WORD)
        await asyncio.sleep(gap_s)
        await call.send(WORD, STOP)

    return script


async def state_of(proxy):
    return (await proxy.get("/ui/state")).json


async def verdict_saying(proxy, words):
    found = {}

    async def says_it():
        found.update((await state_of(proxy))["verdict"])
        return words in str(found)

    try:
        await eventually(says_it)
    except TimeoutError:
        pytest.fail(f"the verdict stayed {found}")
    return found


async def test_requests_that_hang_outweigh_a_minute_of_good_ones(lab):
    servers = await lab.servers(None, None)
    proxy = await lab.proxy(servers, classes=[LAX], routing=IN_TURN)
    assert (await state_of(proxy))["verdict"]["level"] == "idle"
    await asyncio.gather(*(proxy.ask() for _ in range(400)))
    assert (await verdict_saying(proxy, "400 of 400"))["level"] == "good"

    proxy.apply(servers, classes=[STRICT], routing=IN_TURN)
    for server in servers:
        server.script = silence
    hung = [proxy.start() for _ in range(4)]
    verdict = await verdict_saying(proxy, "No backend has sent anything")
    assert verdict["level"] == "bad" and "4 of 4 running" in verdict["evidence"]
    assert verdict["headline"] == "The TTFT target is being missed in class chat"

    for task in hung:
        task.cancel()
    assert (await verdict_saying(proxy, "4 clients left"))["level"] == "good"


@pytest.mark.parametrize(
    ("body", "before", "targets", "named"),
    [
        (chat(), (ROLE, WORD, WORD), {"tpot_ms": 1}, "TPOT"),
        (chat(), (ROLE, WORD), {"total_ms": 1}, "total time"),
        (chat(stream=False, max_tokens=2), (), {"ttft_ms": 1, "tpot_ms": 1}, "total time"),
    ],
)
async def test_a_running_request_misses_any_kind_of_target(lab, body, before, targets, named):
    server = await lab.server(gated(gate := asyncio.Event(), before))
    proxy = await lab.proxy([server], classes=[LAX | targets])
    running = proxy.start(body)
    verdict = await verdict_saying(proxy, "Backend a has sent nothing")
    assert verdict["level"] == "bad" and f"The {named} target" in verdict["headline"]
    gate.set()
    await running


async def test_one_stuck_stream_among_many_good_ones_is_a_warning(lab, monkeypatch):
    monkeypatch.setattr(figures, "STUCK_S", 0.05)
    server = await lab.server()
    proxy = await lab.proxy([server], classes=[LAX])
    await asyncio.gather(*(proxy.ask() for _ in range(120)))
    server.script = gated(gate := asyncio.Event(), before=())
    running = [proxy.start() for _ in range(3)]
    await eventually(lambda: server.num_active == 3)
    assert (await state_of(proxy))["verdict"]["level"] == "good"
    proxy.apply([server], classes=[STRICT])
    running.append(proxy.start())
    assert (await verdict_saying(proxy, "1 of 4 running"))["level"] != "bad"
    await verdict_saying(proxy, "warning")
    gate.set()
    await asyncio.gather(*running)


async def test_bad_requests_count_for_nothing(lab):
    server = await lab.server()
    proxy = await lab.proxy([server], classes=[LAX])
    await proxy.ask()
    server.script = status(400)
    replies = [await proxy.ask(body) for body in (chat(), b"{", chat(model="absent"))]
    assert [reply.status for reply in replies] == [400, 400, 404]
    assert (await verdict_saying(proxy, "1 of 1 request"))["level"] == "good"


async def test_a_small_failing_class_is_named_with_its_tenant_and_cause(lab):
    async def script(call):
        await (paced(0, first_s=0.3) if call.json["model"] == "rare" else words())(call)

    server = await lab.server(script, models=["tiny", "rare"])
    tenants = [{"name": name, "keys": [name]} for name in ("one", "two")]
    classes = [STRICT | {"name": "small", "models": ["rare"]}, LAX]
    proxy = await lab.proxy([server], classes=classes, tenants=tenants)
    await asyncio.gather(*(proxy.ask(headers={"x-api-key": "one"}) for _ in range(120)))
    await proxy.ask(chat(model="rare"), headers={"x-api-key": "two"})
    verdict = (await state_of(proxy))["verdict"]
    assert verdict["headline"] == "The TTFT target is being missed in class small, for tenant two"
    assert verdict["level"] == "bad" and "prefill on a" in verdict["reason"]


async def test_a_wait_in_the_proxy_names_what_holds_it(lab):
    server = await lab.server(gated(gate := asyncio.Event()))
    admission = [{"policy": "concurrency", "limit": 1}]
    proxy = await lab.proxy([server], classes=[LAX], admission=admission)
    running = [proxy.start()]
    await eventually(lambda: server.calls)
    proxy.apply([server], classes=[STRICT], admission=admission)
    running += [proxy.start() for _ in range(3)]
    await verdict_saying(proxy, "behind a concurrency limit")
    gate.set()
    await asyncio.gather(*running)


async def test_a_full_engine_is_told_from_a_slow_prefill(lab):
    async def metrics(call):
        figures = {"num_requests_running": 1, "num_requests_waiting": 7, "kv_cache_usage_perc": 1}
        return web.Response(text="".join(f"vllm:{key} {n}\n" for key, n in figures.items()))

    server = await lab.server(paced(0, first_s=0.3))
    server.pages["/metrics"] = metrics
    proxy = await lab.proxy([server], classes=[STRICT], health={"metrics_interval_s": 0.05})
    await proxy.ask()
    await verdict_saying(proxy, "the KV cache is full: 7 requests waiting on a")


async def test_failures_are_named_and_an_empty_fleet_is_never_green(lab):
    server = await lab.server(status(504))
    health = {"probe_interval_s": 0.05}
    proxy = await lab.proxy([server], classes=[LAX], health=health)
    await proxy.ask()
    verdict = await verdict_saying(proxy, "They end with backend_504 on a")
    assert verdict["headline"] == "Requests are failing in class chat"
    await server.stop()
    verdict = await verdict_saying(proxy, "No backend is up")
    assert verdict["level"] == "bad" and verdict["notes"] == ["Backend a is down."]


async def test_a_slow_backend_is_named_though_it_gets_no_traffic(lab):
    proxy = await lab.proxy(await lab.servers(None, None, None), classes=[LAX])
    await proxy.ask()
    work = Work(steps=10, num_decoding=1, context_tokens=100)
    for _ in range(40):
        for backend, step_s in zip(proxy.service.fleet.backends, (0.01, 0.01, 0.02), strict=True):
            backend.batch.model.learn(work, 10 * step_s, 0, None)
    await verdict_saying(proxy, "times as long as its peers for the same work")
    rows = (await state_of(proxy))["backends"]
    assert [row["name"] for row in rows if row["unlike"]] == ["c"]


async def test_a_backend_unlike_its_peers_is_named_in_a_healthy_fleet(lab):
    servers = await lab.servers(paced(0.01), paced(0.01), paced(0.4), status(503), None)
    servers[4].models = ["idle"]
    proxy = await lab.proxy(servers, classes=[LAX], routing=IN_TURN, limits={"retry_share": 2})
    await asyncio.gather(*(proxy.ask() for _ in range(32)))
    state = await state_of(proxy)
    backends = {each["name"]: each for each in state["backends"]}
    assert state["verdict"]["level"] == "good"
    assert [backends[name]["unlike"]["figure"] for name in "cd"] == ["tpot", "failed"]
    assert "Backend c decodes more slowly" in str(state["verdict"]["notes"])
    # One that has served nothing borrows no figure from the others.
    assert [backends["e"][key] for key in ("unlike", "ttft_ms", "tpot_ms")] == [None] * 3


def basic(password):
    return "Basic " + base64.b64encode(b"anyone:" + password).decode()


@pytest.mark.parametrize(
    ("admin", "authorization", "status"),
    [
        ({}, "Bearer secret", 403),
        ({"key": "secret"}, "", 401),
        ({"key": "secret"}, "Bearer secre", 401),
        ({"key": "secret"}, "Basic %%%", 401),
        ({"key": "secret"}, "Bearer secret", 200),
        ({"key": "secret"}, basic(b"secret"), 200),
    ],
)
@pytest.mark.parametrize("how", ["open bind", "foreign host name", "reverse proxy"])
async def test_beyond_loopback_it_takes_the_admin_key(lab, admin, authorization, status, how):
    proxy = await lab.proxy([await lab.server()], admin=admin)
    assert (await proxy.get("/ui/state")).status == (401 if admin else 200)
    headers = {"authorization": authorization}
    if how == "open bind":
        proxy.service.bound = type(proxy.service.bound)(host="0.0.0.0")
    elif how == "reverse proxy":
        headers["x-forwarded-for"] = "192.0.2.1"
    else:
        headers["host"] = "rebound.example"
    for path in ("/ui", "/ui/state", "/ui/requests", "/admin/requests"):
        assert (await proxy.get(path, headers=headers)).status == status


async def test_a_wait_for_full_engines_is_not_blamed_on_a_policy(lab):
    proxy = await lab.proxy([await lab.server(paced(0, first_s=0.3))], classes=[STRICT])
    [backend] = proxy.service.fleet.backends
    backend.slots.limit = 1
    await asyncio.gather(*(proxy.ask() for _ in range(10)))
    await verdict_saying(proxy, "the engines have no slot or no cache to spare")
