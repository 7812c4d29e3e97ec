"""Finding backends, and judging them by their probes."""

import asyncio
import gzip
import ssl

import pytest
import trustme

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import CHAT, STOP, WORD, chat, fixture, text


async def test_a_backend_may_start_after_the_proxy(lab):
    server = await lab.server()
    await server.stop()
    queue = {"no_backend_wait_s": 0}
    proxy = await lab.proxy([server], wait=False, health=QUICK_HEALTH, queue=queue)
    assert ((await proxy.get("/health")).status, (await proxy.get("/ready")).status) == (200, 503)
    assert (await proxy.ask()).code == "no_backend"
    await server.start()
    await proxy.all_up()
    assert (await proxy.get("/ready")).status == 200 and (await proxy.ask()).is_ok


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


async def test_https_a_key_and_a_path_prefix_together(lab, tls):
    server = await lab.server(prefix="/team/a", api_key="backend-key", tls=tls)
    settings = {"url": server.url + "/v1/", "api_key": "backend-key", "ca_file": "ca.pem"}
    proxy = await lab.proxy([(server, settings)])
    client_keys = {"authorization": "Bearer client-key", "x-api-key": "client-key"}
    assert all([(await proxy.ask(headers=client_keys)).is_ok for _ in range(2)])
    assert server.calls[0].path == "/team/a" + CHAT and "x-api-key" not in server.calls[0].headers
    assert (await proxy.get("/v1/models")).json["data"][0]["id"] == "tiny"


async def test_a_certificate_that_is_not_trusted_is_named(lab, tls, caplog):
    proxy = await lab.proxy([await lab.server(tls=tls)], wait=False, queue={"no_backend_wait_s": 0})
    await eventually(lambda: "certificate verify failed" in caplog.text)
    assert (await proxy.ask()).status == 503


async def test_a_backend_with_a_key_of_its_own_takes_the_clients(lab, caplog):
    proxy = await lab.proxy([await lab.server(api_key="k")])
    key = {"authorization": "Bearer k"}
    assert "HTTP 401, it needs a key" in caplog.text
    assert (await proxy.ask()).status == 401 and (await proxy.ask(headers=key)).is_ok
    assert (await proxy.get("/v1/models")).json["data"] == []
    assert (await proxy.get("/v1/models", headers=key)).json["data"][0]["id"] == "tiny"


async def test_a_server_with_no_health_models_or_metrics_is_served(lab):
    server = await lab.server()
    server.pages = {"/v1/models": status(404)}
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    assert (await proxy.ask(chat(model="any"))).is_ok
    assert await proxy.metric("backend_reporting") == 0


async def test_failed_probes_take_a_backend_out_but_leave_its_streams(lab):
    gate = asyncio.Event()
    first, second = await lab.servers(gated(gate), words())
    proxy = await lab.proxy([first, second], health=QUICK_HEALTH)
    running = proxy.start(chat(text(4000, seed=1)))
    await eventually(lambda: first.num_active)
    assert await proxy.metric("backend_shadow_tokens") > 0

    first.pages["/health"] = status(503)
    await proxy.metric_reaches("backend_up", 1)
    assert {(await proxy.ask()).backend for _ in range(3)} == {"b"}
    assert await proxy.metric("backend_shadow_tokens", backend="a") == 0
    gate.set()
    assert (await running).is_ok
    first.pages["/health"] = status(200)
    await proxy.metric_reaches("backend_up", 2)


async def test_flowing_tokens_excuse_unanswered_probes(lab):
    probes = asyncio.Queue()

    async def too_busy_to_answer(call):
        probes.put_nowait(call)
        await silence(call)

    async def one_token_for_each_probe(call):
        server.pages["/health"] = too_busy_to_answer
        for _ in range(3):
            await probes.get()
            assert await proxy.metric("backend_up") == 1
            await call.send(WORD)
        await call.send(STOP)

    server = await lab.server(one_token_for_each_probe)
    health = QUICK_HEALTH | {"probe_timeout_s": 0.4, "down_after_probes": 1}
    proxy = await lab.proxy([server], health=health)
    assert (await proxy.ask()).is_ok
    await proxy.metric_reaches("backend_up", 0)


async def test_the_shadow_cache_takes_the_engines_real_size(lab):
    server = await lab.server()
    server.pages["/metrics"] = status(200, fixture("vllm_metrics.txt"), "text/plain")
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_kv_capacity_tokens", 11648)
    for seed in range(10):
        await proxy.ask(chat(text(8000, seed)))
    assert 11_000 < await proxy.metric("backend_shadow_tokens") <= 11_648


