"""Verdicts from evidence alone, on records that name no profile and so cannot be replayed."""

import shlex
import subprocess
from random import Random

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.support.simulations import findings_of, job, saved, simulation
from tests.tokenlane.report.runs import NO_BACKEND, TARGETED, causes_in, in_turn, on, report
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.workload import Workload
from tracing.timeline import Outcome

IN_TURN = {"policy": "round_robin"}
ALWAYS = {"mode": "always"}
FLAT = [{"name": "all", "ttft_ms": 300, "tpot_ms": 50}]


def steady(count, rate, prompt_tokens, output_tokens):
    rng = Random(0)
    return [job((n + rng.random()) / rate, prompt_tokens, output_tokens) for n in range(count)]


def rereading(num_documents, turns, question_tokens=20):
    """Each document is asked about again and again, one request at a time."""
    pieces = [
        (Piece(n % num_documents, 20_000), Piece(1000 + n, question_tokens))
        for n in range(num_documents * turns)
    ]
    return [Job(n, each, 20) for n, each in enumerate(pieces)]


PLANTED = {
    "healthy": lambda: simulation(4).run(Workload("mix", 200, rate=2).jobs()),
    "queueing": lambda: simulation(2, admission=[{"policy": "concurrency", "limit": 2}]).run(
        steady(150, 4, 500, 100)
    ),
    "cache capacity: no room": lambda: simulation(2, [Profile(cache_tokens=12_000)]).run(
        steady(100, 2, 5000, 400)
    ),
    "engine slots": lambda: simulation(2, [Profile(max_running=3)]).run(
        Workload("chat", 120, rate=6).jobs()
    ),
    # With a long question, a request does not count as the next turn of the one before.
    "cache capacity: evictions": lambda: simulation(
        1, [Profile(cache_tokens=50_000)], classes=[FLAT[0] | {"ttft_ms": 500}]
    ).run(rereading(7, 10, question_tokens=9000)),
    "sessions outgrow the caches": lambda: simulation(
        1, [Profile(cache_tokens=50_000)], classes=FLAT
    ).run(rereading(7, 10)),
    "cache misses": lambda: simulation(8, classes=FLAT, routing=IN_TURN).run(rereading(9, 7)),
    "prefill interference": lambda: simulation(2, routing=IN_TURN).run(
        steady(300, 5, 200, 40) + steady(12, 0.2, 70_000, 2)
    ),
    "prefill interference: stalls only": lambda: simulation(2, routing=IN_TURN).run(
        Workload("interference", 160, rate=2).jobs()
    ),
    "prefill speed": lambda: simulation(2, classes=FLAT).run(steady(60, 0.5, 30_000, 20)),
    "decode speed": lambda: simulation(2, [Profile(step_ms=70)]).run(steady(80, 1, 500, 50)),
    "one slow backend": lambda: simulation(
        4, [*[Profile()] * 3, Profile(step_ms=70)], routing=IN_TURN
    ).run(steady(160, 4, 500, 50)),
    "not enough backends: prefill": lambda: simulation(2).run(steady(300, 14, 8000, 100)),
    "not enough backends: mix": lambda: simulation(2).run(Workload("mix", 200, rate=20).jobs()),
    "not enough backends: decode": lambda: simulation(2, [Profile(answer_us=1500)]).run(
        steady(300, 12, 100, 200)
    ),
    "slow transfer": lambda: simulation(
        2, [Profile(link_gb_per_s=0.5)], num_prefill=1, disaggregation=ALWAYS
    ).run(steady(60, 0.3, 10_000, 50)),
    "pool imbalance: prefill": lambda: simulation(4, num_prefill=1, disaggregation=ALWAYS).run(
        steady(120, 7, 8000, 50)
    ),
    "pool imbalance: decode": lambda: simulation(
        4, [Profile(cache_tokens=20_000)], num_prefill=3, disaggregation=ALWAYS
    ).run(steady(100, 3, 5000, 400)),
    "errors": lambda: [
        record if n % 5 else replace(record, outcome=Outcome.TIMEOUT, error="idle", good=False)
        for n, record in enumerate(simulation(2).run(steady(60, 1, 100, 10)))
    ],
}


@pytest.mark.parametrize("planted", PLANTED)
def test_the_planted_cause_is_named(tmp_path, planted):
    records = PLANTED[planted]()
    with_engine_times = findings_of(tmp_path, records)
    for record in records:
        record.engine_ms = {}
        for leg in record.attempts[0].legs:
            leg.engine_ms = {}
    inferred = findings_of(tmp_path, records)
    for findings in (with_engine_times, inferred):
        assert findings["verdict"]["cause"] == planted.partition(":")[0], findings["verdict"]
        assert findings["verdict"]["basis"] == "evidence"
    assert [
        each["time_spent"]["all classes"]["inferred_pct"] for each in (with_engine_times, inferred)
    ] == [0, 100]


