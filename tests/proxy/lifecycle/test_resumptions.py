"""When a stream that broke off is carried on, when it is not, and what is recorded."""

import asyncio
import json

import pytest

from policies.api import AdmissionPolicy, Refusal
from tests.support.collector import attributes_of, gaps_us
from tests.support.counting_server import PROMPT_IDS, CountingServer, counted, text_of
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import DONE, ROLE, WORD, chat, delta, error_event, events_of, sse

ON = {"enabled": True}
QUESTION = chat(user="u", max_tokens=8)
WHOLE = counted("u", 8)


async def dies(call):
    await asyncio.sleep(0.01)  # so that the tokens before it are read apart from the trouble
    call.cut()


async def hangs(call):
    await asyncio.Event().wait()


def says(*events):
    async def fault(call):
        await asyncio.sleep(0.01)
        await call.send(*events)

    return fault


def at(fault, *numbers):
    """Trouble that comes once before each of these tokens."""
    left = list(numbers)

    async def trouble(call, number):
        if is_due := number in left:
            left.remove(number)
            await fault(call)
        return is_due

    return trouble


async def fleet(lab, trouble, size=2):
    return [await lab.start(CountingServer(trouble)) for _ in range(size)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (dies, "backend_broke_off"),
        (says(), "backend_broke_off"),
        (hangs, "idle_timeout"),
        (says(delta("abort"), DONE), "backend_aborted"),
        (says(error_event(500), DONE), "backend_500"),
    ],
)
async def test_a_break_is_one_gap_in_one_answer(lab, fault, cause):
    servers = await fleet(lab, at(fault, 3))
    timeouts = {"idle_s": 0.3} if fault is hangs else {}
    proxy, collector = await lab.traced_proxy(servers, resume=ON, timeouts=timeouts)
    reply = await proxy.ask(QUESTION | {"stream_options": {"include_usage": True}})

    events = events_of(reply.body)
    assert reply.is_ok and text_of(reply) == WHOLE and b'token_ids":[' not in reply.body
    assert len({event["id"] for event in events}) == 1
    assert events[-1]["usage"] == {"prompt_tokens": 3, "completion_tokens": 8, "total_tokens": 11}
    [_], [rest] = sorted((server.calls for server in servers), key=lambda calls: calls[0].path)
    assert (rest.json["prompt"], rest.json["max_tokens"]) == ([*PROMPT_IDS, 0, 1, 2], 5)

    trace = await collector.trace_of(reply)
    [broken] = map(attributes_of, trace.children("break"))
    assert broken == {
        "tokenlane.backend": reply.backend,
        "tokenlane.break.cause": cause,
        "tokenlane.break.gap_index": 2,
    }
    assert len(gaps_us(trace.attributes)) == 7 and len(trace.children("decode")) == 2
    assert trace.attributes["gen_ai.usage.output_tokens"] == 8
    assert await proxy.metric("requests_total", outcome="ok") == 1
    assert await proxy.metric("breaks_total", cause=cause, backend=reply.backend) == 1
    await proxy.settled()


async def test_a_request_that_kills_backends_is_not_carried_through_the_fleet(lab):
    servers = await fleet(lab, at(dies, *[3] * 6), size=6)
    proxy, collector = await lab.traced_proxy(servers, resume=ON)
    reply = await proxy.ask(QUESTION)
    assert (reply.code, reply.is_whole) == ("backend_broke_off", False)
    assert sorted(len(server.calls) for server in servers) == [0, 0, 0, 1, 1, 1]
    assert (await collector.trace_of(reply)).attributes["tokenlane.not_resumed"] == "limit"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 2}, "several_choices"),
        ({"echo": True}, "echo"),
        ({"response_format": {"type": "json_object"}}, "structured_output"),
        ({"tool_choice": "required"}, "structured_output"),
        ({"frequency_penalty": 0.5}, "penalties"),
        ({"response_format": 7}, "parameter"),
        ({"stop": ["never"]}, "held_text"),
    ],
)
async def test_what_cannot_be_exact_ends_with_an_error_and_a_reason(lab, fields, reason):
    servers = await fleet(lab, at(dies, 3))
    for server in servers:
        server.pages["/detokenize"] = status(404)
    proxy, collector = await lab.traced_proxy(servers, resume=ON)
    reply = await proxy.ask(QUESTION | fields)
    assert (reply.code, reply.is_whole) == ("backend_broke_off", False)
    assert text_of(reply) == counted("u", 3) and sum(len(each.calls) for each in servers) == 1
    assert (await collector.trace_of(reply)).attributes["tokenlane.not_resumed"] == reason
    assert await proxy.metric("not_resumed_total", reason=reason) == 1
    await proxy.settled()


async def test_a_backend_that_gives_no_token_ids_is_not_guessed_at(lab):
    server = await lab.server(lambda call: call.send(ROLE, WORD), owner="vllm")
    proxy, collector = await lab.traced_proxy([server], resume=ON)
    reply = await proxy.ask(QUESTION)
    assert (reply.code, len(server.calls)) == ("backend_broke_off", 1)
    assert (await collector.trace_of(reply)).attributes["tokenlane.not_resumed"] == "no_token_ids"


