"""What real clients send, beyond a plain JSON request."""

import asyncio
import gzip
import json
import multiprocessing
import os
import signal
import sys

import aiohttp
import openai
import pytest

from proxy.protocol.forms import form_fields
from tests.proxy.server.test_listener import reply_to
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat, text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OK = status(200, b'{"text":"fine"}')


@pytest.mark.parametrize(("name", "compress"), [("zstd", zstd.compress), ("gzip", gzip.compress)])
async def test_a_compressed_body_is_served_and_limited_by_its_real_size(lab, name, compress):
    server, headers = await lab.server(), {"content-encoding": name}
    proxy = await lab.proxy([server], limits={"max_body_mb": 1})
    body = json.dumps(chat(text(700_000, 0))).encode()
    assert (await proxy.ask(compress(body), headers=headers)).is_ok
    assert server.calls[0].body == body and "content-encoding" not in server.calls[0].headers
    assert (await proxy.ask(compress(b" " * 20_000_000), headers=headers)).status == 413
    assert (await proxy.ask(b"not compressed", headers=headers)).status == 400


async def test_a_websocket_is_told_to_use_http(lab):
    proxy = await lab.proxy([await lab.server()])
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await proxy.session.ws_connect(proxy.url + "/v1/responses")
    assert refusal.value.status == 426


async def test_an_offer_of_http2_is_passed_over(lab):
    """Java's HTTP client makes it with each request."""
    server, body = await lab.server(), json.dumps(chat()).encode()
    head = (
        f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nconnection: Upgrade, HTTP2-Settings, close\r\n"
        f"upgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    assert b" 200 " in await reply_to(await lab.proxy([server]), head.encode() + body)
    assert server.calls[0].body == body


@pytest.mark.parametrize("method", ["HEAD", "GET"])
async def test_the_root_answers_without_a_key(lab, method):
    proxy = await lab.proxy([await lab.server()], tenants=[{"name": "a", "keys": ["k"]}])
    assert (await proxy.ask(path="/", method=method)).status == 200


@pytest.mark.parametrize("size_bytes", [100, 3_000_000])
async def test_an_upload_goes_to_the_model_in_its_form(lab, size_bytes):
    servers = [await lab.server(OK, models=[name]) for name in ("tiny", "ears")]
    proxy = await lab.proxy(servers, extra_routes=["POST /v1/audio/transcriptions"])
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="-") as client:
        create, file = client.audio.transcriptions.create, ("a.wav", b"\xff" * size_bytes)
        for _ in range(4):
            assert (await create(model="ears", file=file)).text == "fine"
        with pytest.raises(openai.NotFoundError):
            await create(model="absent", file=file)
    assert not servers[0].calls


def test_a_form_is_read_however_it_is_spelt():
    kind = 'Multipart/Form-Data; charset=utf-8; boundary="a:b"'
    form = (
        b'--a:b\r\nContent-Disposition: form-data; filename="model"; name="file"\r\n\r\n'
        b'content-disposition: form-data; name="model"\r\n\r\nnot this\r\n'
        b"--a:b\r\nContent-Type: text/plain\r\nContent-Disposition: form-data; name=model\r\n"
        b"Content-Length: 4\r\n\r\nears\r\n--a:b--\r\n"
    )
    assert form_fields(form, kind)["model"] == "ears"
    assert form_fields(form, "multipart/form-data") == form_fields(form[:50], kind) == {}


async def test_counting_tokens_spends_none_of_a_rate_limit(lab):
    limit = [{"policy": "rate_limit", "tokens_per_minute": 6000}]
    proxy = await lab.proxy([await lab.server(OK)], admission=limit)
    for _ in range(3):
        assert (await proxy.ask(chat(text(100_000, 0)), "/v1/messages/count_tokens")).is_ok


@pytest.mark.parametrize(("owner", "is_cached"), [("vllm", True), ("sglang", False)])
async def test_no_cache_is_promised_behind_a_billing_line_that_stays(lab, owner, is_cached):
    server = await lab.server(OK)
    cards = {"data": [{"id": "tiny", "owned_by": owner}]}
    server.pages["/v1/models"] = status(200, json.dumps(cards).encode())
    proxy = await lab.proxy([server])
    for serial in range(2):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={serial};"}]
        await proxy.ask(chat(text(5000, 0), stream=False) | {"system": system}, "/v1/messages")
    assert (await proxy.metric("predicted_cached_tokens_total") > 0) == is_cached


async def test_a_client_that_waits_for_100_continue_gets_it(lab):
    proxy = await lab.proxy([await lab.server()])
    assert (await proxy.ask(headers={"expect": "100-continue"})).is_ok


async def test_large_bodies_do_not_queue_for_one_helper(lab):
    before, body = set(multiprocessing.active_children()), chat(text(3_000_000, 0))
    proxy = await lab.proxy([await lab.server()])
    await proxy.ask(body)
    [helper] = set(multiprocessing.active_children()) - before
    os.kill(helper.pid, signal.SIGSTOP)
    asks = [proxy.start(body), proxy.start({"model": "tiny", "messages": [{}] * 300_000})]
    try:
        await eventually(lambda: any(ask.done() for ask in asks))
    finally:
        os.kill(helper.pid, signal.SIGCONT)
    assert all(reply.status == 200 for reply in await asyncio.gather(*asks))
