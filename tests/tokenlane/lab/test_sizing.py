"""Sizing a fleet over time: `--find-backends` by the hour, and `--autoscale`."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.simulated.profile import Profile
from tests.support.commands import run
from tests.support.simulations import good_share, job, saved, simulation
from tokenlane.lab.autoscaler import Autoscaler
from tokenlane.lab.search import fewest_backends

# A request takes two seconds, so a backend finishes two a second.
SLOTTED = {"max_running": 4, "step_ms": 40}


@pytest.fixture
def slotted(tmp_path):
    (path := tmp_path / "profile.yaml").write_text(str(SLOTTED))
    return path


def at_rates(*stretches):
    jobs, start_s = [], 0
    for duration_s, rate in stretches:
        jobs += [job(start_s + n / rate, 50, 50) for n in range(round(duration_s * rate))]
        start_s += duration_s
    return jobs


@given(st.integers(1, 1024), st.integers(1, 1024))
def test_the_fewest_backends_are_found_from_any_guess(needed, guess):
    assert fewest_backends(lambda count: count >= needed, guess) == needed


def test_a_long_run_is_sized_for_its_peak_and_not_for_its_mean(tmp_path, slotted):
    jobs = at_rates((4000, 0.3), (2, 7), (4, 0.25), (3500, 0.3))
    records = simulation(8, [Profile(**SLOTTED)]).run(jobs)
    flags = "--workload", saved(tmp_path, records), "--profile", slotted, "--find-backends=99"
    output = run("simulate", *flags).stdout
    assert re.findall(r"^ *\+(\d):00 .* (\d) *$", output, re.M) == [
        ("0", "1"),
        ("1", "3"),
        ("2", "1"),
    ]
    assert "keeps 99% good with 3 backends" in output


def test_backends_start_late_and_drain_when_they_leave():
    fleet = simulation(1, [Profile(**SLOTTED)])
    autoscaler = Autoscaler(fleet, start_s=90)
    records = fleet.run(at_rates((60, 1), (480, 5), (600, 0.5)))
    history = autoscaler.history
    ordered_s = next(each.at_s for each in history if each.paid > 1)
    assert next(each.at_s for each in history if each.serving > 1) == ordered_s + 90
    assert max(each.serving for each in history) >= 3 and history[-1].paid == 1
    assert all(record.outcome == "ok" for record in records)
    assert good_share([each for each in records if 420 < each.arrived_s < 540]) == 1


def test_the_command_compares_three_fleets(slotted):
    flags = "--workload=day", "--requests=700", "--rate=1", "--scale=0.1", "--profile", slotted
    output = run("simulate", "--autoscale", "--start-s=30", "--backends=1", *flags).stdout
    assert "take 30 s to start" in output
    for fleet in "autoscaled", "fixed for the peak", "least":
        assert re.search(rf"slo +{fleet} +\d.* \d\.\d\d +\d\.\d\d", output), output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--start-s=10"], "needs --autoscale"),
        (["--autoscale", "--find-rate=99"], "does not go with"),
        (["--autoscale", "--config=configs/disaggregated.yaml"], "one pool"),
        (["--workload=rollout", "--rate=3"], "all at once"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    result = run("simulate", "--requests=20", *flags)
    assert result.exit_code and message in result.output
