"""What the proxy learns of a server that it is told nothing about."""

from random import Random
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from backends.simulated.profile import Profile
from policies.predict.cost_model import CostEstimate
from policies.predict.fit import Fit
from policies.predict.step_time import Work
from policies.scheduler.lease import ReportedUsage
from tests.support.simulations import backend_of, job, simulation
from tests.support.virtual_fleet import VirtualFleet, prompt_of, request

LAPTOP = Profile(
    step_ms=50,
    prefill_token_us=3000,
    attention_pair_ns=100,
    answer_us=4000,
    context_token_ns=5000,
    token_budget=256,
    block_tokens=16,
)
IN_TURN = {"policy": "round_robin"}


def traffic(count, rate, size=1.0, from_s=0.0, **fields):
    rng = Random(1)
    return [
        job(from_s + n / rate, int(size * 2 ** rng.uniform(8, 15)), rng.randint(20, 200), **fields)
        for n in range(count)
    ]


def ttft_error(records):
    return median(abs(r.attempts[0].legs[0].predicted_ttft_ms / r.ttft_ms - 1) for r in records)


@pytest.mark.parametrize(
    ("profile", "jobs", "tokens_per_event"),
    [
        (Profile(), traffic(300, 4), 1),
        (Profile(token_budget=2048), traffic(300, 4), 1),
        (Profile(), traffic(300, 4), 3),
        (Profile(), traffic(300, 4, streamed=False), 1),
        (LAPTOP, traffic(300, 0.2, size=0.05), 1),
    ],
    ids=["h100", "small budget", "three tokens an event", "not streamed", "laptop"],
)
def test_the_costs_are_learnt(profile, jobs, tokens_per_event):
    run = simulation(2, [profile], tokens_per_event)
    run.run(jobs)
    costs, tokens = run.scheduler.estimates.costs.costs, 2 * profile.token_budget
    expected_s = profile.costs.prefill_s(tokens, tokens)
    assert costs.prefill_s(tokens, tokens) == pytest.approx(expected_s, rel=0.15)
    step_s = costs.decode_s(2, tokens)
    assert step_s == pytest.approx(profile.decode_s(2, tokens), rel=0.15)
    if jobs[0].streamed and tokens_per_event == 1:
        assert costs.step_budget == pytest.approx(profile.token_budget, rel=0.35)


def test_unlike_backends_are_each_predicted_well():
    slow = Profile(step_ms=15, prefill_token_us=70, attention_pair_ns=2)
    records = simulation(2, [Profile(), slow], routing=IN_TURN).run(traffic(300, 1.5))[150:]
    for name in ("backend-0", "backend-1"):
        assert ttft_error([record for record in records if backend_of(record) == name]) < 0.15


def test_a_backend_that_slows_down_is_followed_and_one_that_recovers_is_used_again():
    run = simulation(3)
    server = next(iter(run.servers.values()))
    slow = replace(Profile(), step_ms=24, prefill_token_us=76, attention_pair_ns=3.2)
    run.clock.call_at(50, lambda: setattr(server, "profile", slow))
    run.clock.call_at(150, lambda: setattr(server, "profile", Profile()))
    records = run.run(traffic(1200, 4))

    def its_share(from_s, to_s):
        names = [backend_of(record) for record in records if from_s <= record.arrived_s < to_s]
        return names.count("backend-0") / len(names)

    assert its_share(0, 50) > 0.15 and its_share(90, 150) < 0.1 and its_share(185, 240) > 0.15


def taught_fleet():
    """Two backends that take 0.1 s to a first token, and 10 ms for each one after."""
    fleet = VirtualFleet(2, routing=IN_TURN)
    for seed in range(20):
        lease, times = fleet.submit(prompt_of(1000, seed), streamed=True).decision, []
        for step in range(10):
            fleet.advance(0.01 if step else 0.1)
            times.append(fleet.now)
            lease.mark_first_token({0: times})
        lease.finish(ReportedUsage(1000, 10))
    return fleet


def wait_s(fleet, backend):
    probe = fleet.scheduler.classify(request(arrived_at=fleet.now))
    return backend.forecast(probe, fleet.now).wait_s


def test_a_reply_that_is_not_streamed_is_taken_to_progress():
    fleet = taught_fleet()
    backend = fleet.submit(prompt_of(1000, "new"), streamed=False).decision.backend
    assert wait_s(fleet, backend) == pytest.approx(0.1, rel=0.2)
    fleet.advance(1.1)
    assert wait_s(fleet, backend) == 0
    [sequence] = backend.batch.decoding
    assert backend.batch.tokens_made(sequence) == pytest.approx(100, rel=0.2)


def test_a_hung_backends_wait_grows_but_a_hidden_first_token_expires():
    fleet = taught_fleet()
    backend = fleet.submit(prompt_of(1000, "new"), streamed=True).decision.backend
    fleet.advance(60)
    assert wait_s(fleet, backend) > 20
    fleet.configure([backend], routing=IN_TURN)
    fleet.serve(streamed=False, output_tokens=5)
    assert wait_s(fleet, backend) == 0


@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from([0, 1, 7, 1e4, 1e10]), min_size=2, max_size=2),
            st.floats(1e-6, 1e4),
        ),
        max_size=40,
    )
)
def test_no_samples_make_a_weight_negative_or_infinite(samples):
    fit = Fit([0.002, 0.1, 0.02])
    for features, value in samples:
        fit.learn([1, *features], value)
        assert all(0 <= weight < 1e12 for weight in fit.weights)


def test_a_first_sample_that_is_far_too_short_does_not_set_the_costs():
    """First tokens that arrive together credit a whole prompt to a moment."""
    fit, rng = Fit([0.002, 0.002]), Random(0)
    fit.learn([1, 745], 0.013)
    for _ in range(40):
        steps, tokens = rng.randint(1, 20), rng.choice([0, rng.randint(50, 2000)])
        fit.learn([steps, tokens], (steps * 0.011 + tokens * 2e-4) * rng.uniform(0.9, 1.1))
    assert fit.weights == pytest.approx([0.011, 2e-4], rel=0.1)


def test_a_long_line_of_prefills_is_predicted_and_worked_off_in_any_order():
    fleet = taught_fleet()
    fleet.configure(fleet.backends[:1], routing=IN_TURN)
    leases = [fleet.submit(prompt_of(1000, f"{n}"), streamed=True).decision for n in range(200)]
    batch, whole_s = fleet.backends[0].batch, wait_s(fleet, fleet.backends[0])
    assert whole_s == pytest.approx(
        sum(each.forecast.ttft_s - each.forecast.wait_s for each in leases)
    )
    sequences, weight = batch.sample(32)
    assert (len(sequences), weight) == (32, 200 / 32)
    leases[120].mark_first_token({})
    assert (len(batch.decoding), batch.prefill_tokens) == (121, 79 * 1000)
    for lease in Random(0).sample(leases, 200):
        lease.release()
    assert not list(batch.sequences) and batch.prefill_tokens == 0


def test_a_cached_prefix_keeps_its_worth_when_the_fit_finds_no_fixed_step():
    estimate = CostEstimate()
    for contexts in [7000, 14_000] * 10:
        estimate.learn(
            Work(steps=10, num_decoding=1, context_tokens=contexts), contexts / 35_000, None
        )
    assert estimate.costs.step_s < 0.005 and estimate.costs.prefill_s(8000, 8000) > 0.03
