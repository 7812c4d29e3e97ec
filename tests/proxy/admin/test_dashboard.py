import asyncio
import base64
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from playwright.async_api import expect

from tests.support.browser import browser_page
from tests.support.lab import config_text
from tests.support.waiting import program
from tests.support.wire import ROLE, STOP, WORD, chat, fixture
from tracing.recent import Recent
from tracing.timeline import Timeline

CONFIGS = Path(__file__).parents[3] / "configs"
MARKUP = "<img src=x onerror=window.hacked=1>"


async def stalling(call):
    await call.send(ROLE, *[WORD] * 5)
    await asyncio.sleep(0.3)
    await call.send(WORD, STOP)


async def test_the_page_shows_the_fleet_and_opens_a_request(lab):
    server = await lab.server(stalling, models=[MARKUP])
    admin = {"key": "secret", "trace_url": "https://jaeger.example/trace/{trace_id}"}
    config = lab.folder / "c.yaml"
    tracing = {"endpoint": (await lab.server()).url}
    config.write_text(config_text([server], admin=admin, tracing=tracing))
    proxy = await lab.command("--config", str(config))
    async with browser_page(proxy.url) as page:
        await page.goto(proxy.url + "/ui/")
        await expect(page.locator("#requests")).to_contain_text("No request", timeout=20_000)
        await expect(page.locator("#policies")).to_contain_text("routing: slo")
        await expect(page.locator("#backends tbody tr")).to_contain_text(["aup"])

        reply = await proxy.ask(chat(model=MARKUP))
        await page.get_by_role("cell", name=MARKUP).click()
        detail = page.locator("#detail")
        for text in (MARKUP, "prefill on a", "stall (", "Gaps between tokens", "Routed by slo"):
            await expect(detail).to_contain_text(text)
        trace_url = f"https://jaeger.example/trace/{reply.headers['x-tokenlane-trace-id']}"
        assert await detail.get_by_role("link").get_attribute("href") == trace_url
        assert await page.locator("#charts circle").count() == 5
        assert await page.locator("img").count() == 0 and not await page.evaluate("window.hacked")

        config.write_text("rooting: {}")
        await expect(page.locator("#reload")).to_contain_text("did you mean", timeout=20_000)
        proxy.process.kill()
        await expect(page.locator("#state")).to_have_text("no answer", timeout=20_000)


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
@pytest.mark.parametrize("how", ["open bind", "foreign host name"])
async def test_beyond_loopback_it_takes_the_admin_key(lab, admin, authorization, status, how):
    proxy = await lab.proxy([await lab.server()], admin=admin)
    assert (await proxy.get("/ui/state")).status == 200
    headers = {"authorization": authorization}
    if how == "open bind":
        proxy.service.bound = type(proxy.service.bound)(host="0.0.0.0")
    else:
        headers["host"] = "rebound.example"
    for path in ("/ui", "/ui/state"):
        assert (await proxy.get(path, headers=headers)).status == status


def test_what_it_keeps_is_bounded():
    recent = Recent()
    for number in range(3000):
        fields = {"request_id": "r", "method": "POST", "route": "/", "operation": None}
        timeline = Timeline(**fields, arrived_at=0, arrived_unix_ns=0, class_name="c")
        timeline.ended_at = max(0, number - 1000)
        timeline.gaps_us = [1] * (100_000 if number % 1000 == 999 else 1)
        recent.add(timeline)
        assert len(recent.timelines) <= 200 and len(recent.buckets) <= 120
        assert len(recent.buckets[0][1]["c"].samples) <= 200
    for _ in range(10):
        recent.add(timeline)
    assert len(recent.timelines) <= 3


async def test_the_alerts_and_the_grafana_dashboard_use_metrics_that_exist(lab):
    server = await lab.server()

    async def metrics(call):
        return web.Response(body=fixture("vllm_metrics.txt"))

    server.pages["/metrics"] = metrics
    absent_redis = {"url": f"unix://{lab.folder}/absent.sock"}
    proxy = await lab.proxy([server], health={"metrics_interval_s": 0.01}, redis=absent_redis)
    await proxy.metric_reaches("backend_reporting", 1)
    page = (await proxy.get("/metrics")).body.decode()
    families = re.findall(r"# TYPE (\w+) (\w+)", page)
    exported = {name + "_bucket" * (kind == "histogram") for name, kind in families}

    panels = json.loads((CONFIGS / "grafana.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "5m") for p in panels for t in p["targets"]]
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(queries)]
    as_rules, alerts = lab.folder / "panels.yaml", CONFIGS / "alerts.yaml"
    as_rules.write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    used = set(re.findall(r"tokenlane_\w+", as_rules.read_text() + alerts.read_text()))
    assert len(used) > 15 and not used - exported
    command = [program("promtool"), "check", "rules", alerts, as_rules]
    await asyncio.to_thread(subprocess.run, command, check=True)
