from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.engine.sequence import Sequence
from backends.simulated.profile import Profile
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
