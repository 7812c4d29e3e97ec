"""What stands in front of the proxy: a gateway with its key, nginx, and systemd."""

import asyncio
import getpass
import grp
import os
import socket
from pathlib import Path

import pytest

from proxy.config.checks import check_keys_are_kept
from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.lab import Front, config_text, end_process
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import gated
from tests.support.waiting import eventually, program
from tests.support.wire import WORD, chat, text

AUTH = {"gateway_keys": ["g"]}
CLAIM = {"x-tokenlane-tenant": "product", "x-tokenlane-priority": "3"}
BACKENDS = "backends: [{url: 'http://127.0.0.1:8000'}]\n"


async def test_only_a_gateway_may_name_a_tenant_and_its_key_goes_no_further(lab):
    server = await lab.server()
    proxy = await lab.proxy([server], auth=AUTH, tenants=[{"name": "batch", "keys": ["b"]}])
    statuses = [(await proxy.ask(headers=CLAIM | {"x-api-key": key})).status for key in "gbx"]
    assert statuses == [200, 200, 401]
    for tenant in "product", "batch":
        assert await proxy.metric("usage_requests_total", tenant=tenant) == 1
    assert not any("x-api-key" in call.headers for call in server.calls)
    assert (await proxy.get("/admin/config")).json["auth"]["gateway_keys"] == "(hidden)"

    proxy.apply([server], auth=AUTH)
    assert [(await proxy.ask(headers={"x-api-key": key})).status for key in "gb"] == [200, 401]
    assert "x-api-key" not in server.calls[-1].headers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("auth: {trust_gateway: true}\nlisten: {host: 0.0.0.0}", "could pass for any tenant"),
        ("auth: {trust_gateway: true, gateway_keys: [g]}", "leave it out"),
        ("auth: {gateway_keys: [g]}\nadmin: {key: g}", "also the admin's"),
        ("auth: {gateway_keys: [g]}\ntenants: [{name: a, keys: [g]}]", "a gateway's"),
    ],
)
def test_a_config_that_would_let_others_name_tenants_is_refused(content, message):
    with pytest.raises(ConfigError, match=message):
        Source().load((BACKENDS + content).encode())


def test_a_reload_drops_the_gateways_key_only_if_it_says_so():
    def reload_to(content):
        before, after = (
            Source().load(each.encode()).config
            for each in (BACKENDS + "auth: {gateway_keys: [g]}\n", content)
        )
        check_keys_are_kept(before, after, content.encode())

    reload_to(BACKENDS + "auth: {gateway_keys: []}\n")
    for rest in "", "tenants: []\n":
        with pytest.raises(ConfigError, match=r"write `gateway_keys: \[\]`"):
            reload_to(BACKENDS + rest)


async def test_the_nginx_example_streams_takes_large_bodies_and_hides_the_admin_routes(lab):
    server = await lab.server(gated(gate := asyncio.Event()))
    proxy, [port] = await lab.proxy([server]), free_ports(1)
    example = (Path(__file__).parents[3] / "configs/gateways/nginx.conf").read_text()
    example = example.replace(":8080", f":{proxy.port}").replace(":8888", f":{port}")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path {lab.folder};" for kind in kinds)
    (config := lab.folder / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; master_process off; pid {lab.folder}/pid; events {{}}"
        f"http {{ access_log off; {paths}\n{example} }}"
    )
    process = await asyncio.create_subprocess_exec(program("nginx"), "-e", "stderr", "-c", config)
    lab.stack.push_async_callback(end_process, process)
    await eventually((lab.folder / "pid").exists)
    front = Front(await lab.session(), port)

    reader, writer = await front.dial(chat())
    await reader.readuntil(WORD)  # while the rest is still held back
    writer.close()
    await eventually(lambda: not server.num_active)
    gate.set()
    assert (await front.ask(chat(text(3_000_000, 0)))).is_ok
    assert (await front.get("/admin/status")).status == 404


@pytest.mark.parametrize("num_workers", [1, 2])
async def test_systemd_is_told_once_it_serves_both_kinds_of_address(lab, monkeypatch, num_workers):
    systemd = lab.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(f"\0tokenlane-{id(systemd)}-{free_ports(1)[0]}")
    systemd.setblocking(False)
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
    redis = {"url": (await lab.start(RedisServer(lab.folder))).url}
    (config := lab.folder / "c.yaml").write_text(config_text([await lab.server()], redis=redis))
    hosts = ["127.0.0.1", "[::1]"] if has_ipv6() else ["127.0.0.1"]
    flags = "--config", str(config), "--workers", str(num_workers)
    proxy = await lab.started("serve", *flags, "--host", "::" if has_ipv6() else hosts[0])
    assert (
        await asyncio.wait_for(asyncio.get_running_loop().sock_recv(systemd, 99), 60) == b"READY=1"
    )
    for host in hosts:
        proxy.url = f"http://{host}:{proxy.port}"
        assert (await proxy.ask()).is_ok


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
