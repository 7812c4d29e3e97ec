"""Each cause is planted in a simulated fleet, and the report has to find it."""

from random import Random

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.support.simulations import findings_of, job, simulation
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.workload import Workload
from tracing.timeline import Outcome

IN_TURN = {"policy": "round_robin"}
ALWAYS = {"mode": "always"}
FLAT = [{"name": "all", "ttft_ms": 300, "tpot_ms": 50}]


def steady(count, rate, prompt_tokens, output_tokens):
    rng = Random(0)
    return [job((n + rng.random()) / rate, prompt_tokens, output_tokens) for n in range(count)]


def rereading(num_documents, turns):
    """Each document is asked about again and again, one request at a time."""
    pieces = [
        (Piece(n % num_documents, 20_000), Piece(1000 + n, 20))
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
    "cache capacity: evictions": lambda: simulation(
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
    assert [
        each["time_spent"]["all classes"]["inferred_pct"] for each in (with_engine_times, inferred)
    ] == [0, 100]


def test_a_stall_is_tied_to_the_prefill_on_its_own_backend(tmp_path):
    answers = [job(n / 100, 100, 500) for n in range(4)]
    jobs = [*answers, job(1, 8000, 1), job(1.01, 50, 1), job(2, 50, 1), job(2.01, 6000, 1)]
    stalls = findings_of(tmp_path, simulation(2, routing=IN_TURN).run(jobs))["stalls"]
    assert (stalls["count"], stalls["during_a_prefill"]) == (4, 4)
    found = [
        (s["backend"], s["prefill_request"], s["prefill_tokens"], s["answers_stalled"])
        for s in stalls["worst"]
    ]
    assert found == [("backend-0", "4", 8000, 2), ("backend-1", "7", 6000, 2)]
