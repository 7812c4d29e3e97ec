from collections import Counter

import pytest

from policies.api import EngineReport, RoutingPolicy
from policies.builtin import BUILT_IN
from tests.support.virtual_fleet import VirtualFleet, prompt_of


def fleet_with(policy, num_backends=3, **options):
    return VirtualFleet(num_backends, routing={"policy": policy, **options})


@pytest.mark.parametrize("policy", BUILT_IN[RoutingPolicy])
def test_unrelated_requests_spread_over_idle_and_over_busy_backends(policy):
    fleet = fleet_with(policy)
    one_by_one = Counter(fleet.serve(prompt_of(500, seed)) for seed in range(90))
    at_once = Counter(fleet.start(prompt_of(500, seed)) for seed in range(100, 190))
    assert min(one_by_one[name] for name in "abc") >= 20
    assert min(at_once[name] for name in "abc") >= 28


@pytest.mark.parametrize("policy", BUILT_IN[RoutingPolicy])
def test_affinity_never_beats_eligibility(policy):
    fleet, headers = fleet_with(policy, 2), {"x-session-id": "s"}
    home = fleet.serve(prompt_of(500, 1), headers=headers)
    fleet.backends["ab".index(home)].is_up = False
    assert fleet.serve(prompt_of(500, 1), headers=headers) != home


def test_round_robin_ignores_load():
    fleet = fleet_with("round_robin")
    assert [fleet.start(), *(fleet.serve() for _ in range(5))] == list("abcabc")


def test_least_requests_counts_other_clients_but_not_ours_twice():
    fleet = fleet_with("least_requests", 2)
    fleet.start()
    fleet.backends[0].take_report(EngineReport(num_running=1, num_waiting=0), now=0.0)
    fleet.backends[1].take_report(EngineReport(num_running=3, num_waiting=1), now=0.0)
    assert [backend.load for backend in fleet.backends] == [1, 4]
    assert [fleet.start() for _ in range(4)] == list("aaab")


def test_power_of_two_never_takes_the_busiest():
    fleet = fleet_with("power_of_two")
    fleet.backends[1].take_report(EngineReport(num_running=99, num_waiting=0), now=0.0)
    assert {fleet.serve() for _ in range(50)} == {"a", "c"}


def test_prefix_load_leaves_a_cached_prefix_once_the_batch_costs_more():
    fleet, shared = fleet_with("prefix_load", 2), prompt_of(2500, "shared")
    # With n running on a, 1,000 x (n + 1) stands against 3,500 x 1 on b.
    assert [fleet.start(shared + prompt_of(1000, seed)) for seed in range(4)] == list("aaab")


def test_prefix_load_prices_prefills_until_their_first_token():
    fleet = fleet_with("prefix_load", 2)
    long_prefill = fleet.submit(prompt_of(50_000, 0)).decision
    assert [fleet.start(prompt_of(100, seed)) for seed in (1, 2, 3)] == list("bbb")
    long_prefill.mark_first_token({})
    assert fleet.start(prompt_of(100, 4)) == "a"


def test_cache_aware_follows_a_good_match_until_out_of_balance():
    fleet, shared = fleet_with("cache_aware", 2), prompt_of(1000, "shared")
    assert fleet.start(shared) == "a"
    assert fleet.serve(shared + prompt_of(3000, 0)) == "b"  # 25% is too poor a match

    fleet = fleet_with("cache_aware", 2)
    homes = [fleet.start(shared + prompt_of(1000, seed)) for seed in range(66)]
    assert homes == ["a"] * 65 + ["b"]


def session(number):
    return {"headers": {"x-session-id": f"session-{number}"}}


def test_sessions_stay_and_only_those_of_a_removed_backend_move():
    fleet = fleet_with("session", 4)
    homes = [fleet.serve(**session(number)) for number in range(200)]
    assert min(Counter(homes).values()) > 30
    fleet.configure(fleet.backends[:3], routing={"policy": "session"})
    later = [fleet.serve(**session(number)) for number in range(200)]
    assert all(now == before for now, before in zip(later, homes, strict=True) if before != "d")


def test_one_hot_session_is_held_to_the_load_bound():
    fleet = fleet_with("session", 4, max_load_over_mean=1.25)
    homes = [fleet.start(**session(1)) for _ in range(80)]
    assert len(set(homes[:4])) == 1 and max(Counter(homes).values()) == 25
