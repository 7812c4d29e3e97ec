"""The figure that backends are scaled on, in simulated fleets."""

from statistics import mean

import pytest

from backends.simulated.profile import Profile
from policies.scheduler.demand import backends_needed
from tests.support.simulations import good_share, job, simulation


def needed_by(backends, rate, lengths=(12_000, 40), **options):
    run, readings = simulation(backends, **options), []
    for at_s in range(90, 120):
        run.clock.call_at(
            at_s, lambda: readings.append(backends_needed(run.servers, run.clock.now))
        )
    records = run.run([job(n / rate, *lengths) for n in range(round(120 * rate))])
    return {role: mean(each[role] for each in readings) for role in readings[0]}, records


def test_it_follows_the_load_and_not_the_size_of_the_fleet():
    (on_four, _), (on_eight, _), (doubled, _) = needed_by(4, 2), needed_by(8, 2), needed_by(8, 4)
    assert on_four["both"] == pytest.approx(on_eight["both"], rel=0.1)
    assert doubled["both"] == pytest.approx(2 * on_eight["both"], rel=0.1)


def test_an_overloaded_fleet_is_asked_to_grow():
    needed, records = needed_by(1, 4)
    assert good_share(records) < 0.9 and needed["both"] > 1.2


def test_each_pool_has_its_own():
    needed, _ = needed_by(3, 2, num_prefill=1, disaggregation={"mode": "always"})
    assert needed["prefill"] > 0.7 > 0.2 > needed["decode"] > 0


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"queue": {"policy": "fair"}},
        {"queue": {"policy": "fair", "max_waiting": 5}},
    ],
    ids=["in the engines", "in the proxy", "refused"],
)
def test_load_for_five_asks_for_five_and_a_reserve_wherever_the_excess_goes(limits):
    """Four slots and answers of two seconds finish two requests a second."""
    profile = Profile(max_running=4, step_ms=20)
    needed, _ = needed_by(2, 10, (100, 100), profiles=[profile], **limits)
    assert 5 <= needed["both"] <= 8
