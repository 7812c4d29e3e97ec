"""The arithmetic, on clocks that the tests move."""

import asyncio
from array import array

import pytest

from tests.support.collector import duration_ms, gaps_us
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import CHAT, ROLE, STOP, WORD, chat
from tracing.figures import whole_record_of, worst_stalls
from tracing.timeline import Answer, Outcome, Timeline


async def test_200_ms_queued_400_to_the_first_token_and_100_gaps_of_40(lab):
    now, gate, received = 1000.0, asyncio.Event(), asyncio.Queue()

    async def script(call):
        nonlocal now
        if b"ahead" in call.body:
            return await gated(gate)(call)
        await call.send(ROLE)
        for step_s in [0.4] + [0.04] * 100:
            now += step_s
            await call.send(WORD)
            await received.get()
        return await call.send(STOP)

    async def read():
        async with proxy.session.post(proxy.url + CHAT, json=chat()) as reply:
            async for line in reply.content:
                if line == WORD[:-1]:
                    received.put_nowait(line)
        return reply

    server, limit = await lab.server(script), [{"policy": "concurrency", "limit": 1}]
    proxy, collector = await lab.traced_proxy([server], admission=limit, clock=lambda: now)
    ahead = proxy.start(chat("ahead"))
    await eventually(lambda: server.num_active)
    reading = asyncio.create_task(read())
    await proxy.queue_holds(1)
    now += 0.2
    gate.set()
    reply, _ = await asyncio.gather(reading, ahead)

    trace = await collector.trace_of(reply)
    figures = [
        trace.attributes[f"tokenlane.{n}_ms"] for n in ("queue", "ttft", "tpot", "last_token")
    ]
    assert figures == pytest.approx([200, 600, 40, 4600])
    assert gaps_us(trace.attributes) == [40_000] * 100
    assert trace.child_names == ["queue", "prefill", "decode"]
    assert list(map(duration_ms, trace.spans)) == pytest.approx([4600, 200, 400, 4000])
    assert reply.headers["x-tokenlane-queue-ms"] == "200.0"
    assert await proxy.metric("gap_seconds_bucket", le="0.04") >= 100


def timeline(*choices, output_tokens=None, **fields):
    times = {index: array("d", moments) for index, moments in enumerate(choices)}
    ended_at = max((moments[-1] for moments in choices), default=1)
    fixed = {"request_id": "r", "method": "POST", "route": CHAT, "operation": "chat"}
    return Timeline(
        arrived_at=0,
        arrived_unix_ns=0,
        answer=Answer(times, output_tokens=output_tokens),
        **fixed | {"streamed": True, "ended_at": ended_at} | fields,
    )


def record(*choices, **fields):
    return whole_record_of(timeline(*choices, **fields))


def stalls(stalled):
    return worst_stalls(stalled, whole_record_of(stalled), min_ms=100)


def test_undefined_figures_are_none_and_not_zero():
    assert (record().ttft_ms, record().tpot_ms, record().last_token_ms) == (None,) * 3
    assert (record([1]).ttft_ms, record([1]).tpot_ms) == (1000, None)
    whole = record(streamed=False, output_tokens=9, ended_at=2)
    assert (whole.ttft_ms, whole.tpot_ms, whole.last_token_ms) == (None, None, 2000)


def test_tpot_counts_tokens_from_usage_and_not_events():
    assert record([1, 2, 3]).tpot_ms == 1000
    assert record([1, 2, 3], output_tokens=9).tpot_ms == 250


def test_gaps_never_run_from_one_choice_to_another():
    both = record([1, 2, 3], [1.5, 2.5, 3.5])
    assert (both.gaps_us, both.tpot_ms, both.last_token_ms) == ([1_000_000] * 4, 1000, 3500)


@pytest.mark.parametrize(
    ("times", "fields", "is_good"),
    [
        ([1, 1.5], {}, True),
        ([1.25, 1.5], {}, False),
        ([1, 1.75], {}, False),
        ([1, 1.5], {"total_target_ms": 1400}, False),
        ([1, 1.5], {"outcome": Outcome.CLIENT_LEFT}, False),
        ([], {"streamed": False, "output_tokens": 5, "ended_at": 3}, True),
        ([], {"streamed": False, "output_tokens": 4, "ended_at": 3}, False),
        ([], {"streamed": False, "output_tokens": 4, "ended_at": 3, "total_target_ms": 3000}, True),
    ],
)
def test_good_means_whole_and_within_every_target(times, fields, is_good):
    choices = [times] if times else []
    assert record(*choices, ttft_target_ms=1000, tpot_target_ms=500, **fields).good is is_good


def test_a_stall_is_put_down_to_whoever_took_most_of_it():
    moments = [0, 0.01, 1, 1.01, 2, 2.01, 3, 3.01, 3.02]
    stalled = timeline(moments, client_waits=[(1.1, 1.9)], loop_lags=[(0.5, 0.6), (2.2, 3)])
    found = [(stall.gap_index, stall.cause) for stall in stalls(stalled)]
    assert found == [(1, "backend"), (3, "client"), (5, "proxy")]


@pytest.mark.parametrize(
    ("neighbour", "cause"),
    [([0, 0.01, 0.02, 1, 1.01], "backend"), ([tick / 100 for tick in range(200)], "held_back")],
)
def test_a_gap_is_the_engines_only_if_its_other_streams_share_it(neighbour, cause):
    moments = [0, 0.01, 1, 1.01]
    [stall] = stalls(timeline(moments, neighbours=[moments, neighbour]))
    assert stall.cause == cause


def test_a_slow_but_even_answer_has_no_stalls_and_a_rough_one_at_most_five():
    assert stalls(timeline(range(20))) == []
    rough = timeline([second + tick / 100 for second in range(20) for tick in range(4)])
    assert len(stalls(rough)) == 5
