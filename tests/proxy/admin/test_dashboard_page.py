"""The dashboard in a real browser, which these tests share."""

import asyncio
import contextlib
import os
import re
import signal
import time

import aiohttp
import pytest
import pytest_asyncio
from msgspec.structs import replace
from playwright.async_api import expect

from tests.backends.test_ranks import show_ranks
from tests.proxy.lifecycle.test_disaggregation import pools
from tests.support.browser import chromium, page_in
from tests.support.lab import Front, Lab, config_text, end_process
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, sse, text

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("punctual_loop")]
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=window.hacked=1>"
LAX = {"name": "chat", "ttft_ms": 60_000, "tpot_ms": 60_000}
POD = "vllm-llama-3-70b-instruct-decode-7d9f8c6b5d-"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def lab(tmp_path):
    """The usual lab, on the browser's event loop."""
    async with contextlib.AsyncExitStack() as stack:
        yield Lab(stack, tmp_path)


@pytest.fixture
def visit(browser, lab):
    async def open_page(proxy, **options):
        page = await lab.stack.enter_async_context(page_in(browser, proxy.url, **options))
        await page.goto(proxy.url + "/ui/")
        return page

    return open_page


async def has(page, selector, *texts):
    for each in texts:
        await expect(page.locator(selector)).to_contain_text(each)


async def search(page, wanted):
    await page.get_by_role("searchbox").fill(wanted)
    await page.keyboard.press("Enter")


async def stalling(call):
    await call.send(ROLE, *[WORD] * 5)
    await asyncio.sleep(0.3)
    await call.send(WORD, STOP)


async def forgetful(call):
    counts = {"prompt_tokens": 5000, "completion_tokens": 1}
    counts["prompt_tokens_details"] = {"cached_tokens": 0}
    await call.send(ROLE, WORD, sse({"choices": [], "usage": counts}), STOP)


async def test_an_outage_turns_the_page_red_and_its_requests_show_all_their_time(lab, visit):
    server = await lab.server(stalling, models=[MARKUP])
    sections = {
        "admin": {"trace_url": "https://jaeger.example/trace/{trace_id}"},
        "tracing": {"endpoint": (await lab.server()).url},
    }
    proxy = await lab.proxy([server], classes=[LAX], **sections)
    page = await visit(proxy)
    await has(page, "#headline", "no requests to judge")
    reply = await proxy.ask(chat(model=MARKUP))
    await has(page, "#headline", "Targets are being met")
    await page.locator("#requests").get_by_role("cell", name=MARKUP).click()
    await has(page, "#detail", MARKUP, "prefill on a", "stall in the", "Gaps between", "Routed by")
    trace_id = reply.headers["x-tokenlane-trace-id"]
    link = page.get_by_role("link", name=trace_id)
    assert await link.get_attribute("href") == f"https://jaeger.example/trace/{trace_id}"
    assert await page.locator("img").count() == 0 and not await page.evaluate("window.hacked")
    await page.get_by_role("button", name="Close").click()

    server.script = silence
    sections |= {"admission": [{"policy": "concurrency", "limit": 1}], "queue": {"max_wait_s": 0.1}}
    proxy.apply([server], classes=[LAX | {"ttft_ms": 50}], **sections)
    hung = proxy.start(chat(model=MARKUP), headers={"x-request-id": "hung"})
    await has(page, "#verdict.bad", "TTFT target is being missed", "a has sent nothing")
    await has(page, "#backends", "silent")
    await proxy.ask(chat(model=MARKUP), headers={"x-request-id": "refused"})
    await page.get_by_label("Result").select_option("running")
    await expect(page.locator("#requests a")).to_have_text(["hung"])
    await page.get_by_role("link", name="hung").click()
    await has(page, "#detail", "past its TTFT target", "waiting for the first token from a")
    hung.cancel()
    await has(page, "#detail", "waiting for a, then client_left")
    bar, whole = [
        await page.locator(f".track .{each}").bounding_box() for each in ("fault", "whole")
    ]
    assert bar["width"] > 0.7 * whole["width"]

    await page.goto(proxy.url + "/ui#request=refused")
    await has(page, "#detail", "It was refused", "held by concurrency, then queue_timeout")