async def test_metrics_that_hang_mean_unknown_and_stop_nothing(lab):
    server = await lab.server()
    server.pages["/metrics"] = status(200, b"vllm:num_requests_running 1\n", "text/plain")
    health = QUICK_HEALTH | {"probe_timeout_s": 0.3}
    proxy = await lab.proxy([server], health=health, admission=[{"policy": "kv_pressure"}])
    await proxy.metric_reaches("backend_reporting", 1)
    server.pages["/metrics"] = silence
    await proxy.metric_reaches("backend_reporting", 0)
    assert (await proxy.ask()).is_ok


async def endless(call):
    while True:
        await call.send(b" " * 2**20)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (status(200, b'{"data":[{"id":"m","x":%b}]}' % (b"[" * 5000 + b"]" * 5000)), "recursion"),
        (status(200, b'{"data":[{"id":"m","x":%b}]}' % (b"[" * 500 + b"]" * 500)), "too many"),
        (status(200, b'{"data":[{"id":"\xff"}]}'), "UTF-8"),
        (status(200, gzip.compress(bytes(9 << 20)), **{"content-encoding": "gzip"}), "over 4 MiB"),
        (endless, "over 4 MiB"),
    ],
    ids=["deep", "too deep to show", "not text", "compressed", "endless"],
)
async def test_a_garbled_list_keeps_the_last_and_the_probes_go_on(lab, caplog, script, reason):
    server = await lab.server()
    proxy = await lab.proxy([server], health=QUICK_HEALTH | {"models_interval_s": 0.01})
    server.pages["/v1/models"] = script
    await eventually(lambda: "gives no model list" in caplog.text and reason in caplog.text)
    assert [card["id"] for card in (await proxy.get("/v1/models")).json["data"]] == ["tiny"]
    server.pages["/health"] = status(503)
    await proxy.metric_reaches("backend_up", 0)


async def test_a_task_that_fails_is_logged_once_counted_and_started_again(lab, monkeypatch):
    server, lab.expected_tracebacks = await lab.server(), 1
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    before = await proxy.metric("task_failures_total", task="probes")
    errors = [ZeroDivisionError(), asyncio.CancelledError()]

    def fail_twice(max_idle_s=0):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(proxy.service.fleet.named("a").pool, "close_idle", fail_twice)
    await proxy.metric_reaches("task_failures_total", before + 2, task="probes")
    server.pages["/health"] = status(503)
    await proxy.metric_reaches("backend_up", 0)


async def test_a_sleeping_engine_is_down_from_the_start_and_until_it_wakes(lab):
    sleeper, other = await lab.servers(None, None)

    def set_awake(awake):
        page = (
            f'vllm:num_requests_running 0\nvllm:engine_sleep_state{{sleep_state="awake"}} {awake}'
        )
        sleeper.pages["/metrics"] = status(200, page.encode(), "text/plain")

    set_awake(0)
    proxy = await lab.proxy([sleeper, other], wait=False, health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_asleep", 1)
    assert {(await proxy.ask(chat(text(400, seed)))).backend for seed in range(4)} == {"b"}
    set_awake(1)
    await proxy.all_up()
    set_awake(0)
    await proxy.metric_reaches("backend_up", 0, backend="a")
    assert (await proxy.get("/admin/backends/a")).json["asleep"]


async def test_tensorrt_llms_metrics_are_found_at_their_own_path(lab):
    server = await lab.server()
    server.pages["/metrics"] = status(200, b"[]")
    server.pages["/prometheus/metrics"] = status(200, b"trtllm_num_requests_running 3\n")
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_engine_running", 3)


async def test_ollama_is_not_taken_for_frozen_while_it_loads_a_model(lab):
    ollama = await lab.server(silence, models=["llama3:latest"], owner="library")
    frozen = await lab.server(silence)
    proxy = await lab.proxy([ollama, frozen], health=QUICK_HEALTH | {"frozen_after_s": 0.1})
    asking = [proxy.start(chat(model="llama3"))]
    await eventually(lambda: ollama.calls)
    await asyncio.sleep(0.3)
    asking.append(proxy.start())
    await proxy.metric_reaches("backend_ejected", 1, backend="b")
    assert await proxy.metric("backend_ejected", backend="a") == 0
    for each in asking:
        each.cancel()


async def test_bad_requests_eject_nobody_even_without_retries(lab):
    proxy = await lab.proxy(await lab.servers(status(500), status(500)), limits={"max_retries": 0})
    assert {(await proxy.ask()).status for _ in range(14)} == {500}
    assert await proxy.metric("backend_ejected") == 0
