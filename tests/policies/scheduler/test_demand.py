"""The figure that backends are scaled on, in simulated fleets."""

from pathlib import Path
from statistics import mean

import pytest

from backends.simulated.profile import Profile
from policies.scheduler.demand import Trend, backends_needed
from tests.support.simulations import good_share, job, simulation
from tokenlane.commands.options import read_profile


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


def test_it_does_not_depend_on_the_fleet_where_a_step_is_concave():
    """On a mixture of experts, a spread load costs every backend most of a full step."""
    moe = [read_profile(Path(__file__).parents[3] / "configs/profiles/rtx_pro_6000_moe_30b.yaml")]
    few, many = (needed_by(count, 6, (1000, 100), profiles=moe)[0]["both"] for count in (2, 8))
    assert many == pytest.approx(few, rel=0.35) and many < 4


def test_it_leads_a_rise_but_neither_a_fall_nor_the_first_minute():
    trend, readings = Trend(), {}
    for at_s in range(0, 7200, 15):
        needed = 10 + min(at_s, 7200 - at_s) / 180
        readings[at_s] = trend.lead(needed, 180, at_s) - needed
    assert readings[60] == readings[7185] == 0
    assert readings[3000] == pytest.approx(1, rel=0.05)


def test_requests_that_arrive_just_before_each_report_are_not_taken_for_a_queue():
    run = simulation(1, [Profile(step_ms=40)])
    run.run([job(at_s, 50, 50) for at_s in range(20)])
    assert [backend.slots.limit for backend in run.servers] == [None]
