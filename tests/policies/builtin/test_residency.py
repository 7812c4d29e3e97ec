"""Agents whose sessions outgrow the caches, on simulated servers."""

from functools import cache
from random import Random
from statistics import mean

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from backends.simulated.virtual_time import VirtualServer
from policies.scheduler.lease import Lease
from tests.support.simulations import job, simulation
from tokenlane.lab.jobs import Job, Piece

# A cache holds six sessions, and computing one again takes 2.4 s.
SMALL = Profile(prefill_token_us=300, cache_tokens=49_152, block_tokens=128)
SESSION_TOKENS = 7000


def sessions(tenants, num_turns=14, apart_s=1.5):
    """One session for each tenant name, with turns that pause for 2 to 6 s."""
    rng, jobs = Random(0), []
    for user, tenant in enumerate(tenants):
        pieces = (Piece(1000 * user, SESSION_TOKENS),)
        for number in range(num_turns):
            pieces += (Piece(1000 * user + 1 + number, 60),)
            at_s, follows = (rng.uniform(2, 6), len(jobs) - 1) if number else (apart_s * user, None)
            jobs.append(Job(at_s, pieces, 20, follows=follows, tenant=tenant))
    return jobs


@cache
def crowd(num_users, max_wait_s=120):
    return simulation(2, [SMALL], sessions={"max_wait_s": max_wait_s}).run(
        sessions([""] * num_users)
    )


def duration_s(records):
    return max(record.arrived_s + record.ended_ms / 1000 for record in records)


def test_waiting_for_room_keeps_a_crowded_fleet_working():
    waiting, thrashing = crowd(24), crowd(24, max_wait_s=0)
    assert duration_s(waiting) < 0.7 * duration_s(thrashing)
    assert {record.status for record in waiting} == {200}
    assert not any(record.room_wait_ms for record in thrashing)
    waited = [record for record in waiting if record.room_wait_ms]
    assert waited and {record.attempts[0].held_by for record in waited} >= {"cache_room"}


def test_nothing_waits_while_the_sessions_fit():
    assert not any(record.room_wait_ms for record in crowd(10))


@pytest.mark.parametrize(
    "sections",
    [{"sessions": {"max_wait_s": 8}}, {"queue": {"max_wait_s": 8}}, {"queue": {"max_waiting": 2}}],
)
def test_a_wait_is_bounded_and_never_ends_in_a_refusal(sections):
    run = simulation(2, [SMALL], **sections)
    records, residency = run.run(sessions([""] * 22, 8)), run.scheduler.residency
    assert {record.status for record in records} == {200} and residency.num_waits
    assert not residency.load().num_waiting
    if "max_waiting" not in sections.get("queue", ()):
        assert 7000 < max(record.room_wait_ms for record in records) <= 8001
        assert residency.num_waits_at_bound


def test_short_requests_pass():
    chats = [job(40.0 + n, 300, 20) for n in range(30)]
    records = simulation(2, [SMALL]).run(sessions([""] * 24, 10) + chats)
    assert any(record.room_wait_ms for record in records)
    assert not any(record.room_wait_ms for record in records[-30:])


@pytest.mark.parametrize("priority", [0, 1])
def test_a_small_tenant_or_a_higher_priority_does_not_wait_behind_a_crowd(priority):
    tenants = [
        {"name": "few", "keys": ["f"], "priority": priority},
        {"name": "many", "keys": ["m"]},
    ]
    jobs = sessions(["many"] * 22 + ["few"] * (3 + 3 * priority), 10)
    records = simulation(2, [SMALL], tenants=tenants).run(jobs)
    waits_ms = {"few": 0, "many": 0}
    for record in records:
        waits_ms[record.tenant] += record.room_wait_ms
    assert waits_ms["few"] == 0 < waits_ms["many"]


@pytest.mark.parametrize("evidence", ["usage", "first token"])
def test_a_cache_that_holds_less_than_it_says_is_found_out(monkeypatch, evidence):
    report, finish = VirtualServer.report, Lease.finish
    monkeypatch.setattr(
        VirtualServer, "report", lambda s: replace(report(s), kv_capacity_tokens=150_000)
    )
    if evidence != "usage":
        monkeypatch.setattr(Lease, "finish", lambda s, u: finish(s, u._replace(cached_tokens=None)))
    run = simulation(1, [SMALL])
    run.run(sessions([""] * 11, 24, apart_s=6))
    [backend] = run.servers
    assert backend.cache_tokens == pytest.approx(SMALL.cache_tokens, rel=0.3)


def test_a_cpu_tier_is_measured_and_sessions_stay_with_it():
    tiered = replace(SMALL, cache_tokens=24_576, offload_tokens=80_000, reload_token_us=20)
    run = simulation(2, [tiered])
    records = run.run(sessions([""] * 14, 10))
    assert mean(record.cached_tokens > 6000 for record in records) > 0.85
    assert not any(record.room_wait_ms for record in records)

    run = simulation(1, [tiered])
    run.run(sessions([""] * 16, 14))
    assert next(iter(run.servers)).cache_tokens == pytest.approx(80_000, rel=0.25)
