"""Users who play sessions, and the files that sessions come from."""

import gzip
import json
import re
from itertools import pairwise, takewhile
from operator import eq

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.simulated.profile import Profile
from tests.support.commands import run, run_apart
from tests.support.simulations import saved, simulation
from tokenlane.lab.closed_loop import ClosedLoop, Users
from tokenlane.lab.jobs import LabError
from tokenlane.lab.search import MAX_USERS, most_users
from tokenlane.lab.session_files import read_sessions
from tokenlane.lab.sessions import SessionSet, Turn
from tokenlane.lab.summary import ClosedLoopSummary

SESSION = (Turn(0, 3000, 0, 10), Turn(2, 4000, 2900, 10), Turn(500, 5000, 4000, 10))
BRIEF = ("--scale=0.05", "--duration-s=90", "--warm-up-s=20", "--max-pause-s=5")


class Watched(ClosedLoop):
    def start(self, send):
        self.sent = []
        super().start(lambda job, on_end: (self.sent.append(job), send(job, on_end)))


def played(sessions, count=1, on=None, **options):
    users = Users(count, **{"duration_s": 60, "warm_up_s": 8, "max_pause_s": 5} | options)
    closed_loop = Watched(users, SessionSet(sessions, shared_tokens=1000))
    return closed_loop, (on or simulation(1)).play(closed_loop)


def shared_tokens(first, second):
    one, other = first.text(), second.text()
    return sum(1 for _ in takewhile(bool, map(eq, one, other))) // 4


def test_a_user_sends_each_turn_after_the_last_and_its_capped_pause():
    closed_loop, records = played([SESSION])
    turns = [
        (job, r) for job, r in zip(closed_loop.sent, records, strict=True) if job.session == "u0-1"
    ]
    assert [job.prompt_tokens for job, _ in turns] == [3000, 4000, 5000]
    assert [shared_tokens(a, b) for (a, _), (b, _) in pairwise(turns)] == [2900, 4000]
    pauses_s = [b.arrived_s - a.arrived_s - a.ended_ms / 1000 for (_, a), (_, b) in pairwise(turns)]
    assert pauses_s == pytest.approx([2, 5], abs=1e-4)
    assert shared_tokens(closed_loop.sent[0], turns[0][0]) == 1000
    assert [len(each["content"]) for each in turns[0][0].messages()] == [4000, 8000]
    assert records[-1].arrived_s < 60


def test_users_join_one_by_one_and_midway_with_chats_beside_them():
    closed_loop, _ = played([SESSION], count=8, is_anonymous=True, chat_rate=0.5, duration_s=20)
    assert [job.at_s for job in closed_loop.sent[:8]] == [user / 2 for user in range(8)]
    assert len({job.prompt_tokens for job in closed_loop.sent[:8]}) > 1
    assert not any(job.session for job in closed_loop.sent)
    summary = ClosedLoopSummary.of(closed_loop)
    assert summary.turns_per_s == sum(8 < turn.ended_s <= 20 for turn in closed_loop.turns) / 12
    assert summary.chat_good_pct == 100 and 3 < len(closed_loop.chats) < 20


def test_a_refused_turn_is_sent_again_and_judged_from_its_first_try():
    limits = {"admission": [{"policy": "concurrency", "limit": 1}], "queue": {"max_wait_s": 0.1}}
    closed_loop, records = played(
        [(Turn(1, 1100, 0, 400),)], 2, simulation(1, **limits), warm_up_s=0
    )
    retried = [t for t in closed_loop.turns if t.is_served and t.first_sent_s < t.record.arrived_s]
    assert retried and all(t.record.good and t.wait_s > 1.1 for t in retried)
    assert not all(turn.as_judged().good for turn in retried)
    assert ClosedLoopSummary.of(closed_loop).unserved == sum(
        record.status != 200 for record in records
    )


def test_a_session_ends_at_a_prompt_that_is_too_long():
    closed_loop, _ = played([SESSION], on=simulation(1, [Profile(cache_tokens=3500)]))
    assert [job.prompt_tokens for job in closed_loop.sent if job.session == "u0-1"] == [3000, 4000]
    assert closed_loop.num_retries == 0


def request(t, hash_ids, **fields):
    return {
        "t": t,
        "type": "s",
        "in": 640 * len(hash_ids) + 5,
        "out": 9,
        "hash_ids": hash_ids,
    } | fields


