"""What happens on a connection before, and apart from, a request to a backend."""

import asyncio
import contextlib
import json
import logging
import resource
import ssl
import time

import aiohttp
import pytest
import trustme

from proxy.config.schema import LogSettings
from proxy.server import logs
from tests.support.scripted_server import silence
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat


async def reply_to(proxy, sent):
    """All that comes back before the proxy closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    with contextlib.closing(writer):
        writer.write(sent)
        async with asyncio.timeout(20):
            return await reader.read()


async def test_out_of_file_descriptors_every_client_gets_a_503(lab):
    server = await lab.server(silence)
    proxy = await lab.command("--backend", server.url)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (80, hard))
    asks = [proxy.start() for _ in range(150)]
    await eventually(lambda: sum(ask.done() for ask in asks) + server.num_active == len(asks))
    refused = [ask.result() for ask in asks if ask.done()]
    assert len(refused) > 100
    assert {(reply.status, reply.code) for reply in refused} == {(503, "out_of_sockets")}
    assert "connections are being turned away" in proxy.log.read_text()
    for ask in asks:
        ask.cancel()
    resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, limit)
    assert (await proxy.get("/health")).status == 200


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"])
async def test_a_connection_that_sends_only_blank_lines_is_closed(lab, before):
    proxy = await lab.proxy([await lab.server()], timeouts={"request_head_s": 0.1})
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(before)
    await eventually(lambda: writer.is_closing() or writer.write(b"\r\n"))
    with contextlib.suppress(ConnectionError):
        await writer.wait_closed()


async def test_a_connection_that_sends_nothing_is_closed(lab):
    proxy = await lab.proxy([await lab.server()], timeouts={"request_head_s": 0.1})
    assert await reply_to(proxy, b"") == b""


async def test_a_late_event_loop_times_no_client_out(lab):
    proxy = await lab.proxy([await lab.server()], timeouts={"request_head_s": 0.2})
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    await asyncio.sleep(0.02)
    time.sleep(0.4)  # noqa: ASYNC251
    await asyncio.sleep(0.02)
    writer.write(b"GET /health HTTP/1.0\r\n\r\n")
    assert b" 200 " in await reader.read()
    writer.close()


@pytest.mark.parametrize("host", [b"[", b"a:b", b"a:99999", b"a b", b"\xff", b"", b"a@[b"])
async def test_a_malformed_host_is_no_server_error_and_opens_nothing(lab, host):
    proxy = await lab.proxy([await lab.server()])
    for path in (b"/", b"/metrics", b"/v1/models", b"/ui", b"/ui/", b"/admin/status", b"/absent"):
        head = b"GET %b HTTP/1.1\r\nhost: %b\r\nconnection: close\r\n\r\n" % (path, host)
        status = int((await reply_to(proxy, head)).split()[1])
        assert status in (400, 403) if path.startswith((b"/ui", b"/admin")) else status < 500


@pytest.mark.parametrize("target", [b"http://[/health", b"http://a:b/health", b"//[/health"])
async def test_a_malformed_host_in_the_target_is_no_server_error(lab, target):
    head = b"GET %b HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n" % target
    reply = await reply_to(await lab.proxy([await lab.server()]), head)
    assert int(reply.split()[1]) in (400, 404)


async def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(lab, monkeypatch, caplog):
    def issue():
        authority, trust = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(trust)
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(lab.folder / "cert.pem")
        return trust, lambda: issued.private_key_pem.write_to_path(lab.folder / "key.pem")

    async def is_served(trust):
        url, headers = f"https://127.0.0.1:{proxy.port}{CHAT}", {"connection": "close"}
        with contextlib.suppress(aiohttp.ClientConnectorCertificateError):
            async with proxy.session.post(url, json=chat(), ssl=trust, headers=headers) as reply:
                return reply.ok and bool(await reply.read())
        return False

    monkeypatch.setattr("proxy.config.certificate._CHECK_INTERVAL_S", 0)
    old_trust, write_key = issue()
    write_key()
    listen = {"tls_cert_file": "cert.pem", "tls_key_file": "key.pem"}
    proxy = await lab.proxy([await lab.server()], listen=listen)
    new_trust, write_key = issue()
    assert await is_served(old_trust) and "the new one is unusable" in caplog.text
    write_key()
    assert await is_served(new_trust) and not await is_served(old_trust)


@pytest.mark.parametrize("kind", ["text", "json"])
def test_no_text_from_outside_can_forge_a_log_line(kind):
    forged = "a\n2026-01-01 ERROR b\r\x1b[2J\u2028\x85\ud800"
    error = ValueError, ValueError(forged), None
    record = logging.LogRecord("tokenlane", logging.INFO, "", 0, "serves %s", (forged,), error)
    record.fields = {"model": forged}
    logs.configure_logging(LogSettings(format=kind))
    first, *rest = logs._formatter.format(record).encode().decode().splitlines()
    logs.configure_logging(LogSettings())
    assert first.isprintable() and all(line.startswith("  ") for line in rest)
    assert json.loads(first)["model"] == forged if kind == "json" else "serves a\\n2026" in first


async def test_the_series_of_a_removed_class_go(lab):
    servers = [await lab.server()]
    proxy = await lab.proxy(servers, classes=[{"name": "old"}])
    await proxy.ask()
    assert await proxy.metric("requests_total", class_="old") == 1
    proxy.apply(servers, classes=[{"name": "new"}])
    await proxy.ask()
    assert {sample.labels.get("class") for sample in await proxy.samples()} == {None, "new"}