async def test_a_backend_that_would_start_the_answer_again_is_found_out(lab):
    """An older vLLM ignores the token ids of a chat."""
    proxy, collector = await lab.traced_proxy(await fleet(lab, at(dies, 3)), resume=ON)
    reply = await proxy.ask(QUESTION | {"logprobs": True})
    assert (reply.code, text_of(reply)) == ("backend_broke_off", counted("u", 3))
    attributes = (await collector.trace_of(reply)).attributes
    assert attributes["tokenlane.not_resumed"] == "token_ids_ignored"


async def test_with_no_backend_of_its_model_left_the_stream_ends_with_its_own_error(lab):
    first, other = await fleet(lab, at(hangs, 3))
    other.models = ["another"]
    options = {"resume": ON, "queue": {"no_backend_wait_s": 0.1}}
    proxy, collector = await lab.traced_proxy([first, other], **options)
    asking = proxy.start(QUESTION)
    await proxy.streams_begun(1)
    await first.stop()
    reply = await asking
    assert (reply.code, other.calls) == ("backend_broke_off", [])
    assert (await collector.trace_of(reply)).attributes["tokenlane.not_resumed"] == "no_backend"


async def test_a_tenant_is_charged_once(lab):
    limit = {"policy": "rate_limit", "requests_per_minute": 1}
    proxy = await lab.proxy(await fleet(lab, at(dies, 2, 5)), resume=ON, admission=[limit])
    assert text_of(await proxy.ask(QUESTION)) == WHOLE
    assert (await proxy.ask(QUESTION)).code == "rate_limited"


async def test_a_client_that_asked_for_token_ids_gets_them_all(lab):
    proxy = await lab.proxy(await fleet(lab, at(dies, 3)), resume=ON)
    events = events_of((await proxy.ask(QUESTION | {"return_token_ids": True})).body)
    assert [id for event in events for id in event["choices"][0]["token_ids"]] == list(range(8))
    assert events[0]["prompt_token_ids"] == PROMPT_IDS


@pytest.mark.parametrize("policy", ["fifo", "fair", "deadline"])
async def test_a_resumption_goes_before_the_requests_that_wait(lab, policy):
    go = asyncio.Event()

    async def dies_when_told(call):
        await go.wait()
        await dies(call)

    [server] = await fleet(lab, at(dies_when_told, 3), size=1)
    limit = {"policy": "concurrency", "limit": 1}
    proxy = await lab.proxy([server], resume=ON, admission=[limit], queue={"policy": policy})
    asking = [proxy.start(QUESTION)]
    await eventually(lambda: server.calls)
    asking += [proxy.start(QUESTION | {"user": "new"}) for _ in range(3)]
    await proxy.queue_holds(3)
    go.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*asking))
    assert [call.json["user"] for call in server.calls] == ["u", "u", "new", "new", "new"]


async def test_with_resuming_off_the_body_and_the_error_are_as_they_were(lab):
    servers = await fleet(lab, at(dies, 3))
    proxy = await lab.proxy(servers)
    assert (await proxy.ask(QUESTION)).code == "backend_broke_off"
    assert [call.json for server in servers for call in server.calls] == [QUESTION]


class RefusesResumptions(AdmissionPolicy):
    def admit(self, request, backends, context):
        return Refusal("no", "No.") if request.is_resumption else backends


async def test_an_admission_policy_cannot_shed_half_an_answer(lab):
    admission = [{"policy": f"{__name__}:RefusesResumptions"}]
    proxy = await lab.proxy(await fleet(lab, at(dies, 3)), resume=ON, admission=admission)
    assert text_of(await proxy.ask(QUESTION)) == WHOLE


async def test_a_drains_deadline_moves_what_can_be_moved_on_every_replica(lab):
    gate = asyncio.Event()

    async def waits(call, number):
        if number == 3 and "messages" in call.json:
            await gate.wait()

    servers, redis = await fleet(lab, waits), await lab.start(RedisServer(lab.folder))
    options = {
        "resume": ON,
        "admin": {"key": "k"},
        "redis": {"url": redis.url, "timeout_s": 5, "lease_s": 15},
    }
    proxy, other = [await lab.proxy(servers, **options) for _ in range(2)]
    await eventually(lambda: all(p.service.replica.num_replicas == 2 for p in (proxy, other)))

    async def order(path):
        return await other.ask({}, f"/admin/backends/{path}", headers={"authorization": "Bearer k"})

    await order("b/drain")
    await eventually(lambda: proxy.service.fleet.named("b").backend.is_draining)
    movable, fixed = proxy.start(QUESTION), proxy.start(QUESTION | {"echo": True})
    await proxy.streams_begun(2)
    await order("b/undrain")
    assert (await order("a/drain?deadline_s=soon")).code == "invalid_deadline"
    await order("a/drain?deadline_s=0.1")
    assert text_of(await movable) == WHOLE and not fixed.done()
    gate.set()
    assert text_of(await fixed) == WHOLE and len(servers[1].calls) == 1
    assert await proxy.metric("breaks_total", cause="backend_drained") == 1