def verdict_on(tmp_path, records):
    return findings_of(tmp_path, in_turn(records))["verdict"]


def test_a_verdict_without_a_replay_says_so_and_why(tmp_path):
    late = replace(TARGETED, ttft_ms=3000, good=False, engine_ms={"queue": 2500, "prefill": 300})
    text = report(saved(tmp_path, in_turn([late] * 5)))
    assert "rests on evidence alone, because the records hold no profile" in text


def test_a_green_verdict_names_a_class_that_is_failing(tmp_path):
    failing = replace(TARGETED, class_name="vip", tpot_ms=80, good=False)
    path = saved(tmp_path, in_turn([TARGETED] * 500 + [failing] * 4))
    verdict = report(path, "--json")["verdict"]
    assert verdict["cause"] == "healthy"
    assert verdict["failing"] == [
        "The class `vip` is failing: 4 of its 4 requests missed (4 on TPOT)."
    ]
    assert "Verdict: healthy, but some traffic is failing" in report(path)


def test_each_kind_of_miss_is_counted_once_and_shown_against_its_own_target(tmp_path):
    missed = replace(TARGETED, good=False)
    records = [
        *[NO_BACKEND] * 7,  # in the warm-up
        *[replace(missed, ttft_ms=1200)] * 3,
        *[replace(missed, tpot_ms=50.01)] * 4,
        *[replace(missed, total_target_ms=4000)] * 5,
        *[NO_BACKEND] * 53,
        replace(NO_BACKEND, outcome=Outcome.CLIENT_ERROR, error="bad_json"),
    ]
    path = saved(tmp_path, in_turn(records))
    total, left_out, *kinds = report(path, "--json", "--warm-up-s=65")["verdict"]["misses"]
    assert total.startswith("65 of 65 ") and left_out.startswith("1 more")
    assert [line.partition(", with")[0] for line in kinds] == [
        "3 missed mainly on TTFT. The median one had 1,200 ms against a target of 1,000 ms",
        "4 missed mainly on TPOT. The median one had 50.1 ms against a target of 50 ms.",
        "5 took too long as a whole. The median one took 4,600 ms against a target of 4,000 ms",
        "53 were refused by the proxy: 53 × `no_backend`.",
    ]
    text = report(path, "--warm-up-s=65")
    assert "60 ×" not in text and "Errors during the warm-up: 7." in text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"loop_lag_ms": 3000, "ttft_ms": 1500}, "proxy saturation"),
        ({"client_wait_ms": 3000, "tpot_ms": 60}, "slow clients"),
    ],
)
def test_time_lost_outside_the_engines_is_not_blamed_on_them(tmp_path, fields, cause):
    verdict = verdict_on(tmp_path, [TARGETED, replace(TARGETED, good=False, **fields)] * 10)
    assert causes_in(verdict) == [cause] and verdict["causes"][0]["misses"] == 10
    printed = subprocess.check_output(shlex.split(verdict["causes"][0]["step"]["command"]))
    assert len(printed.splitlines()) == 3


def test_a_backend_that_refuses_is_named_even_when_retries_hide_it(tmp_path):
    served = [replace(TARGETED, attempts=on(name)) for name in "ab"]
    retried = replace(TARGETED, attempts=on("c", "a", failing="c"))
    verdict = verdict_on(tmp_path, [*served, retried] * 10)
    assert (verdict["cause"], causes_in(verdict)) == ("healthy", ["a backend refuses"])
    assert "`c` failed 100% of its 10 tries (10 × `backend_503`)" in verdict["evidence"][-1]

    lost = replace(NO_BACKEND, outcome=Outcome.BUSY, error="backend_503")
    verdict = verdict_on(tmp_path, [*served, replace(lost, attempts=on("c", failing="c"))] * 10)
    assert (verdict["cause"], verdict["causes"][0]["misses"]) == ("a backend refuses", 10)
    everywhere = [replace(lost, attempts=on(name, failing=name)) for name in "ab"]
    assert causes_in(verdict_on(tmp_path, [*served, *everywhere] * 10)) == ["errors"]


def test_backends_of_different_models_are_not_peers(tmp_path):
    small = replace(TARGETED, model="small", attempts=on("a"), last_token_ms=1600, tpot_ms=10)
    large = replace(TARGETED, model="large", attempts=on("b"))
    assert not verdict_on(tmp_path, [small, large] * 10)["causes"]
    alike = verdict_on(tmp_path, [small, replace(large, model="small")] * 10)
    assert "`b` takes 40 ms where its peers take 10 ms" in alike["causes"][0]["evidence"][0]
