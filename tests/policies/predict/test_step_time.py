"""The step-time model, and its fit."""

from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.predict.least_squares import solve_non_negative
from policies.predict.step_time import Costs, Work
from tests.support.simulations import job, simulation
from tokenlane.commands.options import read_profile

PROFILES = Path(__file__).parents[3] / "configs/profiles"
KNOTS = 1, 4, 16, 256
WEIGHTS = st.lists(st.floats(0, 1), min_size=11, max_size=11)


@given(WEIGHTS, st.integers(0, 3000), st.integers(0, 3000), st.integers(0, 10**6))
def test_a_step_takes_what_the_fit_is_told_that_it_took(weights, size, prompt_tokens, context):
    costs, is_mixed = Costs.fitted(weights, KNOTS, 8192), prompt_tokens > 0
    pairs = prompt_tokens**2 / 2
    amounts = Work(0, 1, size, context, is_mixed, prompt_tokens, pairs).amounts(KNOTS)
    step_s = costs.decode_s(size, context)
    step_s += is_mixed * costs.prefill_s(prompt_tokens, prompt_tokens, size, context)
    assert step_s == pytest.approx(sum(w * a for w, a in zip(weights, amounts, strict=True)))
    assert costs.decode_s(size + 1, context) >= costs.decode_s(size, context)


@pytest.mark.parametrize("seed", range(20))
def test_no_change_to_one_weight_would_improve_the_fit(seed):
    rng, size = Random(seed), 7
    rows = [[rng.random() for _ in range(size)] for _ in range(12)]
    values = [rng.uniform(0, 2) for _ in rows]
    gram = [[sum(row[i] * row[j] for row in rows) for j in range(size)] for i in range(size)]
    moments = [sum(row[i] * v for row, v in zip(rows, values, strict=True)) for i in range(size)]
    guess = [rng.choice([0, rng.random()]) for _ in range(size)]
    weights = solve_non_negative(gram, moments, [1e-12] * size, guess)
    for row, moment, weight in zip(gram, moments, weights, strict=True):
        gain = moment - sum(cell * each for cell, each in zip(row, weights, strict=True))
        assert weight >= 0 and gain < 1e-6 and (weight == 0 or gain > -1e-6)


@pytest.mark.parametrize("name", ["rtx_pro_6000_moe_30b", "rtx_pro_6000_8b", "rtx_4090_8b"])
def test_the_router_learns_a_curve_from_traffic(name):
    true, rng = read_profile(PROFILES / f"{name}.yaml"), Random(0)
    run, at_s, jobs = simulation(1, [true]), 0.0, []
    for number in range(240):
        at_s += rng.expovariate([0.4, 3][number // 20 % 2])
        jobs.append(job(at_s, int(2 ** rng.uniform(5, 12.5)), rng.randint(30, 300)))
    run.run(jobs)
    learnt = run.scheduler.estimates.costs.costs
    for size in 1, 4, 16:
        context = 1000 * size
        assert learnt.decode_s(size, context) == pytest.approx(true.decode_s(size, context), 0.15)
    expected_s = true.costs.prefill_s(4000, 4000, 8, 8000)
    assert learnt.prefill_s(4000, 4000, 8, 8000) == pytest.approx(expected_s, 0.15)
