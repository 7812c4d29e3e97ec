"""One run must give the same figures wherever they are shown."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.commands import run
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, usage

SECTIONS = {
    "classes": [
        {"name": "hasty", "models": ["hasty"], "ttft_ms": 0.001},
        {"name": "patient", "ttft_ms": 600_000},
    ],
    "admission": [{"policy": "concurrency", "limit": 1}],
    "queue": {"max_wait_s": 0.05},
    "limits": {"max_retries": 0},
}


async def script(call):
    if isinstance(wish := call.json.get("user"), int):
        return await status(wish)(call)
    await call.send(ROLE, WORD)
    if wish == "hangs":
        await asyncio.Event().wait()
    await call.send(WORD, usage(100, 2), STOP)
    return call.stream


async def leave_during(proxy, server, model, meanwhile=None):
    reader, writer = await proxy.dial(chat(model=model, user="hangs"))
    await reader.readuntil(WORD)
    if meanwhile:
        await meanwhile()
    writer.close()
    await eventually(lambda: not server.num_active)


async def test_metrics_dashboard_report_and_compare_agree(lab):
    server = await lab.server(script, models=["tiny", "hasty"])
    proxy = await lab.proxy([server], records={"path": "run.jsonl"}, **SECTIONS)
    for body in [chat()] * 5 + [chat(model="hasty"), chat(user=400), chat(user=500)]:
        await proxy.ask(body)
    await leave_during(proxy, server, "tiny", meanwhile=proxy.ask)  # which is refused
    await leave_during(proxy, server, "hasty")
    await proxy.ask(chat(user=429))
    await proxy.metric_reaches("records_total", 12, result="written")
    # One bad request and one client that left in time are left out. A backend's 429 is an error.
    good_pct, num_errors, num_refusals, output_tokens = 100 * 5 / 10, 2, 1, 6 * 2 + 2

    good, judged = [await proxy.metric(f"{kind}_requests_total") for kind in ("good", "judged")]
    assert 100 * good / judged == good_pct
    assert await proxy.metric("usage_requests_total", result="failed") == num_errors
    assert await proxy.metric("usage_requests_total", result="refused") == num_refusals
    assert await proxy.metric("usage_tokens_total", kind="output") == output_tokens
    prompt_tokens = await proxy.metric("usage_tokens_total", kind="prompt")

    page = (await proxy.get("/ui/state")).json
    [shown], points = page["usage"]["tenant"], page["history"]
    counts = sum((Counter({k: p[k] for k in ("good", "requests")}) for p in points), Counter())
    assert 100 * counts["good"] / counts["requests"] == good_pct
    assert (shown["failed"], shown["refused"]) == (num_errors, num_refusals)
    assert shown["output_tokens"] + shown["estimated_output_tokens"] == output_tokens
    assert shown["prompt_tokens"] + shown["estimated_prompt_tokens"] == prompt_tokens

    path, flags = lab.folder / "run.jsonl", ("--json", "--no-replay", "--warm-up-s=0")
    findings = json.loads(run("report", path, *flags).stdout)
    [used] = findings["usage"]["tenant"].values()
    assert findings["periods"]["steady"]["good_pct"] == used["good_pct"] == good_pct
    assert findings["classes"]["all classes"]["good_pct"] == good_pct
    assert (used["errors"], used["refusals"]) == (num_errors, num_refusals)
    assert (used["prompt_tokens"], used["output_tokens"]) == (prompt_tokens, output_tokens)

    compared = json.loads(run("compare", path, path, *flags).stdout)["classes"]["all classes"]
    assert compared["good_pct"]["new"] == good_pct
    assert compared["error_pct"]["new"] == pytest.approx(100 * num_errors / 12)
    assert compared["refusal_pct"]["new"] == pytest.approx(100 * num_refusals / 12)


async def test_clients_that_leave_in_time_are_no_regression(lab):
    server = await lab.server(script, models=["tiny"])
    for name, num_leaving in ("base", 0), ("new", 30):
        proxy = await lab.proxy(
            [server], records={"path": f"{name}.jsonl"}, classes=SECTIONS["classes"]
        )
        for number in range(40):
            await (leave_during(proxy, server, "tiny") if number < num_leaving else proxy.ask())
        await proxy.metric_reaches("records_total", 40, result="written")
    paths = lab.folder / "base.jsonl", lab.folder / "new.jsonl"
    comparison = json.loads(run("compare", *paths, "--json", "--no-replay").stdout)
    assert comparison["regressions"] == []
    assert comparison["classes"]["all classes"]["good_pct"]["new"] == 100
