"""Finding requests through /admin/requests."""

import asyncio
import gc
import tracemalloc
from array import array
from itertools import pairwise
from urllib.parse import quote, urlencode

import pytest

from proxy.admin.lookup import record_search
from tests.proxy.lifecycle.test_disaggregation import pools
from tests.proxy.lifecycle.test_resumptions import QUESTION, at, dies, fleet
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat
from tracing import recent
from tracing.figures import whole_record_of
from tracing.judge import Grade
from tracing.timeline import Attempt, Outcome, Timeline, UpstreamCall

pytestmark = pytest.mark.usefixtures("punctual_loop")

LAX = {"name": "chat", "ttft_ms": 60_000, "tpot_ms": 60_000}


def named(request_id):
    return {"headers": {"x-request-id": request_id}}


async def ids(proxy, **query):
    listing = (await proxy.get(f"/admin/requests?{urlencode(query)}")).json
    return [row["id"] for row in listing["requests"]]


async def detail(proxy, request_id, **query):
    """Checks that the phases follow one another from the arrival to the end."""
    found = (await proxy.get(f"/admin/requests/{quote(request_id, '')}?{urlencode(query)}")).json
    phases = found["phases"]
    assert phases[0]["start_ms"] == 0
    assert phases[-1]["end_ms"] == pytest.approx(found["request"]["total_ms"], abs=0.01)
    assert all(a["start_ms"] <= a["end_ms"] == b["start_ms"] for a, b in pairwise(phases))
    return found | {"lengths": {each["name"]: each["end_ms"] - each["start_ms"] for each in phases}}


async def stalls(call):
    await call.send(ROLE, WORD, WORD)
    await asyncio.sleep(0.3)
    await call.send(WORD, STOP)


async def whole_and_late(call):
    await asyncio.sleep(0.3)
    return await status(200, b'{"usage":{"prompt_tokens":5,"completion_tokens":3}}')(call)


@pytest.mark.parametrize(
    ("script", "body", "phase", "summary"),
    [
        (gated(asyncio.Event()), chat(), "no token from a, then idle_timeout", "went silent"),
        (silence, chat(), "waiting for a, then first_byte_timeout", "It failed after"),
        (stalls, chat(), "decode on a", "missed its TPOT target"),
        (whole_and_late, chat(stream=False), "whole reply from a", "against 102 ms"),
    ],
)
async def test_the_waterfall_has_the_time_that_was_lost(lab, script, body, phase, summary):
    timeouts = {"idle_s": 0.3, "first_byte_s": 0.3} if "timeout" in phase else {}
    targets = LAX | {"tpot_ms": 1} | ({} if body["stream"] else {"ttft_ms": 100})
    proxy = await lab.proxy([await lab.server(script)], classes=[targets], timeouts=timeouts)
    await proxy.ask(body, **named("it"))
    found = await detail(proxy, "it")
    assert found["lengths"][phase] > 100 and summary in found["summary"]


async def test_refusals_retries_and_splits_have_their_phases(lab):
    servers = await lab.servers(status(503), gated(gate := asyncio.Event()))
    sections = {"admission": [{"policy": "concurrency", "limit": 1}], "classes": [LAX]}
    queue = {"max_wait_s": 0.1}
    proxy = await lab.proxy(servers, routing={"policy": "round_robin"}, queue=queue, **sections)
    running = proxy.start(**named("retried"))
    await eventually(lambda: servers[1].calls)
    assert (await proxy.ask(**named("refused"))).status == 429
    assert (await proxy.ask(b"{", **named("bad"))).status == 400
    assert "It has been running" in (await detail(proxy, "retried"))["summary"]
    gate.set()
    await running

    refused = await detail(proxy, "refused")
    assert refused["lengths"]["queue, held by concurrency, then queue_timeout"] > 50
    assert "was refused" in refused["summary"] and "time limit" in refused["summary"]
    assert "does not count" in (await detail(proxy, "bad"))["summary"]
    retried = await detail(proxy, "retried")
    assert {"waiting for a, then backend_503", "decode on b"} <= retried["lengths"].keys()
    # Looking at it while it ran has left its figures as they should be.
    assert retried["record"]["num_gaps"] == 1 and retried["request"]["tpot_ms"] > 50

    split, *_ = await pools(lab)
    await split.ask(**named("split"))
    assert {"prefill on a", "transfer to b"} <= (await detail(split, "split"))["lengths"].keys()


async def test_a_resumed_stream_is_one_answer_with_its_break_in_the_waterfall(lab):
    gate, troubles = asyncio.Event(), []

    async def breaks_and_waits(call, number):
        if number == 3:
            troubles.append(call)
            await (dies(call) if len(troubles) == 1 else gate.wait())
        return number == 3 and len(troubles) == 1

    servers, strict = await fleet(lab, breaks_and_waits), LAX | {"tpot_ms": 1}
    routing = {"policy": "round_robin"}
    proxy = await lab.proxy(servers, resume={"enabled": True}, classes=[strict], routing=routing)
    running = proxy.start(QUESTION, **named("it"))
    await eventually(lambda: len(troubles) == 2)
    found = await detail(proxy, "it")
    assert found["request"]["output_tokens"] == 3 and "next token from b" in found["summary"]
    await asyncio.sleep(0.5)
    gate.set()
    assert (await running).is_ok

    found = await detail(proxy, "it")
    assert "resumed" in [stall["cause"] for stall in found["record"]["stalls"]]
    lengths = found["lengths"]
    assert {"break on a: backend_broke_off", "queue for resumption", "decode on b"} <= set(lengths)
    assert lengths["resuming on b"] > 450
    assert "backend_broke_off on a" in (await proxy.get("/ui/state")).json["verdict"]["reason"]