SUBAGENT = {"t": 4, "type": "subagent", "duration_ms": 9000, "requests": [request(0, [7, 8])]}
TRACE = {
    "block_size": 640,
    "requests": [
        request(0, [1, 2, 3], api_time=1),
        request(3, [9]),
        SUBAGENT,
        SUBAGENT,
        request(20, [1, 2, 3, 4], think_time=12),
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_kv_cache_tester_trace_keeps_its_side_requests_and_subagents(tmp_path, indent):
    (tmp_path / "trace_1.json").write_text("\ufeff" + json.dumps(TRACE, indent=indent))
    [session] = read_sessions(tmp_path).sessions
    helper = (Turn(0, 1285, 0, 9),)
    last = Turn(3, 2565, 1920, 9, turns_back=2, subagents=(helper, helper))
    assert session == (Turn(0, 1925, 0, 9), Turn(2, 645, 0, 9), last)

    closed_loop, _ = played([session], duration_s=20)
    first, _, one, other, third = [
        job for job in closed_loop.sent if job.session.startswith("u0-1")
    ]
    assert one.at_s == other.at_s < third.at_s - 3
    assert len({first.session, one.session, other.session}) == 3
    assert shared_tokens(first, third) == 1920


def test_the_compact_form_has_a_session_a_line(tmp_path):
    line = json.dumps({"id": "a", "turns": [turn[:4] for turn in SESSION]})
    (path := tmp_path / "s.jsonl.gz").write_bytes(gzip.compress(f"{line}\r\n\r\n{line}".encode()))
    assert read_sessions(path).sessions == [SESSION, SESSION]
    path.write_bytes(gzip.compress(f"{line}\n{line.replace('4000', '-1')}".encode()))
    with pytest.raises(LabError, match=r"line 2 is not a session: .*turns\[1\]"):
        read_sessions(path)


def test_records_give_back_the_sessions_that_were_played(tmp_path):
    _, records = played([SESSION], count=3, is_anonymous=True)
    found = read_sessions(saved(tmp_path, records))
    whole = [session for session in found.sessions if len(session) == 3]
    assert found.shared_tokens == 1000 and len(whole) > 15
    for session in whole:
        assert [turn.prompt_tokens for turn in session] == [3000, 4000, 5000]
        assert [turn.pause_s for turn in session] == pytest.approx([0, 2, 5], abs=1e-4)
        assert 2400 < session[1].kept_tokens <= 2900 and session[2].kept_tokens == 4000


def test_simulate_finds_how_many_users_a_fleet_can_serve(tmp_path):
    (profile := tmp_path / "p.yaml").write_text("{cache_tokens: 16000, prefill_token_us: 900}")
    flags = ("simulate", *BRIEF, "--backends=1", "--profile", profile, "--routing=prefix_load")
    count = int(re.search(r"with up to (\d+) users", run(*flags, "--find-users=80").output)[1])
    output = run(*flags, "--users", count, "--users", count + 1).output
    enough, too_many = map(float, re.findall(r"x\d+ +\d+ +[\d.]+ +([\d.]+)", output))
    assert enough >= 80 > too_many


@given(st.integers(0, 6000), st.integers(1, 500))
def test_the_search_for_users_finds_the_threshold(limit, start):
    assert min(limit / 1.03, MAX_USERS) <= most_users(lambda count: count <= limit, start) <= limit


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload=coding_agent", "with --users"),
        ("--users=2 --workload=chat", "--users needs coding_agent, a file or a folder"),
        ("--users=2 --rate=3", "their own pace"),
        ("--users=2 --duration-s=60", "longer than --warm-up-s"),
        ("--chat-rate=2", "need --users"),
        (f"--users=2 --workload={__file__}", "neither sessions nor records"),
    ],
)
def test_a_mistake_is_named(flags, message):
    result = run("simulate", *flags.split())
    assert result.exit_code == 1 and message in result.output


async def test_bench_plays_sessions_and_names_them(lab):
    server = await lab.server()
    flags = ["--users=3", "--scale=0.01", "--duration-s=1.5", "--warm-up-s=0", "--max-pause-s=0.1"]
    status, output = await run_apart("bench", server.url, *flags, "--salt=7")
    assert status == 0 and "turns/s" in output
    names = {call.headers["x-session-id"] for call in server.calls}
    assert names >= {"u0-0-7", "u1-0-7", "u2-0-7"}
