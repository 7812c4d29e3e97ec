"""Aliases, canaries and fallbacks, and the models that a tenant may use."""

import asyncio
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.scheduler.rules import Alias, AliasTarget
from tests.support.counting_server import CountingServer, counted, text_of
from tests.support.scripted_server import gated, status, words
from tests.support.waiting import eventually
from tests.support.wire import chat, text


def alias(fallbacks=(), fall_back_when=(), **weights):
    targets = [{"model": model, "weight": weight} for model, weight in weights.items()]
    extras = {"fallbacks": list(fallbacks), "fall_back_when": list(fall_back_when)}
    return [{"name": "chat", "targets": targets} | extras]


def key(name):
    return {"authorization": f"Bearer {name}"}


async def serving(lab, **scripts):
    return [await lab.server(script, models=(model,)) for model, script in scripts.items()]


async def test_an_alias_changes_only_the_model(lab):
    [server] = await serving(lab, real=words())
    proxy = await lab.proxy([server], models=alias(real=1))
    body = b'{"z":1.50,"messages":[{"role":"user","content":"chat"}],"model":"chat","stream":true}'
    reply = await proxy.ask(body)
    assert reply.is_ok and reply.headers["x-tokenlane-model"] == "real"
    assert server.calls[0].body == body.replace(b'"model":"chat"', b'"model":"real"')
    listed = (await proxy.get("/v1/models")).json["data"]
    assert [card["id"] for card in listed] == ["chat", "real"]


async def test_two_proxies_keep_a_conversation_on_one_version(lab):
    servers = await serving(lab, old=words(), new=words())
    proxies = [await lab.proxy(servers, models=alias(old=1, new=1)) for _ in range(2)]
    versions = Counter()
    for seed in range(20):
        turns, system = [text(500, seed), "Yes.", "And then?"], text(2000, "system")
        first = await proxies[0].ask(chat(turns[0], system=system, model="chat"))
        later = await proxies[1].ask(chat(*turns, system=system, model="chat"))
        assert first.headers["x-tokenlane-model"] == later.headers["x-tokenlane-model"]
        versions[first.headers["x-tokenlane-model"]] += 1
    assert versions.keys() == {"old", "new"}


@given(st.integers(1, 90), st.integers(1, 9))
def test_a_canary_gets_its_weight_and_raising_it_moves_nobody_back(weight, raised_by):
    def on_canary(weight):
        split = Alias("chat", (AliasTarget("old", 100 - weight), AliasTarget("new", weight)))
        return {each for each in range(1000) if split.models_for(each)[0] == "new"}

    before, after = on_canary(weight), on_canary(weight + raised_by)
    assert before <= after and len(before) == pytest.approx(10 * weight, abs=50)


@pytest.mark.parametrize("trouble", ["is down", 500, 503, 429])
async def test_the_fallback_answers_when_the_model_cannot(lab, trouble):
    main, spare = await serving(lab, main=status(trouble), spare=words())
    proxy = await lab.proxy([main, spare], models=alias(["spare"], main=1))
    if trouble == "is down":
        await main.stop()
    for _ in range(2):
        reply = await proxy.ask(chat("Hello", model="chat"))
        assert reply.is_ok and reply.headers["x-tokenlane-model"] == "spare"
        assert float(reply.headers["x-tokenlane-queue-ms"]) < 4000
    assert json.loads(spare.calls[0].body)["model"] == "spare"
    await proxy.settled()


async def test_a_bad_request_does_not_fall_back(lab):
    main, spare = await serving(lab, main=status(400), spare=words())
    proxy = await lab.proxy([main, spare], models=alias(["spare"], main=1))
    assert (await proxy.ask(chat("Hello", model="chat"))).status == 400 and not spare.calls


@pytest.mark.parametrize(("reasons", "model"), [([], "main"), (["overloaded"], "spare")])
async def test_a_full_model_is_waited_for_unless_the_alias_says_otherwise(lab, reasons, model):
    main, spare = await serving(lab, main=gated(gate := asyncio.Event()), spare=words())
    limit = [{"policy": "concurrency", "per_backend": 1}]
    proxy = await lab.proxy(
        [main, spare], models=alias(["spare"], reasons, main=1), admission=limit
    )
    first = proxy.start(chat("One", model="chat"))
    await eventually(lambda: main.calls)
    second = proxy.start(chat("Two", model="chat"))
    await eventually(lambda: spare.calls or proxy.service.scheduler.waiting)
    gate.set()
    assert (await first).is_ok and (await second).headers["x-tokenlane-model"] == model