async def test_charts_have_targets_values_and_gaps(lab, visit):
    skipped_s = 0
    server = await lab.server()
    proxy = await lab.proxy([server], classes=[LAX], clock=lambda: time.monotonic() + skipped_s)
    await proxy.ask()
    await proxy.settled()
    skipped_s = 30
    await proxy.ask()
    page = await visit(proxy)
    chart = page.locator("#ttft-chart")
    await expect(chart.locator(".dot")).to_have_count(2)
    assert [await chart.locator(kind).count() for kind in (".line", ".target")] == [0, 1]
    await chart.locator(".plot").focus()
    await page.keyboard.press("Home")
    await has(page, "#ttft-chart .tip", "no data")

    async def shows_the_value():  # the point moves on every five seconds
        x = await chart.locator(".dot").first.get_attribute("cx")
        await chart.locator(".plot").hover(position={"x": float(x), "y": 50})
        return re.search(r"chat [\d.,]+ ms \(target 60.0 s\)", await chart.inner_text())

    await eventually(shows_the_value)


async def test_old_figures_never_pass_for_live_ones(lab, visit):
    server, config = await lab.server(words(3)), lab.folder / "c.yaml"
    good = config_text([server], classes=[LAX])
    config.write_text(good)
    proxy = await lab.command("--config", config)
    await proxy.ask(headers={"x-request-id": "same"})
    page = await visit(proxy)
    old_link = await page.get_by_role("link", name="same").get_attribute("href")
    config.write_text(config_text([server], classes=[LAX], listen={"host": "localhost"}))
    await has(page, "#reload", "the change to listen takes a restart")
    assert "applied" not in await page.inner_text("#reload")
    config.write_text("rooting: {}")
    await has(page, "#reload", "was refused", "did you mean")

    proxy.process.send_signal(signal.SIGSTOP)
    await has(page, "#verdict.stale", "No live figures", "s ago")
    await expect(page.locator("#figures")).to_have_css("filter", "grayscale(1)")
    await end_process(proxy.process)
    await has(page, "#verdict.stale", "cannot be reached")

    config.write_text(good)
    proxy = await lab.command("--config", config, "--port", str(proxy.port))
    await proxy.ask(headers={"x-request-id": "same"})
    await has(page, "#verdict:not(.stale)", "1 of 1 request")
    await expect(page.locator("#reload")).to_be_empty()
    await page.goto(f"{proxy.url}/ui{old_link}")
    await has(page, "#detail", "No such request")


async def test_it_works_by_keyboard_and_a_refresh_takes_neither_focus_nor_selection(lab, visit):
    proxy = await lab.proxy([await lab.server()], classes=[LAX])
    await proxy.ask(headers={"x-request-id": "first"})
    page = await visit(proxy)
    link = page.get_by_role("link", name="first")
    await expect(link).to_be_visible()
    for _ in range(30):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.textContent") == "first":
            break
    await page.keyboard.press("Enter")
    await has(page, "#detail", "within its targets")
    await proxy.ask(headers={"x-request-id": "second"})
    await has(page, "#verdict", "2 of 2")
    await expect(page.locator("#requests")).to_have_attribute("data-paused", re.compile("Paused"))
    await page.keyboard.press("Escape")
    await expect(link).to_be_focused()

    await link.blur()
    await page.locator("#backends [data-name='good calls']").select_text()
    await proxy.ask()
    await has(page, "#verdict", "3 of 3")
    await has(page, "#requests", "second")
    assert await page.evaluate("getSelection().toString().trim()") == "2 of 2"
    await expect(page.locator("#backends")).to_have_attribute("data-paused", re.compile("selected"))
    await page.evaluate("getSelection().removeAllRanges()")
    await has(page, "#backends", "3 of 3")