async def test_the_summary_of_a_good_request_says_that_it_was_resumed(lab):
    proxy = await lab.proxy(await fleet(lab, at(dies, 3)), resume={"enabled": True}, classes=[LAX])
    await proxy.ask(QUESTION, **named("it"))
    assert (await detail(proxy, "it"))["summary"].endswith("It was resumed after 1 break.")


async def test_search_filters_and_order(lab):
    server = await lab.server(models=["tiny", "other"])
    proxy = await lab.proxy([server], classes=[LAX])
    first = await proxy.ask(**named("a/b?c#{d}"))
    server.script = status(504)
    await proxy.ask(chat(model="other"), **named("failed"))
    server.script = gated(gate := asyncio.Event())
    running = proxy.start(**named("running"))
    await eventually(lambda: server.num_active)

    assert await ids(proxy) == ["running", "failed", "a/b?c#{d}"]
    assert await ids(proxy, limit=1) == await ids(proxy, result="running") == ["running"]
    assert await ids(proxy, result="missed") == await ids(proxy, model="other") == ["failed"]
    assert await ids(proxy, backend="b") == await ids(proxy, q="absent") == []
    trace_id = first.headers["x-tokenlane-trace-id"]
    assert await ids(proxy, q=f" {trace_id.upper()} ") == ["a/b?c#{d}"]
    assert (await detail(proxy, "a/b?c#{d}"))["request"]["trace_id"] == trace_id

    async def the_running_one_is_the_longest():
        return (await ids(proxy, sort="total_ms"))[0] == "running"

    await eventually(the_running_one_is_the_longest)
    assert (await ids(proxy, sort="ttft_ms"))[-1] == "failed"
    for query in ("limit=0", "sort=colour", "reslt=good"):
        reply = await proxy.get(f"/admin/requests?{query}")
        assert reply.code == "invalid_query" and query[:4] in reply.json["error"]["message"]
    assert (await proxy.get("/admin/requests/absent")).code == "request_not_found"
    gate.set()
    await running


async def test_a_link_outlives_a_restart_only_with_records_and_never_opens_another(
    lab, monkeypatch
):
    server, records = (
        await lab.server(words(3)),
        {"path": "r.jsonl", "max_file_mb": 0.002, "max_files": 20},
    )
    old = await lab.proxy([server], records=records)
    for request_id in ("twice", *"abcdef"):
        await old.ask(**named(request_id))
    await old.metric_reaches("records_total", 7, result="written")
    assert await ids(old, q="twice") == ["twice"]
    at = (await detail(old, "twice"))["request"]["arrived_unix_ms"]
    with (lab.folder / "r.jsonl").open("ab") as file:
        file.write(b'{"id":"twice","arri')

    server.script = words(5)
    forgetful, new = await lab.proxy([server]), await lab.proxy([server], records=records)
    for proxy in forgetful, new:
        await proxy.ask(**named("twice"))
    await new.metric_reaches("records_total", 1, result="written")
    assert (await forgetful.get(f"/admin/requests/twice?at={at}")).status == 404
    found = await detail(new, "twice", at=at)
    assert (found["source"], found["request"]["output_tokens"]) == ("records", 3)
    assert (await detail(new, "twice"))["request"]["output_tokens"] == 5
    assert await ids(new, q="twice") == ["twice"] * 2
    assert await ids(new, q="ok") == []  # a value in every record, but not an id

    monkeypatch.setattr(record_search, "MAX_SEARCH_S", -1)
    assert (await new.get("/admin/requests?q=a")).json == {"requests": [], "complete": False}


def ended(number, num_events):
    fields = {"request_id": f"{number:016x}", "method": "POST", "route": "/", "operation": "chat"}
    timeline = Timeline(**fields, arrived_at=number, arrived_unix_ns=0, class_name="c")
    call = UpstreamCall(
        backend=f"pod-{number}", reason="", dispatched_at=number, ended_at=number + 1
    )
    timeline.attempts, timeline.ended_at = [Attempt(number, number, calls=[call])], number + 1
    timeline.answer.token_times[0] = array("d", [number + n / 999 for n in range(num_events)])
    timeline.outcome = Outcome.OK
    return recent.SeenRequest(whole_record_of(timeline, 0), number, 0)


@pytest.mark.parametrize("num_events", [1, 500])
def test_memory_is_bounded_and_good_requests_push_out_no_others(num_events, monkeypatch):
    monkeypatch.setattr(recent, "_KEPT_MIB", dict.fromkeys(Grade, 1))
    kept = recent.Recent()
    kept.add(slow := ended(0, 5), Grade.SLOW, 1, True)
    for number in range(1, 700):
        kept.add(ended(number, 1), Grade.GOOD, number + 1, True)
    assert slow in list(kept.requests)
    assert len(kept.buckets) <= 120 and len(kept.calls) <= 130

    tracemalloc.start()
    kept = recent.Recent()
    for grade in Grade:
        for number in range(800 if num_events == 1 else 100):
            kept.add(ended(number, num_events), grade, 0, False)
    gc.collect()
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes < len(Grade) * 2**20
