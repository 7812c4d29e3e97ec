import asyncio
import json

import pytest

from tests.support.collector import Collector
from tests.support.lab import config_text
from tests.support.scripted_server import gated, status
from tests.support.waiting import eventually
from tests.support.wire import chat, text

ADMIN, KEY = {"key": "admin-key"}, {"authorization": "Bearer admin-key"}
MARKER = "m4rker"


@pytest.mark.parametrize(
    "path", ["/admin/reload", "/admin/backends/a/drain", "/admin/backends/a/undrain"]
)
async def test_a_change_needs_the_admin_key_even_on_loopback(lab, path):
    server = await lab.server()
    proxy = await lab.proxy([server], admin=ADMIN, tenants=[{"name": "t", "keys": ["t-key"]}])
    for authorization in ("", "Bearer t-key", "Basic dTphZG1pbi1rZXk="):
        assert (await proxy.ask({}, path, headers={"authorization": authorization})).status == 401
    proxy.apply([server])
    assert (await proxy.ask({}, path, headers=KEY)).code == "admin_key_not_set"
    assert (await proxy.get("/admin/status", headers=KEY)).json["backends"][0]["state"] == "up"


async def test_a_drained_backend_finishes_reaches_zero_and_comes_back(lab):
    servers = [await lab.server(gated(gate := asyncio.Event())), await lab.server()]
    sections = {"admin": ADMIN, "routing": {"policy": "round_robin"}}
    proxy = await lab.proxy(servers, **sections)
    running = proxy.start()
    await eventually(lambda: servers[0].calls)
    state = (await proxy.ask({}, "/admin/backends/a/drain", headers=KEY)).json
    assert (state["state"], state["in_flight"]) == ("draining", 1)
    proxy.apply(servers, **sections)
    assert {(await proxy.ask()).backend for _ in range(4)} == {"b"}
    gate.set()
    assert (await running).is_ok and (await proxy.get("/admin/backends/a", headers=KEY)).json[
        "state"
    ] == "drained"
    await proxy.ask({}, "/admin/backends/a/undrain", headers=KEY)
    assert {(await proxy.ask()).backend for _ in range(4)} == {"a", "b"}
    assert (await proxy.ask({}, "/admin/backends/z/drain", headers=KEY)).status == 404


async def test_explain_says_where_and_why_and_sends_nothing(lab):
    servers = await lab.servers(None, None)
    proxy, body = await lab.proxy(servers), chat(text(8000, 0))
    home = (await proxy.ask(body)).backend
    explained = (await proxy.ask(body, "/admin/explain")).json
    assert explained["decision"]["backend"] == home and explained["decision"]["reason"].startswith(
        "slo: "
    )
    assert [each["name"] for each in explained["backends"] if each["cached_tokens"]] == [home]
    assert (
        explained["class"] == "short_prompt_short_answer"
        and sum(len(s.calls) for s in servers) == 1
    )
    assert (await proxy.ask(chat(model="absent"), "/admin/explain")).json["decision"][
        "action"
    ] == "refuse"
    assert (await proxy.ask(b"{", "/admin/explain")).code == "invalid_json"


async def test_explain_changes_nothing_that_a_later_request_sees(lab):
    async def after_explaining(num_times):
        limits = [{"policy": "rate_limit", "requests_per_minute": 4}]
        servers = await lab.servers(None, None, None)
        proxy = await lab.proxy(servers, routing={"policy": "round_robin"}, admission=limits)
        seen = []
        for turn in range(3):
            for number in range(num_times):
                await proxy.ask(chat(text(3000, number)), "/admin/explain", headers=session)
            reply = await proxy.ask(chat(text(3000, 0), *["More."] * 2 * turn), headers=session)
            seen.append((reply.status, reply.backend))
        rows = (await proxy.get("/admin/requests")).json["requests"]
        live = (await proxy.get("/admin/status")).json["sessions"]["live"]
        return seen, len(rows), live, await proxy.metric("predicted_cached_tokens_total")

    session = {"x-session-id": "one"}
    assert await after_explaining(5) == await after_explaining(0)


async def test_no_secret_or_prompt_shows_anywhere(lab):
    collector, failing = await lab.start(Collector()), await lab.server(status(500, b"{}"))
    server = await lab.server(api_key=f"backend-{MARKER}")
    (lab.folder / "p.py").write_text(
        "import tokenlane\nclass P(tokenlane.RoutingPolicy):\n"
        "    token: str\n    def choose(*_): 1 / 0"
    )
    config, key = lab.folder / "c.yaml", {"authorization": f"Bearer admin-{MARKER}"}
    good = config_text(
        [failing, (server, {"api_key": f"backend-{MARKER}"})],
        admin={"key": f"admin-{MARKER}"},
        tenants=[{"name": "t", "keys": [f"tenant-{MARKER}"]}],
        routing={"policy": "./p.py:P", "token": MARKER},
        tracing={"endpoint": collector.url, "headers": {"key": MARKER}, "schedule_delay_ms": 10},
        records={"path": "run.jsonl"},
        log={"level": "debug", "format": "json", "requests": "all"},
    )
    config.write_text(good)
    proxy = await lab.command("--config", str(config))
    await proxy.metric_reaches("backend_up", 2)
    tenant = {"x-api-key": f"tenant-{MARKER}"}
    replies = [
        await proxy.ask(chat(MARKER * 100), f"/v1/chat/completions?k={MARKER}", headers=tenant)
    ]
    replies += [
        await proxy.ask(headers={"x-api-key": MARKER}),
        await proxy.ask(f'{{"{MARKER}'.encode(), headers=tenant),
    ]
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(f"POST / HTTP/1.1\r\nauthorization\0: {MARKER}\r\n\r\n".encode())
    for broken in (
        good[:-1],
        good.replace('"keys": [', '"keys": [[').replace(
            f'tenant-{MARKER}"]', f'tenant-{MARKER}"]]'
        ),
    ):
        config.write_text(broken)
        replies.append(await proxy.ask({}, "/admin/reload", headers=key))
    assert [reply.status for reply in replies] == [200, 401, 400, 422, 422]
    for path in ("/admin/status", "/admin/config", "/ui/state", "/metrics"):
        replies.append(await proxy.get(path, headers=key))
        assert replies[-1].status == 200
    config.write_text(good)
    assert (await proxy.ask({}, "/admin/reload", headers=key)).status == 200
    writer.close()
    proxy.process.terminate()
    await proxy.process.wait()

    log, records = proxy.log.read_text(), (lab.folder / "run.jsonl").read_text()
    shown = [
        log,
        records,
        *(f"{r.headers}{r.body}" for r in replies),
        *(str(c.body) for c in collector.calls),
    ]
    assert len(collector.traces) == 3 and not [each for each in shown if MARKER in each]
    [line] = [each for each in map(json.loads, log.splitlines()) if each.get("status") == 200]
    assert (line["request_id"], line["trace_id"], line["tenant"]) == (
        *(replies[0].headers[name] for name in ("x-request-id", "x-tokenlane-trace-id")),
        "t",
    )
