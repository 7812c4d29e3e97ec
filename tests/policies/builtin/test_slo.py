"""The `slo` policies, over simulated servers."""

from collections import Counter
from statistics import mean

import pytest

from backends.simulated.profile import Profile
from tests.support.simulations import TARGETS, backend_of, good_share, job, simulation
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.workload import Workload

SHED = [{"policy": "slo"}]
WARM_UP = [job(n * 3, 500 * 2 ** (n % 8), 40 + 10 * (n % 9)) for n in range(32)]


def clash(**sections):
    """On one server, a long prompt arrives just after four answers have begun."""
    answers = [job(100, 100, 40) for _ in range(4)]
    *young, long = simulation(1, **sections).run([*WARM_UP, *answers, job(100.05, 60_000, 2)])[-5:]
    return young, long


def test_a_long_prefill_is_held_until_young_answers_are_safe():
    young, long = clash(routing={"policy": "prefix_load"})
    assert good_share(young) == 0 and long.queue_ms == 0
    young, long = clash()
    assert good_share([*young, long]) == 1 and long.queue_ms > 100
    assert "its prefill would make" in long.attempts[0].hold_reason


@pytest.mark.parametrize(
    ("sections", "longest_ms"),
    [
        ({"routing": {"policy": "slo", "max_hold_ms": 120}}, 120),
        ({"routing": {"policy": "slo", "max_hold_ms": 0}}, 0),
        ({"queue": {"max_wait_s": 0.6}}, 600),
        ({"queue": {"max_waiting": 0}}, 0),
        ({"classes": [{"name": "no_targets"}]}, 0),
        ({"classes": [{"name": "long", "min_prompt_tokens": 9000, **TARGETS}]}, 0),
        ({"classes": [{"name": "all", "ttft_ms": 5, "tpot_ms": 50}]}, 0),
        ({"classes": [{"name": "all", "ttft_ms": 60_000, "tpot_ms": 2}]}, 0),
    ],
    ids=[
        *("max_hold_ms", "no holding", "the queue's time", "the queue's size", "no targets"),
        *("victims have no targets", "TTFT out of reach for all", "TPOT out of reach"),
    ],
)
def test_a_hold_keeps_within_its_limits_and_never_ends_in_a_refusal(sections, longest_ms):
    _, long = clash(**sections)
    assert long.status == 200 and long.queue_ms <= longest_ms


def test_a_request_that_misses_anyway_is_held_for_those_that_need_not():
    young, long = clash(classes=[{"name": "all", "ttft_ms": 500, "tpot_ms": 50}])
    assert good_share(young) == 1 and long.status == 200 and 500 < long.queue_ms <= 10_000


def test_an_idle_fleet_adds_no_delay_and_a_choice_names_its_runners_up():
    records = simulation(3).run([*WARM_UP, job(100, 100, 500), job(101, 100, 5)])
    assert {record.queue_ms for record in records} == {0}
    assert records[-1].attempts[0].legs[0].routing_reason.count("backend-") == 2


def test_short_requests_pass_one_that_is_held():
    jobs = [*WARM_UP, job(100, 100, 60), job(100.03, 60_000, 2), job(100.04, 100, 1)]
    long, short = simulation(1).run(jobs)[-2:]
    assert long.queue_ms > 100 and short.queue_ms == 0


@pytest.mark.parametrize("backends", [4, 20])
def test_a_shared_system_prompt_spreads_and_a_document_stays(backends):
    system, document = Piece(1, 6000), Piece(2, 30_000)
    chats = [Job(100 + n / 40, (system, Piece(100 + n, 50)), 300) for n in range(200)]
    questions = [Job(120 + 3 * n, (document, Piece(500 + n, 50)), 50) for n in range(10)]
    records = simulation(backends).run([*WARM_UP, *chats, *questions])
    shares = Counter(map(backend_of, records[32:-10]))
    assert len(shares) == backends and min(shares.values()) >= 120 // backends
    assert len(set(map(backend_of, records[-10:]))) == 1


@pytest.mark.parametrize(
    ("unstreamed_share", "tokens_per_event"), [(0, 1), (0.7, 1), (1, 1), (0, 3)]
)
def test_more_is_good_than_under_prefix_load(unstreamed_share, tokens_per_event):
    jobs = Workload("documents", 250, rate=5.5, unstreamed_share=unstreamed_share).jobs()
    slo, baseline = (
        simulation(4, tokens_per_event=tokens_per_event, routing={"policy": name}).run(jobs)
        for name in ("slo", "prefix_load")
    )
    assert good_share(slo) > good_share(baseline) and {record.status for record in slo} == {200}


def test_slower_backends_carry_their_share_of_a_mixed_fleet():
    half_speed = Profile(
        step_ms=12, prefill_token_us=38, attention_pair_ns=1.6, answer_us=12, context_token_ns=88
    )
    jobs = Workload("documents", 200, rate=3.5).jobs()
    records = simulation(4, [Profile(), half_speed]).run(jobs)[40:]
    assert mean(backend_of(record) in ("backend-1", "backend-3") for record in records) > 0.25


def test_overload_starves_nobody_without_admission():
    records = simulation(1).run(jobs := Workload("documents", 150, rate=10).jobs())
    assert {record.status for record in records} == {200}
    plain = simulation(1, routing={"policy": "round_robin"}).run(jobs)
    assert max(each.ttft_ms for each in records) < 1.25 * max(each.ttft_ms for each in plain)


def test_admission_keeps_what_it_takes_within_target():
    jobs = [*WARM_UP, *(job(100 + n / 12, 8000, 60) for n in range(200))]
    records = simulation(1, admission=SHED).run(jobs)[32:]
    refused = [record for record in records if record.status == 429]
    assert {record.error for record in refused} <= {"would_miss_target", "would_break_targets"}
    assert good_share([record for record in records if record.status == 200]) > 0.9
    assert good_share(records) > 2 * good_share(simulation(1).run(jobs)[32:])
    assert all(record.ended_ms < record.ttft_target_ms for record in refused)


def test_admission_sheds_the_lower_priority_first():
    classes = [
        {"name": "gold", "max_prompt_tokens": 8050, "priority": 1, **TARGETS},
        {"name": "batch", **TARGETS},
    ]
    flood = [job(100 + n / 12, 8000 if n % 8 == 0 else 8100, 60) for n in range(320)]
    records = simulation(1, classes=classes, admission=SHED).run([*WARM_UP, *flood])[32:]
    gold, batch = (
        mean(record.status == 429 for record in records if record.class_name == name)
        for name in ("gold", "batch")
    )
    assert gold < 0.1 and batch > 0.5


def test_admission_lets_through_what_no_idle_server_could_serve_in_time():
    slow = Profile(step_ms=200, prefill_token_us=2000)
    jobs = [job(n * 30, 1000, 20) for n in range(20)]
    assert {record.status for record in simulation(1, [slow], admission=SHED).run(jobs)} == {200}
