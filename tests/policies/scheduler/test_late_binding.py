"""What the default policy does with more requests than the engines have room for."""

from collections import Counter
from pathlib import Path
from statistics import mean

import pytest
from msgspec.structs import replace

from policies.api import EngineReport
from policies.scheduler.lease import ReportedUsage
from tests.support.simulations import backend_of, job, simulation
from tests.support.virtual_fleet import VirtualFleet, prompt_of, verdict
from tokenlane.commands.options import read_profile
from tokenlane.lab.jobs import ended_at_s
from tokenlane.lab.workload import Workload

PROFILES = Path(__file__).parents[3] / "configs/profiles"
SMALL_CACHE = read_profile(PROFILES / "rtx_4090_8b.yaml")
NO_TARGETS = [{"name": "all"}]


def with_slots(num_backends, slots, **sections):
    fleet = VirtualFleet(num_backends, **sections)
    for backend in fleet.backends:
        backend.slots.limit = slots
    return fleet


def submit(fleet, count, **fields):
    return [fleet.submit(prompt_of(50, f"{fleet.now} {n}"), **fields) for n in range(count)]


def verdicts(tickets):
    return Counter(map(verdict, tickets))


@pytest.mark.parametrize("streamed", [True, False])
def test_the_excess_waits_and_goes_to_whichever_backend_has_room_first(streamed):
    fleet = with_slots(2, 3)
    tickets = submit(fleet, 12, streamed=streamed)
    # One more than its slots waits in each engine, which also shows when a limit has risen.
    assert verdicts(tickets) == {"running": 8, "waiting": 4}
    assert tickets[8].wait.held_by == "slots"
    for ended in [each for each in tickets[:8] if each.decision.backend.name == "b"]:
        ended.decision.finish()
    assert [each.decision.backend.name for each in tickets[8:]] == ["b"] * 4


def test_other_policies_send_everything_at_once():
    fleet = with_slots(2, 3, routing={"policy": "least_requests"})
    assert verdicts(submit(fleet, 12)) == {"running": 12}


def test_it_outlasts_the_usual_limit_and_is_then_sent_and_not_refused():
    fleet = with_slots(1, 1)
    tickets = submit(fleet, 6)
    fleet.advance(1799)
    assert verdicts(tickets) == {"running": 2, "waiting": 4}
    fleet.advance(2)
    assert verdicts(tickets) == {"running": 6}


def test_a_full_queue_sends_on_what_only_waits_for_room():
    fleet = with_slots(1, 1, queue={"max_waiting": 3})
    assert verdicts(submit(fleet, 10)) == {"running": 7, "waiting": 3}


def test_a_limit_still_refuses_when_the_queue_is_full():
    limit = [{"policy": "concurrency", "limit": 3}]
    fleet = with_slots(1, 1, queue={"max_waiting": 3}, admission=limit)
    assert verdicts(submit(fleet, 10)) == {"running": 3, "waiting": 3, "queue_full": 4}


def test_a_reload_keeps_the_line_and_another_policy_empties_it():
    fleet = with_slots(1, 1)
    tickets = submit(fleet, 6)
    fleet.advance(100)
    fleet.configure(queue={"policy": "fifo"})
    fleet.advance(100)
    assert verdicts(tickets) == {"running": 2, "waiting": 4}
    fleet.configure(routing={"policy": "round_robin"})
    fleet.advance(1)
    assert verdicts(tickets) == {"running": 6}


def test_other_clients_cannot_keep_a_backend_full_for_ever():
    fleet = VirtualFleet(1)
    fleet.backends[0].take_report(EngineReport(4, 6, 1.0), fleet.now)
    assert verdicts(submit(fleet, 15)) == {"running": 11, "waiting": 4}


@pytest.mark.parametrize(("max_tokens", "has_room"), [(None, False), (20, True)])
def test_room_in_a_cache_counts_the_output_still_to_come(max_tokens, has_room):
    fleet = VirtualFleet(1)
    fleet.backends[0].take_report(EngineReport(0, 0, 0.0, 10_000), fleet.now)
    assert (verdicts(submit(fleet, 60, max_tokens=max_tokens))["waiting"] == 0) is has_room


def test_one_sample_of_each_prompt_goes_first_and_a_short_one_sends_the_rest_back():
    fleet = with_slots(1, 1)
    running = submit(fleet, 2)
    names = {fleet.submit(prompt_of(100, name)): name for name in "aaabbbccc"}
    order = []
    while running:
        ended = running.pop(0)
        ended.decision.finish(ReportedUsage(100, 5 if names.get(ended) == "a" else 900))
        started = [t for t in names if t.decision and t not in order]
        order, running = order + started, running + started
    assert "".join(names[each] for each in order[:3]) == "abc"
    assert "".join(names[each] for each in order[-2:]) == "aa"


def test_a_sample_that_runs_long_keeps_more_cache_for_the_next_of_its_prompt():
    def kept_for(next_prompt):
        fleet = with_slots(1, 2)
        [backend] = fleet.backends
        first = submit(fleet, 3, streamed=False)
        long, *others = [
            fleet.submit(prompt_of(100, name), streamed=False) for name in ("a", next_prompt)
        ]
        first[0].decision.finish(ReportedUsage(50, 5))
        long.decision.mark_first_token({0: [fleet.now] * 3000})
        first[1].decision.finish(ReportedUsage(50, 5))
        fleet.advance(1)
        assert verdicts([long, *others]) == {"running": 2}
        return backend.batch.tokens_to_come

    assert kept_for("a") > 1.1 * kept_for("b")


def batch_under(policy, workload, profile, num_backends):
    run = simulation(num_backends, [profile], classes=NO_TARGETS, routing={"policy": policy})
    records = run.run(workload.jobs())
    assert all(record.outcome == "ok" for record in records)
    return records, sum(server.scheduler.totals.preemptions for server in run.servers.values())


@pytest.mark.parametrize("seed", range(2))
def test_the_samples_of_a_long_prompt_share_one_prefill(seed):
    profile = replace(read_profile(PROFILES / "rtx_pro_6000_8b.yaml"), cache_tokens=40_000)
    (ours, _), (plain, _) = (
        batch_under(policy, Workload("evaluation", 480, scale=0.5, seed=seed), profile, 4)
        for policy in ("slo", "least_requests")
    )
    groups = [{backend_of(each) for each in ours[at : at + 8]} for at in range(0, len(ours), 8)]
    assert sum(map(len, groups)) < 1.15 * len(groups)
    assert max(map(ended_at_s, ours)) < 0.8 * max(map(ended_at_s, plain))


def test_a_rollout_starts_its_long_samples_first_and_pre_empts_less():
    (ours, num_preempted), (_, num_under_plain) = (
        batch_under(policy, Workload("rollout", 320), SMALL_CACHE, 2)
        for policy in ("slo", "least_requests")
    )
    by_start = sorted((each for each in ours if each.queue_ms), key=lambda each: each.queue_ms)
    early, late = (mean(r.output_tokens for r in part) for part in (by_start[:-60], by_start[-60:]))
    assert early > 1.5 * late and num_preempted < num_under_plain / 2


def test_very_many_samples_of_one_document_use_every_backend():
    sample = job(0, 4000, 50, streamed=False)
    records = simulation(4, classes=NO_TARGETS).run([sample] * 400)
    assert min(Counter(map(backend_of, records)).values()) > 70
