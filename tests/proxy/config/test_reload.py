"""Changing the config under a running proxy."""

import asyncio
import os
import random
import re
import signal
import time
from itertools import zip_longest

import pytest
import yaml

from proxy.config import reload
from tests.support.lab import config_text
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, text


@pytest.fixture
async def watch(lab, monkeypatch):
    monkeypatch.setattr(reload, "POLL_INTERVAL_S", 0.02)

    def start(proxy):
        reloader = proxy.service.new_reloader(proxy.source, proxy.source.read())
        lab.stack.callback(asyncio.create_task(reloader.watch()).cancel)

    return start


def save_in_place(path, content):
    path.write_text(content)


def save_by_rename(path, content):
    path.with_suffix(".new").write_text(content)
    path.with_suffix(".new").replace(path)


def swap_like_a_configmap(path, content):
    """The file's own link never changes, and neither does its size or its time."""
    version = path.parent / f"..{len(list(path.parent.iterdir()))}"
    version.mkdir()
    (version / path.name).write_text(content)
    os.utime(version / path.name, (0, 0))
    (path.parent / "..next").symlink_to(version.name)
    (path.parent / "..next").replace(path.parent / "..data")
    if not path.is_symlink():
        path.unlink()
        path.symlink_to(f"..data/{path.name}")


@pytest.mark.parametrize("save", [save_in_place, save_by_rename, swap_like_a_configmap])
async def test_every_way_of_saving_applies(lab, watch, save):
    server = await lab.server()
    proxy = await lab.proxy([server])
    watch(proxy)
    for number in (1, 2):
        save(proxy.source.path, config_text([server], classes=[{"name": f"v{number}"}]))
        await proxy.metric_reaches("config_reloads_total", number, result="applied")
        assert (await proxy.ask()).headers["x-tokenlane-class"] == f"v{number}"


async def test_a_bad_file_changes_nothing_and_says_why(lab, watch, caplog):
    old, new = await lab.servers(words(), words())
    proxy = await lab.proxy([old])
    path, good = proxy.source.path, proxy.source.path.read_text()
    watch(proxy)
    half_right = config_text([new], routing={"policy": "least_request"})
    for number, content in enumerate(["", "backends: [", None, half_right], start=1):
        path.unlink() if content is None else save_by_rename(path, content)
        await proxy.metric_reaches("config_reloads_total", number, result="refused")
        assert (await proxy.ask()).is_ok and not new.calls
    assert "routing.policy: unknown policy `least_request`" in caplog.text
    assert await proxy.metric("config_current") == 0
    save_by_rename(path, good)
    await proxy.metric_reaches("config_current", 1)


async def test_a_change_of_port_is_said_to_need_a_restart(lab, watch, caplog):
    server = await lab.server()
    proxy = await lab.proxy([server])
    watch(proxy)
    save_by_rename(proxy.source.path, config_text([server], listen={"host": "localhost"}))
    await eventually(lambda: "takes a restart" in caplog.text)


async def test_streams_queue_load_and_cache_outlive_reloads(lab):
    gate, prompt = asyncio.Event(), text(8000, seed=1)
    first, second = await lab.servers(gated(gate), gated(gate))
    limit = [{"policy": "concurrency", "limit": 3}]
    proxy = await lab.proxy([first], admission=limit)
    asking = [proxy.start(chat(prompt)) for _ in range(5)]
    await proxy.queue_holds(2)

    for policy in ("round_robin", "session", "cache_aware"):
        proxy.apply([first, second], admission=limit, routing={"policy": policy})
        await proxy.all_up()
        assert await proxy.metric("backend_in_flight", backend="a") == 3
        assert await proxy.metric("waiting") == 2
    proxy.apply([first, second], classes=[{"name": "renamed"}], routing={"policy": "cache_aware"})
    await eventually(lambda: first.num_active == 5)  # the limit is gone, the prefix is not

    proxy.apply([second])
    proxy.apply([first, second])
    assert await proxy.metric("backend_in_flight", backend="a") == 5
    proxy.apply([second])
    gate.set()
    replies = await asyncio.gather(*asking)
    assert {reply.body for reply in replies} == {ROLE + WORD * 2 + STOP}
    assert sum(reply.headers["x-tokenlane-class"] == "renamed" for reply in replies) == 2


@pytest.mark.parametrize("seed", range(4))
async def test_counters_return_to_zero_after_any_mix_over_real_sockets(lab, seed):
    rng = random.Random(seed)

    async def script(call):
        fate = rng.choice(["ok", "ok", "ok", "cut", "cut late", "hang", 400, 500, 503])
        await asyncio.sleep(rng.random() / 100)
        if isinstance(fate, int):
            return await status(fate)(call)
        if fate != "cut":
            await call.send(ROLE, WORD)
        return (
            await {"ok": words(), "hang": silence}[fate](call) if "cut" not in fate else call.cut()
        )

    def sections():
        return {
            "routing": {
                "policy": rng.choice(["slo", "prefix_load", "power_of_two", "round_robin"])
            },
            "admission": [{"policy": "concurrency", "per_backend": rng.randint(2, 8)}],
            "classes": [{"name": rng.choice("xyz"), "max_prompt_tokens": 300}],
            "queue": {"max_waiting": 20, "max_wait_s": 0.2},
            "timeouts": {"idle_s": 0.05, "whole_reply_s": 0.1},
        }

    servers = await lab.servers(script, script, script)
    proxy = await lab.proxy(servers, **sections())
    asking = []
    for number in range(200):
        body = chat(text(rng.randrange(3000), number % 9), stream=rng.random() < 0.8)
        asking.append(proxy.start(body))
        await asyncio.sleep(rng.random() / 250)
        if rng.random() < 0.3:
            rng.choice(asking[-10:]).cancel()
        if rng.random() < 0.05:
            proxy.apply(rng.sample(servers, rng.randint(2, 3)), **sections())
    await asyncio.wait(asking)
    await proxy.settled()
    await eventually(lambda: not any(server.num_active for server in servers))
    outcomes = {s.labels.get("outcome") for s in await proxy.samples()}
    assert {"ok", "client_left", "backend_error", "timeout"} <= outcomes
    assert "proxy_error" not in outcomes


