"""Stalls, sessions and usage."""

import csv

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.support.commands import run
from tests.support.simulations import findings_of, job, saved, simulation
from tests.tokenlane.report.runs import NO_BACKEND, TARGETED, in_turn, on, report
from tokenlane.lab.record_files import write_records
from tracing.records import AttemptRecord, LegRecord, StallRecord, new_header
from tracing.timeline import Outcome

IN_TURN = {"policy": "round_robin"}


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


def test_the_stalls_of_one_event_are_one_row_with_the_recorded_cause(tmp_path):
    def stalled(backend, at_ms, gap_ms, cause):
        return replace(TARGETED, attempts=on(backend), stalls=[StallRecord(at_ms, gap_ms, cause)])

    records = [
        *[stalled("a", 1000, 900, "backend")] * 7,
        *(stalled(name, 3000, 500, "proxy") for name in "ab"),
        stalled("b", 1000, 300, "client"),
    ]
    stalls = findings_of(tmp_path, in_turn(records, every_s=0.001))["stalls"]
    rows = [(each["cause"], each["answers_stalled"]) for each in stalls["worst"]]
    assert rows == [("backend", 7), ("proxy", 2), ("client", 1)] and stalls["by_cause"] == dict(
        rows
    )


def test_the_gap_of_a_resumed_stream_is_not_blamed_on_the_backend_that_took_over(tmp_path):
    stall = StallRecord(1000, 900, "resumed")
    resumed = replace(TARGETED, attempts=on("a", "b", failing="a"), stalls=[stall])
    path = tmp_path / "run.jsonl"
    write_records(path, new_header("serve", {}, {}), in_turn([resumed] * 2, every_s=0.001))
    assert report(path, "--json")["stalls"]["by_cause"] == {"resumed": 2}
    assert "a break, after which it was resumed, 2" in report(path)


def test_an_answer_that_waits_in_a_full_cache_was_preempted(tmp_path):
    jobs = [job(n / 100, 100, 600 + 100 * n) for n in range(8)]
    records = simulation(
        1, [Profile(cache_tokens=3000, block_tokens=16)], routing={"policy": "round_robin"}
    ).run(jobs)
    setup, path = {"profiles": [{"cache_tokens": 3000}]}, tmp_path / "run.jsonl"
    write_records(path, new_header("simulate", {}, setup), records)
    worst = report(path, "--json")["stalls"]["worst"]
    assert worst[0]["cause"] == "preempted" and worst[0]["gap_ms"] > 1000
    assert findings_of(tmp_path, records)["stalls"]["worst"][0]["cause"] == "held_back"


def test_sessions_are_set_against_the_caches_and_the_bound_on_waiting(tmp_path):
    def turn(user, number):
        is_starved = (user, number) == (3, 2)
        return replace(
            TARGETED,
            arrived_s=10 * number + user / 10,
            session=f"s{user}",
            prompt_tokens=9899,
            cached_tokens=9000 if number and not is_starved else 0,
            prefix_hashes=[user],
            prefix_tokens=[9000],
            room_wait_ms=30_000 * is_starved,
            good=not is_starved,
        )

    records = [turn(user, number) for number in range(6) for user in range(4)]
    setup = {"num_backends": 2, "profiles": [{"cache_tokens": 102_400}], "sessions_max_wait_s": 30}
    path = tmp_path / "run.jsonl"
    write_records(
        path, new_header("simulate", {}, setup), [*records, replace(TARGETED, session="x")]
    )
    sessions = report(path, "--json", "--no-replay")["sessions"]
    assert (sessions["count"], sessions["turns"], sessions["peak_live"]) == (4, 24, 4)
    assert sessions["users_kept_warm"] == int(0.85 * 204_800 / 10_000)
    assert sessions["cold_turn_pct"] == pytest.approx(100 / 20)
    worst = sessions["worst"][0]
    assert (worst["session"], worst["turns"], worst["room_wait_s"]) == ("s3", 6, 30)
    text = report(path, "--no-replay")
    assert "can keep about 17 such users warm" in text
    assert "`sessions.max_wait_s` (30 s) is being hit" in text


def test_usage_is_summed_by_tenant_model_and_backend(tmp_path):
    chat = replace(TARGETED, tenant="product", model="m", cached_tokens=200)
    batch = replace(chat, tenant="batch")
    legs = [LegRecord("p", 0, 300, stage="prefill"), LegRecord("b", 300, 4600, stage="decode")]
    records = [
        chat,
        replace(chat, attempts=on("c", "a", failing="c"), good=False),
        replace(chat, attempts=[AttemptRecord(0, 0, legs=legs)]),
        replace(batch, tokens_estimated=True, cached_tokens=None),
        replace(NO_BACKEND, tenant="batch", outcome=Outcome.BUSY, error="rate_limited"),
        replace(NO_BACKEND, tenant="batch", outcome=Outcome.CLIENT_ERROR, error="bad_json"),
    ]
    usage = findings_of(tmp_path, records)["usage"]
    rows = {group: {n: list(u.values()) for n, u in each.items()} for group, each in usage.items()}
    assert rows["tenant"] == {
        "product": [3, 0, 0, 3000, 600, 303, 0, pytest.approx(200 / 3)],
        "batch": [3, 0, 1, 1000, 0, 101, 1, 50],
    }
    assert rows["model"]["m"] == [4, 0, 0, 4000, 600, 404, 1, 75]
    assert {name: row[:6] for name, row in rows["backend"].items()} == {
        "a": [3, 0, 0, 3000, 400, 303],
        "(none)": [2, 0, 1, 0, 0, 0],
        "c": [1, 1, 0, 0, 0, 0],
        "p": [1, 0, 0, 1000, 200, 0],
        "b": [1, 0, 0, 0, 0, 101],
    }
    text = report(saved(tmp_path, records))
    assert "batch 3 0 1 ~1,000 ~0 ~101 50.0" in text and "product 3 0 0 3,000 600 303" in text


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+1", "-1", "@x", "\t=1", "007", "1e5", "TRUE", "MAR1", "dec-25"]
    plain = ["équipe", 'a,"b"\nc', "llama-3.1", "marketing"]
    path = saved(tmp_path, [replace(TARGETED, tenant=name) for name in risky + plain])
    report(path, "--csv", sheet := tmp_path / "usage.csv")
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["by"] == "tenant"]
    assert [row["name"] for row in rows] == [f"'{name}" for name in risky] + plain
    assert {(row["prompt_tokens"], row["good_pct"]) for row in rows} == {("1000", "100.00")}
    assert "--csv would overwrite" in run("report", path, "--csv", path).output