@pytest.mark.parametrize(
    ("owner", "card", "reason"),
    [
        ("sglang", "tiny", "no_token_ids"),
        ("tensorrt_llm", "tiny", "no_token_ids"),
        ("vllm", {"id": "tiny", "root": "openai/gpt-oss-20b"}, "parser"),
        ("vllm", {"id": "tiny", "root": "/models/Magistral-Small"}, "parser"),
    ],
)
async def test_what_is_not_known_to_be_resumable_is_left_as_it_is(lab, owner, card, reason):
    servers = await fleet(lab, at(dies, 3))
    for server in servers:
        server.owner, server.models = owner, [card]
    proxy = await lab.proxy(servers, resume=ON)
    assert (await proxy.ask(QUESTION)).code == "backend_broke_off"
    assert [call.json for server in servers for call in server.calls] == [QUESTION]
    assert await proxy.metric("not_resumed_total", reason=reason) == 1


async def test_an_answer_goes_on_only_where_it_can(lab):
    servers = await fleet(lab, at(dies, 3), size=3)
    servers[1].owner = "sglang"
    proxy = await lab.proxy(servers, resume=ON, routing={"policy": "round_robin"})
    assert text_of(await proxy.ask(QUESTION)) == WHOLE and not servers[1].calls


def chunk(token, finish_reason=None, prompt_ids=None, **fields):
    choice = {"delta": fields, "token_ids": [token], "finish_reason": finish_reason}
    return sse({"id": "a", "choices": [choice], "prompt_token_ids": prompt_ids})


@pytest.mark.parametrize(
    ("opening", "rest"),
    [
        ("<|channel|>analysis<|message|>Hm", {"content": "Yes"}),
        ("<think>Hm", {}),
        ("<think>Hm", {"reasoning": "Yes"}),
    ],
    ids=["another format", "swallowed", "taken for reasoning"],
)
async def test_an_answer_that_a_parser_would_lose_does_not_pass_for_whole(lab, opening, rest):
    async def script(call):
        if params := call.json.get("kv_transfer_params"):
            first = chunk(2, prompt_ids=params["prompt_token_ids"], **rest)
            return await call.send(first, *[chunk(2, **rest)] * 9, chunk(3, "stop"), DONE)
        await call.send(chunk(1, prompt_ids=PROMPT_IDS, reasoning="Hm"))
        return await dies(call)

    server = await lab.server(script, owner="vllm")
    server.pages["/detokenize"] = status(200, json.dumps({"prompt": opening}).encode())
    proxy = await lab.proxy([server], resume=ON)
    assert not (await proxy.ask(chat())).is_ok
    assert await proxy.metric("not_resumed_total", reason="parser") == 1
    assert await proxy.metric("requests_total", outcome="ok") == 0


async def drained_in_mid_answer(lab, question, other_script=None):
    """A stream that waits for the gate on backend a, once a's deadline has tried to move it."""
    gate = asyncio.Event()

    async def waits(call, number):
        if number == 3 and call in first.calls:
            await gate.wait()

    first, other = await fleet(lab, waits)
    other.script = other_script or other.script
    sections = {"resume": ON, "admin": {"key": "k"}, "routing": {"policy": "round_robin"}}
    limit = {"policy": "concurrency", "limit": 1}
    proxy = await lab.proxy([first, other], admission=[limit], **sections)
    asking = proxy.start(question)
    await eventually(lambda: first.calls and first.calls[0].stream)
    await proxy.metric_reaches("backend_pending_prefill_tokens", 0)
    drain = "/admin/backends/a/drain?deadline_s=0.1"
    await proxy.ask({}, drain, headers={"authorization": "Bearer k"})
    await eventually(lambda: other.calls)
    return proxy, first, asking, gate


@pytest.mark.parametrize(
    "refusal", [None, status(400), status(503), dies], ids=["ids ignored", "400", "503", "dies"]
)
async def test_a_drain_cuts_no_stream_that_the_next_backend_does_not_accept(lab, refusal):
    question = QUESTION | {"logprobs": True, "stream_options": {"include_usage": True}}
    proxy, first, asking, gate = await drained_in_mid_answer(lab, question, refusal)
    await proxy.metric_reaches("backend_in_flight", 1, backend="a")
    gate.set()
    reply = await asking
    assert reply.is_ok and text_of(reply) == WHOLE and len(first.calls) == 1
    assert await proxy.metric("usage_tokens_total", kind="output", source="usage") == 8


async def test_a_stream_that_has_moved_frees_the_drained_backend(lab):
    _, first, asking, _ = await drained_in_mid_answer(lab, QUESTION)
    assert text_of(await asking) == WHOLE
    await eventually(lambda: not first.num_active)


async def test_a_client_that_leaves_during_a_move_frees_both_backends(lab):
    _, first, asking, _ = await drained_in_mid_answer(lab, QUESTION, hangs)
    asking.cancel()
    await eventually(lambda: not first.num_active)