async def test_sighup_picks_up_a_plugins_new_code(lab):
    servers = await lab.servers(words(), words())
    plugin, config = lab.folder / "pick.py", lab.folder / "c.yaml"
    code = (
        "from tokenlane import RoutingPolicy\n"
        "class Pick(RoutingPolicy):\n"
        "    def choose(self, request, backends, context):\n"
        "        return %s(backends, key=lambda backend: backend.name)\n"
    )
    plugin.write_text(code % "min")
    config.write_text(config_text(servers, routing={"policy": "./pick.py:Pick"}))
    proxy = await lab.command("--config", str(config))
    await proxy.metric_reaches("backend_up", 2)
    assert (await proxy.ask()).backend == "a"
    plugin.write_text(code % "max")
    proxy.process.send_signal(signal.SIGHUP)
    await proxy.metric_reaches("config_reloads_total", 1, result="applied")
    assert (await proxy.ask()).backend == "b"


async def test_a_removed_backends_series_go_after_a_while(lab):
    servers, skipped_s = await lab.servers(None, None), 0
    proxy = await lab.proxy(
        servers, routing={"policy": "round_robin"}, clock=lambda: time.monotonic() + skipped_s
    )
    assert {(await proxy.ask()).backend for _ in servers} == {"a", "b"}
    proxy.apply(servers[:1])
    await proxy.metric_reaches("requests_total", 1, backend="b")

    skipped_s = 601
    proxy.apply(servers[:1])
    assert {sample.labels.get("backend") for sample in await proxy.samples()} == {"a", None}


GUARDED = """\
admin:
  key: admin-key
tenants:
  - name: team
    keys:
      - team-key
"""


async def test_a_file_cut_short_anywhere_lets_nobody_in(lab):
    server = await lab.server()
    proxy = await lab.proxy([server], **yaml.safe_load(GUARDED))
    head = f"backends: [{{url: '{server.url}'}}]\n"
    reloader = proxy.service.new_reloader(proxy.source, proxy.source.read())
    for ending in (GUARDED, "".join(reversed(re.split("(?=tenants)", GUARDED)))):
        for length in range(len(ending) - 1):
            proxy.source.path.write_text(head + ending[:length])
            assert await reloader.reload_now(), ending[:length]
    assert (await proxy.ask()).status == 401

    proxy.source.path.write_text(head + "tenants: []\nadmin: {key: null}\n")
    assert await reloader.reload_now() is None and (await proxy.ask()).is_ok


async def waiting_behind_one(lab, bodies, headers=(), **sections):
    """A proxy whose one running request ends with the gate, and the requests that wait for it."""
    server = await lab.server(gated(gate := asyncio.Event()), models=["tiny", "v1", "v2"])
    sections["admission"] = [{"policy": "concurrency", "limit": 1}]
    proxy = await lab.proxy([server], **sections)
    asking = []
    for count, (body, each) in enumerate(zip_longest(bodies, headers)):
        asking.append(proxy.start(body, headers=each))
        await eventually(lambda: server.calls)
        await proxy.queue_holds(count)

    async def replies_after(**changes):
        proxy.apply([server], **sections | changes)
        gate.set()
        return await asyncio.gather(*asking)

    return server, replies_after


async def test_waiting_requests_follow_their_alias(lab):
    def alias(name, model):
        return {"name": name, "targets": [{"model": model}]}

    bodies = [chat(model=name) for name in ("chat", "chat", "tiny")]
    server, replies_after = await waiting_behind_one(lab, bodies, models=[alias("chat", "v1")])
    replies = await replies_after(models=[alias("chat", "v2"), alias("tiny", "v1")])
    assert [reply.headers["x-tokenlane-model"] for reply in replies] == ["v1", "v2", "v1"]
    assert [call.json["model"] for call in server.calls] == ["v1", "v2", "v1"]


async def test_waiting_requests_lose_what_their_key_has_lost(lab):
    tenants = [{"name": "a", "keys": ["old", "new"]}, {"name": "b", "keys": ["b"]}]
    headers = [{"x-api-key": key} for key in ("old", "old", "new", "b")]
    server, replies_after = await waiting_behind_one(lab, [chat()] * 4, headers, tenants=tenants)
    tenants = [{"name": "a", "keys": ["new"]}, {"name": "b", "keys": ["b"], "models": ["v1"]}]
    replies = await replies_after(tenants=tenants)
    assert [reply.status for reply in replies] == [200, 401, 200, 404] and len(server.calls) == 2


async def test_a_key_that_is_revoked_during_an_upload_sends_nothing(lab):
    server, tenants = await lab.server(), [{"name": n, "keys": [n]} for n in ("gone", "stays")]
    proxy = await lab.proxy([server], tenants=tenants)

    async def slowly():
        yield b'{"model": '
        await eventually(lambda: proxy.service.shutdown.cutoffs)
        proxy.apply([server], tenants=tenants[1:])
        yield b'"tiny"}'

    reply = await proxy.ask(slowly(), headers={"x-api-key": "gone"})
    assert reply.status == 401 and not server.calls
