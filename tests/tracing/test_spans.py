"""What a collector is told about a request."""

import asyncio
import time

import pytest

from tests.support.collector import attributes_of, gaps_us
from tests.support.scripted_server import gated, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, fixture, sse, usage

TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


async def test_the_span_tells_the_story_and_holds_no_text(lab):
    engine = sse({"choices": [], "metrics": {"queue_time_ms": 3.5, "time_to_first_token_ms": 8}})
    server = await lab.server(lambda call: call.send(ROLE, WORD * 3, usage(11, 7), engine, STOP))
    proxy, collector = await lab.traced_proxy([server])
    reply = await proxy.ask(chat("a private matter", max_tokens=50))
    trace = await collector.trace_of(reply)

    expected = {
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.id": "answer-1",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 11,
        "tokenlane.request_id": reply.headers["x-request-id"],
        "tokenlane.class": "short_prompt_short_answer",
        "tokenlane.outcome": "ok",
        "tokenlane.backend": "a",
        "tokenlane.output_tokens": 7,
        "tokenlane.output_tokens_source": "usage",
    }
    assert {key: trace.attributes.get(key) for key in expected} == expected
    assert trace.attributes["tokenlane.routing_reason"].startswith("slo: ")
    assert (trace.root.name, collector.resource["service.name"]) == ("chat tiny", "tokenlane")
    assert all(span.parent_span_id == trace.root.span_id for span in trace.spans[1:])
    assert attributes_of(trace.children("prefill")[0])["tokenlane.engine.queue_ms"] == 3.5
    assert b"private" not in collector.calls[0].body and b" lane" not in collector.calls[0].body


async def test_a_reply_that_is_not_streamed_has_no_ttft_and_no_gaps(lab):
    proxy, collector = await lab.traced_proxy([await lab.server(status(200, fixture("chat.json")))])
    trace = await collector.trace_of(await proxy.ask(chat(stream=False)))
    assert trace.child_names == ["queue", "backend"]
    assert trace.attributes["gen_ai.usage.output_tokens"] == 5
    assert not {"tokenlane.ttft_ms", "tokenlane.tpot_ms", "tokenlane.gaps_us"} & set(
        trace.attributes
    )
    assert await proxy.metric("ttft_seconds_count") == 0
    assert await proxy.metric("last_token_seconds_count") == 1


async def test_the_callers_trace_is_continued_and_passed_on(lab):
    server = await lab.server()
    proxy, collector = await lab.traced_proxy([server])
    await proxy.ask(headers={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01", "tracestate": "a=b"})
    root = (await collector.only_trace()).root
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE_ID, SPAN_ID)
    sent = server.calls[0].headers
    assert (sent["traceparent"], sent["tracestate"]) == (
        f"00-{TRACE_ID}-{root.span_id.hex()}-01",
        "a=b",
    )


async def test_an_unsampled_trace_stays_so_and_a_malformed_one_is_ignored(lab):
    server = await lab.server()
    proxy, collector = await lab.traced_proxy([server])
    await proxy.ask(headers={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-00"})
    fresh = await collector.trace_of(await proxy.ask(headers={"traceparent": "00-nonsense"}))
    assert server.calls[0].headers["traceparent"].endswith("-00")
    assert list(collector.traces.values()) == [fresh] and not fresh.root.parent_span_id


async def test_with_no_export_the_callers_span_stays_the_engines_parent(lab):
    server, header = await lab.server(), f"00-{TRACE_ID}-{SPAN_ID}-01"
    proxy = await lab.proxy([server])
    await proxy.ask(headers={"traceparent": header})
    await proxy.ask()
    assert [call.headers.get("traceparent") for call in server.calls] == [header, None]


async def test_a_request_that_is_left_or_refused_still_gets_its_trace(lab):
    server = await lab.server(gated(asyncio.Event()))
    sections = {"admission": [{"policy": "concurrency", "limit": 1}], "queue": {"max_wait_s": 0.05}}
    proxy, collector = await lab.traced_proxy([server], **sections)
    running = proxy.start(headers={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"})
    await eventually(lambda: server.num_active)
    refused = await collector.trace_of(await proxy.ask())
    assert (refused.attributes["tokenlane.outcome"], refused.child_names) == ("busy", ["queue"])
    assert attributes_of(refused.children("queue")[0])["tokenlane.held_by"] == "concurrency"
    assert refused.root.status.code == refused.root.status.STATUS_CODE_ERROR

    running.cancel()
    await eventually(lambda: TRACE_ID in collector.traces)
    assert collector.traces[TRACE_ID].attributes["tokenlane.outcome"] == "client_left"


async def test_a_blocked_event_loop_is_not_taken_for_an_engine_stall(lab):
    async def script(call):
        await call.send(WORD * 5)
        await asyncio.sleep(0.05)
        time.sleep(0.6)  # noqa: ASYNC251  (this server shares the proxy's loop)
        await call.send(WORD, STOP)

    proxy, collector = await lab.traced_proxy([await lab.server(script)])
    trace = await collector.trace_of(await proxy.ask())
    [stall] = map(attributes_of, trace.children("stall"))
    assert stall == {"tokenlane.stall.cause": "proxy", "tokenlane.stall.gap_index": 4}
    assert trace.attributes["tokenlane.loop_lag_ms"] > 500


@pytest.mark.parametrize("token_events", [False, True])
async def test_a_span_event_for_each_token_is_opt_in(lab, token_events):
    tracing = {"token_events": token_events}
    proxy, collector = await lab.traced_proxy([await lab.server(words(300))], tracing)
    trace = await collector.trace_of(await proxy.ask())
    assert len(trace.children("decode")[0].events) == (300 if token_events else 0)
    assert len(gaps_us(trace.attributes)) == 299


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_usage_asked_for_by_the_proxy_shows_in_the_trace_and_not_to_the_client(lab, options):
    async def script(call):
        is_asked = (call.json["stream_options"] or {}).get("include_usage")
        await call.send(fixture(f"chat_stream_{'usage' if is_asked else 'no_usage'}.sse"))

    tracing = {"ask_for_usage": True}
    proxy, collector = await lab.traced_proxy([await lab.server(script)], tracing)
    reply = await proxy.ask(chat(stream_options=options))
    assert (b'"usage"' in reply.body) == (options == {"include_usage": True})
    assert (await collector.trace_of(reply)).attributes["tokenlane.output_tokens"] == 5


async def test_clients_can_add_only_a_bounded_number_of_metric_series(lab):
    server = await lab.server()
    proxy = await lab.proxy([(server, {"models": ["*"]})])

    async def series_after(numbers):
        for number in numbers:
            await proxy.ask(chat(model=f"model-{number}"))
            await proxy.ask(path=f"/path-{number}")
            await proxy.get(f"/v1/responses/id-{number}")
        return len(await proxy.samples())

    assert await series_after(range(51)) == await series_after(range(51, 90))