async def test_a_prompt_that_is_too_long_goes_to_a_model_with_room(lab):
    short, long = await serving(lab, short=words(), long=words())
    card = {"data": [{"id": "long", "max_model_len": 100_000}]}
    long.pages["/v1/models"] = status(200, json.dumps(card).encode())
    proxy = await lab.proxy([short, long], models=alias(["long"], ["too_long"], short=1))
    replies = [await proxy.ask(chat(text(size, 0), model="chat")) for size in (4000, 80_000)]
    assert [reply.headers["x-tokenlane-model"] for reply in replies] == ["short", "long"]


async def test_an_alias_in_a_form_is_replaced_and_the_file_is_not(lab):
    [server] = await serving(lab, real=status(200, b"{}"))
    path = "/v1/audio/transcriptions"
    proxy = await lab.proxy([server], models=alias(real=1), extra_routes=[f"POST {path}"])
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    form = part % (b"file", b"chat") + part % (b"model", b"%b") + b"--b--\r\n"
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert (await proxy.ask(form % b"chat", path, headers=headers)).status == 200
    assert server.calls[0].body == form % b"real"


async def test_a_broken_stream_is_resumed_on_the_same_version(lab):
    servers = [await lab.start(CountingServer(gap_s=0.005)) for _ in range(2)]
    proxy = await lab.proxy(servers, models=alias(tiny=1), resume={"enabled": True})
    servers[0].thawed.clear(), servers[1].thawed.clear()
    asking = proxy.start(chat("Count", model="chat", user="u", max_tokens=400))
    await eventually(lambda: any(each.calls for each in servers))
    first, second = sorted(servers, key=lambda each: not each.calls)
    first.thawed.set(), second.thawed.set()
    await eventually(
        lambda: not any(b.pending_prefill_tokens for b in proxy.service.fleet.backends)
    )
    await first.stop()
    assert text_of(await asking) == counted("u", 400)
    assert {call.json["model"] for call in second.calls} == {"tiny"}


async def test_a_tenant_sees_and_uses_only_its_models(lab):
    servers = await serving(lab, small=words(), secret=words())
    tenants = [{"name": "kept", "keys": ["k"], "models": ["chat"]}, {"name": "free", "keys": ["f"]}]
    proxy = await lab.proxy(servers, models=alias(small=1), tenants=tenants)
    assert (await proxy.ask(chat("Hello", model="chat"), headers=key("k"))).is_ok
    assert (await proxy.ask(chat("Hello", model="secret"), headers=key("f"))).is_ok
    for model in ("secret", "small", "typo", None):
        reply = await proxy.ask(chat("Hello", model=model), headers=key("k"))
        assert (reply.status, reply.code) == (404, "model_not_found")
        assert reply.json["error"]["message"].endswith("The models are `chat`.")
    listed = (await proxy.get("/v1/models", headers=key("k"))).json["data"]
    assert [card["id"] for card in listed] == ["chat"]


async def test_a_tenant_at_its_limit_delays_no_other(lab):
    server = await lab.server(gated(gate := asyncio.Event()))
    proxy = await lab.proxy(
        [server],
        tenants=[{"name": name, "keys": [name]} for name in ("one", "two")],
        admission=[{"policy": "concurrency", "per_tenant": {"one": 2}}],
        classes=[{"name": "first", "tenants": ["one"]}, {"name": "rest"}],
    )
    flood = [proxy.start(headers=key("one")) for _ in range(5)]
    await proxy.queue_holds(3)
    other = proxy.start(headers=key("two"))
    await eventually(lambda: server.num_active == 3)
    gate.set()
    replies = await asyncio.gather(other, *flood)
    assert all(reply.is_ok for reply in replies) and server.peak_active == 3
    assert [reply.headers["x-tokenlane-class"] for reply in replies] == ["rest", *["first"] * 5]


async def test_a_key_is_read_from_its_file_and_follows_it(lab):
    server, secret, config = await lab.server(), lab.folder / "key", lab.folder / "c.yaml"
    secret.write_text("old\n")
    config.write_text('tenants: [{name: team, keys: ["${file:key}"]}]')
    proxy = await lab.command("--config", str(config), "--backend", server.url)
    assert (await proxy.ask(headers=key("old"))).is_ok
    secret.write_text("new\r\n", encoding="utf-8-sig")

    async def is_rotated():
        return (await proxy.ask(headers=key("new"))).is_ok

    await eventually(is_rotated)
    assert (await proxy.ask(headers=key("old"))).status == 401