async def test_a_search_ignores_filters_for_an_exact_id_and_stays_fresh(lab, visit):
    server = await lab.server(gated(gate := asyncio.Event()))
    proxy = await lab.proxy([server], classes=[LAX])
    running = proxy.start(headers={"x-request-id": "wanted"})
    page = await visit(proxy)
    await has(page, "#policies", "routing: slo", "in force since")
    await page.get_by_label("Result").select_option("failed")
    await search(page, "wanted")
    await has(page, "#requests .badge", "running")
    gate.set()
    await running
    await has(page, "#requests .badge", "good")


async def test_the_list_holds_still_under_a_finger(lab, visit):
    proxy = await lab.proxy([await lab.server()], classes=[LAX])
    await proxy.ask(headers={"x-request-id": "first"})
    page = await visit(proxy, viewport={"width": 390, "height": 800}, has_touch=True)
    await has(page, "#requests", "first")
    await page.evaluate("setInterval(() => dispatchEvent(new Event('touchmove')), 100)")
    await expect(page.locator("#requests")).to_have_attribute("data-paused", re.compile("touch"))
    await proxy.ask(headers={"x-request-id": "second"})
    await has(page, "#verdict", "2 of 2")
    await expect(page.locator("#requests a")).to_have_text(["first"])


async def test_sessions_that_lose_their_cache_between_turns_are_pointed_out(lab, visit):
    proxy = await lab.proxy([await lab.server(forgetful)], classes=[LAX])
    turns = [text(20_000, 1)]
    for _ in range(14):
        await proxy.ask(chat(*turns), headers={"x-session-id": "agent"})
        turns += ["Yes", "More"]
    await has(await visit(proxy), "#sessions", "thrashing the caches", "100%")


async def test_pods_pools_and_tenants_fit_a_dark_phone_behind_the_admin_key(lab, visit):
    async def start(servers, **sections):
        named = [
            (s, more | {"name": POD + end}) for (s, more), end in zip(servers, "xy", strict=True)
        ]
        return await lab.proxy(named, **sections)

    tenants = [{"name": name, "keys": [name]} for name in ("product", "batch")]
    sections = {"tenants": tenants, "admin": {"key": "secret"}, "classes": [LAX]}
    proxy, prefiller, decoder = await pools(lab, start=start, **sections)
    await proxy.ask(headers={"x-api-key": "product", "x-request-id": "split"})
    prefiller.script = decoder.script = status(429)
    await proxy.ask(headers={"x-api-key": "batch"})
    proxy.service.bound = type(proxy.service.bound)(host="0.0.0.0")
    assert (await proxy.get("/ui")).status == 401
    page = await visit(
        proxy,
        viewport={"width": 390, "height": 800},
        color_scheme="dark",
        http_credentials={"username": "", "password": "secret"},
    )
    await has(page, "#headline", "for tenant batch")
    for end, pool in ("x", "prefill"), ("y", "decode"):
        await has(page, f"#backends [data-key={POD}{end}] [data-name=pool]", pool)
    await has(page, "#usage [data-key=product] [data-name='output tokens']", "≈ 3")
    await has(page, "#usage [data-key=batch] [data-name=errors]", "1")
    await page.locator("#search").get_by_label("Tenant").select_option("product")
    await expect(page.locator("#requests [data-name=backend]")).to_have_text(["…x → …y"])
    await page.get_by_role("link", name="split").click()
    await has(page, "#detail", f"prefill on {POD}x", f"transfer to {POD}y")
    await expect(page.locator("html")).to_have_css("background-color", "rgb(17, 21, 27)")
    cut_off = """[...document.querySelectorAll("html, section, dialog, .scrolls, td")]
        .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.textContent)"""
    assert await page.evaluate(cut_off) == []
    await page.set_viewport_size({"width": 1280, "height": 800})
    assert await page.evaluate(cut_off) == []

    proxy.apply([decoder], tenants=tenants, admin={"key": "changed"})
    await has(page, "#detail", "No live figures", "admin key")


