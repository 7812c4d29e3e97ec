"""Weight updates, cache flushes and the like."""

import pytest

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status

ADMIN = {"authorization": "Bearer k"}
UPDATE = "/update_weights_from_disk"
ROUTES = [f"POST {UPDATE}", "GET /flush_cache", "POST /wake_up", "POST /v1/load_lora_adapter"]
SECTIONS = {"admin": {"key": "k"}, "extra_routes": ROUTES, "health": QUICK_HEALTH}
DONE = status(200, b'{"success": true}')
ASLEEP = b'vllm:num_requests_running 0\nvllm:engine_sleep_state{sleep_state="awake"} 0\n'


@pytest.mark.parametrize("route", ROUTES)
async def test_it_needs_the_admin_key_and_reaches_backends_asleep_or_drained(lab, route):
    servers, (method, path) = await lab.servers(DONE, DONE, DONE), route.split()
    proxy = await lab.proxy(servers, tenants=[{"name": "t", "keys": ["t"]}], **SECTIONS)
    servers[0].pages["/metrics"] = status(200, ASLEEP)
    await proxy.metric_reaches("backend_up", 2)
    await proxy.ask({}, "/admin/backends/b/drain", headers=ADMIN)
    for headers in ({}, {"authorization": "Bearer t"}, {"authorization": "Basic Oms="}):
        assert (await proxy.ask({}, path, method, headers)).code == "admin_key_needed"
    reply = await proxy.ask({"path": "/new"}, f"{path}?tags=all", method, ADMIN)
    assert (reply.status, reply.json) == (200, {"success": True})
    for [call] in (server.calls for server in servers):
        assert (call.request.method, call.path) == (method, f"{path}?tags=all")
        assert call.json == {"path": "/new"} and "authorization" not in call.headers


async def test_each_failure_is_reported(lab):
    refusing = status(200, b'{"success": false, "message": "no such path"}')
    servers = await lab.servers(DONE, refusing, status(500), DONE)
    proxy = await lab.proxy(servers, **SECTIONS)
    await servers[3].stop()
    reply = await proxy.ask({}, UPDATE, headers=ADMIN)
    assert (reply.status, reply.code) == (502, "control_failed")
    results = [(each["success"], each["status"]) for each in reply.json["backends"]]
    assert results == [(True, 200), (False, 200), (False, 500), (False, None)]
    assert "no such path" in reply.json["backends"][1]["reply"]


async def test_weights_go_only_to_the_backends_of_one_model(lab):
    servers = [await lab.server(DONE, models=[name]) for name in ("small", "big", "big")]
    proxy = await lab.proxy(servers, **SECTIONS)
    assert (await proxy.ask({}, UPDATE, headers=ADMIN)).code == "invalid_model"
    assert (await proxy.ask({}, f"{UPDATE}?model=huge", headers=ADMIN)).code == "model_not_found"
    assert (await proxy.ask({}, f"{UPDATE}?model=big", headers=ADMIN)).is_ok
    assert (await proxy.ask({"model": "big"}, UPDATE, headers=ADMIN)).is_ok
    assert [[call.path for call in each.calls] for each in servers] == [[], *[[UPDATE] * 2] * 2]
