import asyncio
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.engine.sequence import Sequence
from backends.simulated.profile import Profile
from backends.simulated.real_time import simulated_engine
from backends.simulated.virtual_time import VirtualClock, VirtualServer


def token_times(profile, requests, may_coast=True):
    clock = VirtualClock()
    server, times = VirtualServer(profile, clock, may_coast), [[] for _ in requests]
    for number, (at_s, prompt_tokens, output_tokens) in enumerate(requests):
        sequence = Sequence(array("I", [number + 2]) * prompt_tokens, output_tokens)
        sequence.on_token = lambda _, own=times[number]: own.append(clock.now)
        clock.call_at(at_s, lambda sequence=sequence: server.submit(sequence))
    clock.run()
    assert server.report().kv_usage == 0
    return times


def test_a_step_takes_what_the_profile_says():
    [(first, second)] = token_times(Profile(), [(0, 10_000, 2)])
    assert first == pytest.approx(2 * 6e-3 + 10_000 * 19e-6 + 10_000**2 / 2 * 0.8e-9)
    assert second - first == pytest.approx(6e-3 + 6e-6 + 10_001 * 44e-9)


@given(
    st.lists(
        st.tuples(st.integers(0, 50).map(lambda n: n / 97), st.integers(1, 60), st.integers(1, 60)),
        max_size=8,
    ),
    st.integers(1, 40),
)
def test_coasting_changes_no_time(requests, token_budget):
    profile = Profile(cache_tokens=160, block_tokens=4, token_budget=token_budget)
    assert token_times(profile, requests) == token_times(profile, requests, may_coast=False)


def prompt(word, on_token=lambda _: None):
    return Sequence(array("I", [word]) * 1001, 1, on_token=on_token)


@pytest.mark.parametrize(("offload_tokens", "reloaded"), [(0, 0), (1500, 500), (4000, 1000)])
def test_a_prompt_that_left_the_gpu_comes_back_from_the_cpu_tier(offload_tokens, reloaded):
    profile = Profile(cache_tokens=1100, block_tokens=100, offload_tokens=offload_tokens)
    clock, answered_at = VirtualClock(), []
    server, again = (
        VirtualServer(profile, clock),
        prompt(2, lambda _: answered_at.append(clock.now)),
    )
    for at_s, sequence in enumerate([prompt(2), prompt(3), again]):
        clock.call_at(at_s, lambda sequence=sequence: server.submit(sequence))
    clock.run()
    computed = 1001 - reloaded
    prefill_s = 6e-3 + computed * (19e-6 + 0.8e-9 * (reloaded + computed / 2))
    assert answered_at == [pytest.approx(2 + reloaded * 5e-6 + prefill_s)]
    assert again.num_cached == reloaded
    report = server.report()
    assert report.offload_bytes == (offload_tokens * 131_072 or None)


async def test_in_real_time_a_reload_is_served_unless_its_client_leaves():
    profile = Profile(cache_tokens=1100, block_tokens=100, offload_tokens=4000)
    engine, tokens = simulated_engine(profile, "m"), asyncio.Queue()
    running = asyncio.create_task(engine.run())
    for word in (2, 3):
        engine.submit(prompt(word, tokens.put_nowait))
        await tokens.get()
    engine.submit(left := prompt(2))
    engine.abort(left)
    engine.submit(again := prompt(2, tokens.put_nowait))
    await tokens.get()
    running.cancel()
    assert (left.started_at, again.num_cached) == (None, 1000)
    assert engine.scheduler.totals.received_tokens == 1000