async def test_a_session_is_found_by_the_id_that_its_client_sent(lab, visit):
    tenants = [{"name": "one", "keys": ["k"]}]
    sections = {"tenants": tenants, "records": {"path": "r.jsonl"}}
    proxy = await lab.proxy([server := await lab.server()], **sections)
    turns = [text(20_000, 1), "Yes", "More"]
    for name, session, body in ("t1", "mine", turns[:1]), ("t2", "mine", turns), ("x", "other", []):
        headers = {"x-api-key": "k", "x-request-id": name, "x-session-id": session}
        await proxy.ask(chat(*body), headers=headers)
    # Sessions count as live only once many turns have shown that they come back.
    residency = proxy.service.scheduler.residency
    load = replace(residency.load(), cache_tokens=16_000, live_tokens=20_000, num_live=4)
    residency.load = lambda: load
    page = await visit(proxy)
    await expect(page.locator("#sessions")).to_be_visible()
    await has(page, "#sessions", "125%", "20,000", "16,000")
    await page.get_by_role("link", name="t2").click()
    await has(page, "#detail", "turn 2")
    await page.get_by_title("List its turns").click()
    await expect(page.locator("#requests a")).to_have_text(["t2", "t1"])

    await proxy.metric_reaches("records_total", 3, result="written")
    for each in proxy, await lab.proxy([server], **sections):
        found = (await each.get("/admin/requests?q=mine")).json["requests"]
        assert [row["id"] for row in found] == ["t2", "t1"]


async def test_each_rank_has_a_row_with_its_own_figures(lab, visit):
    proxy = await lab.proxy([show_ranks(await lab.server(), 2)])
    rank = (await proxy.ask()).headers["x-tokenlane-rank"]
    page = await visit(proxy)
    await has(page, "#requests [data-name=backend]", f"a rank {rank}")
    names = page.locator("#backends td:first-child")
    await expect(names).to_have_text(["a", "rank 0", "rank 1"])
    await expect(page.locator(".is-rank [data-name='KV in use']")).to_have_text(["0%", "10%"])
    proxy.service.fleet.named("a", 1).health.eject("for the test")
    await has(page, "#verdict", "Backend a has 1 ejected rank.")


async def test_several_workers_show_as_one_and_a_hung_one_is_reported(lab, visit):
    redis, server = await lab.start(RedisServer(lab.folder)), await lab.server()
    config = lab.folder / "c.yaml"
    config.write_text(config_text([server], classes=[LAX], redis={"url": redis.url}))
    started = await lab.command("--config", config, "--workers", "2")
    await eventually(lambda: started.log.read_text().count(" is up") == 2)
    each_anew = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
    proxy = Front(await lab.stack.enter_async_context(each_anew), started.port)
    for number in range(24):
        await proxy.ask(headers={"x-request-id": f"r{number}"})
    server.script = gated(gate := asyncio.Event())
    running = [proxy.start() for _ in range(6)]
    for number in range(24):
        assert (await proxy.get(f"/admin/requests/r{number}")).json["request"]["result"] == "good"

    page = await visit(proxy)
    await has(page, "#verdict", "24 of 24")
    await has(page, "#policies", "workers: 2")
    await has(page, "#usage [data-key=tiny] [data-name=requests]", "24")
    await expect(page.locator("#requests .badge", has_text="running")).to_have_count(6)
    await search(page, "r3")
    await expect(page.locator("#requests a")).to_have_text(["r3"])
    gate.set()
    await asyncio.gather(*running)

    # The page's own connection may be to the hung worker, and then it has no figures at all.
    pid = int(re.search(r"is process (\d+)", started.log.read_text())[1])
    os.kill(pid, signal.SIGSTOP)
    try:
        await has(page, "#headline", re.compile("No answer from 1 of 2 workers|No live figures"))
    finally:
        os.kill(pid, signal.SIGCONT)
