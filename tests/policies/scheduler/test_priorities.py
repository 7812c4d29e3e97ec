"""Chat beside a flood of batch work, with no limit configured."""

from random import Random

import pytest

from backends.simulated.profile import Profile
from tests.support.simulations import job, simulation
from tracing.judge import percentiles

TENANTS = [{"name": "chat", "keys": ["c"], "priority": 1}, {"name": "batch", "keys": ["b"]}]


def run(jobs, slots, has_metrics=True, **sections):
    fleet = simulation(2, [Profile(max_running=slots)], classes=[], **sections)
    if not has_metrics:
        for backend in fleet.servers:
            backend.take_report = lambda report, now: None
    return fleet.run(jobs)


def traffic(tenant, count, from_s, until_s):
    rng = Random(tenant)
    return [
        job(rng.uniform(from_s, until_s), 200, rng.randint(50, 150), tenant=tenant)
        for _ in range(count)
    ]


def ended_s(records):
    return max(each.arrived_s + each.ended_ms / 1000 for each in records)


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize("slots", [8, 20])
def test_chat_starts_at_once_and_batch_keeps_most_of_the_fleet(slots, has_metrics):
    chat, batch = traffic("chat", 40, 15, 55), traffic("batch", 110 * slots, 0, 10)
    records = run(chat + batch, slots, has_metrics, tenants=TENANTS)
    unmanaged = run(chat + batch, slots, queue={"max_wait_s": 3600})
    assert {each.status for each in records} == {200}
    assert percentiles((each.ttft_ms for each in records[: len(chat)]), 80)[0] < 300
    assert percentiles((each.ttft_ms for each in unmanaged[: len(chat)]), 80)[0] > 10_000
    assert ended_s(records) < ended_s(unmanaged) / 0.7


def test_chats_that_queued_in_an_engine_do_not_cost_batch_its_slots_afterwards():
    chat = [job(0.3 + number / 3, 100, 20, tenant="chat") for number in range(90)]
    batch = [job(0, 200, 500, tenant="batch") for _ in range(400)]
    records = run(chat + batch, 16, tenants=TENANTS)[len(chat) :]
    sent_s = [each.arrived_s + each.queue_ms / 1000 for each in records]
    ends_s = [each.arrived_s + each.ended_ms / 1000 for each in records]
    for at_s in (14, 18, 22):
        assert sum(start < at_s < end for start, end in zip(sent_s, ends_s, strict=True)) >= 28


def test_with_no_chat_batch_gets_the_whole_fleet():
    batch = traffic("batch", 600, 0, 5)
    assert ended_s(run(batch, 8, tenants=TENANTS)) < 1.05 * ended_s(run(batch, 8))


def test_fair_needs_no_limit():
    light, flood = traffic("light", 20, 15, 35), traffic("heavy", 700, 0, 10)
    records = run(light + flood, 8, queue={"policy": "fair"})
    assert percentiles((each.ttft_ms for each in records[: len(light)]), 90)[0] < 1000
    assert {each.status for each in records} == {200}


def test_a_queue_behind_long_prefills_is_not_taken_for_a_limit_on_slots():
    fleet = simulation(1, classes=[], routing={"policy": "round_robin"})
    fleet.run([job(n / 10, 100_000, 2) for n in range(8)])
    assert [backend.slots.limit for backend in fleet.servers] == [None]
