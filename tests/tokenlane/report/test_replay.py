"""Verdicts that remove each suspect from a replay."""

import json
import os
import re
import shlex

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from benchmarks.simulated.diagnosis import score
from benchmarks.simulated.faults import Run, planted
from tests.support.commands import run
from tests.tokenlane.report.runs import causes_in, report
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader, write_records
from tokenlane.lab.workload import Workload
from tokenlane.report.replay import sample
from tokenlane.report.replay.scenario import ReplayServer, Scenario

CHAT = Workload("chat", 80, rate=8, scale=0.5)
FAST = [{"name": "chat", "ttft_ms": 300, "tpot_ms": 50}]


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    """Forking costs more than these small replays do."""
    monkeypatch.setattr(os, "cpu_count", lambda: 1)


def fleet(size, **config):
    return Scenario(config, tuple(ReplayServer(f"backend-{n}", Profile()) for n in range(size)))


def recorded(folder, workload, scenario, *changes):
    path = folder / "a run.jsonl"
    Run(workload, scenario.changed(changes), has_engine_times=False).write(path)
    return path


def rewritten(path, change_setup=None, change_record=None):
    records = list(reader := RecordReader([path]))
    header = replace(reader.headers[0], setup=reader.headers[0].setup | (change_setup or {}))
    write_records(path, header, map(change_record or (lambda record: record), records))
    return path


def good_pct_by(step):
    """Runs the step's command as it is printed."""
    program, *arguments = shlex.split(step["command"])
    result = run(*arguments, "--json")
    assert program == "tokenlane" and result.exit_code == 0, result.output
    return json.loads(result.stdout)["changed"]["all classes"]["good_pct"]


def test_an_overloaded_fleet_is_told_how_many_backends_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    flags = "--requests=150", "--rate=20", "--backends=2"
    run("simulate", *flags, "--records", path := tmp_path / "run.jsonl")
    findings = report(path, "--json")
    verdict, worst = findings["verdict"], findings["stalls"]["worst"]
    assert (causes_in(verdict), verdict["basis"]) == (["not enough backends"], "replay")
    good_pcts = {
        each["changes"][0]: each["good_pct"]
        for each in verdict["replay"]["trials"]
        if len(each["changes"]) == 1
    }
    count = int(re.fullmatch(r"Run (\d+) backends in place of 2.", verdict["try_next"])[1])
    assert good_pcts[f"backends={count}"] >= 99 and count > 4
    assert good_pcts["token_budget=1024"] < 30
    assert {each["cause"] for each in worst} <= {"prefill", "preempted"}


def test_splitting_does_not_pay_when_prompts_wait_for_the_prefill_pool(tmp_path):
    changes = "prefill_backends=1", "disaggregation.mode=always"
    path = recorded(tmp_path, Workload("documents", 40, rate=3), fleet(4), *changes)
    text = report(path)
    assert "Verdict: pool imbalance" in text and "Splitting did not pay: a replay has" in text
    assert "Splitting did not pay" in report(path, "--no-replay")


def test_a_pool_counts_the_backends_that_were_never_chosen(tmp_path):
    changes = "prefill_backends=2", "disaggregation.mode=always"
    path = recorded(tmp_path, Workload("chat", 4, rate=0.01), fleet(5), *changes)
    findings = report(path, "--json")
    assert len(findings["usage"]["backend"]) < 5
    assert (findings["pools"]["prefill_backends"], findings["pools"]["decode_backends"]) == (2, 3)


@pytest.mark.parametrize("has_profile", [True, False])
def test_a_slow_backend_is_named_although_routing_steers_around_it(tmp_path, has_profile):
    scenario = fleet(4).with_each(lambda s: s.slowed(2) if s.name == "backend-1" else s)
    path = recorded(tmp_path, CHAT, scenario)
    if not has_profile:  # as when the proxy has not learnt that it is slow
        rewritten(path, {"profiles": [{"step_ms": 6}]})
    verdict = report(path, "--json")["verdict"]
    assert (verdict["cause"], causes_in(verdict)) == ("healthy", ["one slow backend"])
    assert verdict["causes"][0]["step"]["changes"] == ["replace=backend-1"]


def test_two_limits_that_hide_each_other_are_both_named(tmp_path):
    limit = "admission=[{policy: concurrency, limit: 4}]"
    path = recorded(tmp_path, CHAT, fleet(2, classes=FAST), limit, "max_running=2")
    verdict = report(path, "--json")["verdict"]
    assert sorted(causes_in(verdict)) == ["engine slots", "queueing"]
    step = verdict["causes"][0]["step"]
    assert good_pct_by(step) == step["good_pct"] > verdict["replay"]["good_pct"] + 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [("max_running=2", "engine slots"), ("cache_tokens=4096", "cache capacity")],
)
def test_slots_are_told_from_kv_room(tmp_path, change, cause):
    workload = Workload("long_answers", 40, rate=4, scale=0.4)
    path = recorded(tmp_path, workload, fleet(1, classes=FAST), change)
    assert causes_in(report(path, "--json")["verdict"]) == [cause]


def test_sessions_that_outgrow_the_caches_are_named_with_the_users_that_fit(tmp_path):
    (profile := tmp_path / "small.yaml").write_text("{cache_tokens: 30000, prefill_token_us: 70}")
    flags = "--users=12", "--scale=0.1", "--duration-s=40", "--warm-up-s=4", "--max-pause-s=3"
    path = tmp_path / "run.jsonl"
    run("simulate", *flags, "--backends=1", "--profile", profile, "--records", path)
    findings = report(path, "--json")
    verdict, sessions = findings["verdict"], findings["sessions"]
    assert (verdict["cause"], verdict["basis"]) == ("sessions outgrow the caches", "replay")
    assert 2 <= sessions["users_kept_warm"] < sessions["peak_live"]
    assert sessions["cold_turn_pct"] > 10 and sessions["max_wait_s"] == 120


def test_a_replay_that_does_not_reproduce_the_run_is_not_believed(tmp_path):
    path = recorded(tmp_path, CHAT, fleet(2, classes=FAST), "max_running=2")
    verdict = report(rewritten(path, {"profiles": [{"step_ms": 6}]}), "--json")["verdict"]
    assert verdict["basis"] == "evidence" and "does not reproduce" in verdict["basis_in_words"]
    assert verdict["cause"] == "engine slots" and verdict["replay"] is None
    assert "These replays are only a guess" in report(path, "--try=max_running=2x")

    (profile := tmp_path / "measured.yaml").write_text("max_running: 2")
    verdict = report(path, "--json", "--profile", profile)["verdict"]
    assert verdict["basis"] == "replay" and good_pct_by(verdict["causes"][0]["step"]) > 90


def test_a_wait_that_was_learnt_as_a_cost_of_prefill_is_not_taken_for_one(tmp_path):
    path = recorded(tmp_path, CHAT, fleet(1, classes=FAST), "max_running=2")
    learnt = {"step_ms": 6, "max_running": 2, "prefill_token_us": 9000, "attention_pair_ns": 400}
    verdict = report(rewritten(path, {"profiles": [learnt]}), "--json")["verdict"]
    assert (verdict["cause"], verdict["basis"]) == ("engine slots", "replay")


def test_a_recorded_plugin_is_never_run(tmp_path):
    path = recorded(tmp_path, CHAT, fleet(2, classes=FAST), "max_running=2")
    rewritten(path, {"config": {"routing": {"policy": "./mine.py:Mine"}}})
    assert "do not hold the policy `./mine.py:Mine` (give it with `--config`)" in report(path)
    (config := tmp_path / "mine.yaml").write_text(json.dumps({"classes": FAST}))
    assert report(path, "--json", "--config", config)["verdict"]["basis"] == "replay"


def test_a_file_named_in_the_given_config_is_found_beside_it(tmp_path):
    path = recorded(tmp_path, CHAT, fleet(2, classes=FAST), "max_running=2")
    (tmp_path / "key").write_text("secret")
    sections = {"classes": FAST, "admin": {"key": "${file:key}"}}
    (config := tmp_path / "mine.yaml").write_text(json.dumps(sections))
    assert "Replay with backends=3" in report(path, "--config", config, "--try", "backends=3")


def test_no_variable_in_a_recorded_config_is_filled_in(monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    scenario = Scenario({}, (ReplayServer("a", Profile(), labels={"zone": "${SECRET}"}),))
    assert scenario.setup().config.backends[0].labels == {"zone": "${SECRET}"}


def test_a_long_run_is_replayed_where_its_misses_begin(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MIN_REQUESTS", 60)
    monkeypatch.setattr(sample, "_REQUESTS_PER_BACKEND", 1)
    scenario = fleet(1, classes=FAST).changed(["max_running=3"])
    quiet, burst = (
        Run(Workload("chat", size, rate=rate, scale=0.2, seed=size), scenario, True).records()
        for size, rate in ((150, 0.5), (40, 40))
    )
    path = recorded(tmp_path, Workload("chat", 1), scenario)
    list(reader := RecordReader([path]))
    late = [replace(each, arrived_s=each.arrived_s + 400) for each in burst]
    write_records(path, reader.headers[0], [*late, *quiet])
    verdict = report(path, "--json")["verdict"]
    assert (verdict["cause"], verdict["replay"]["requests"]) == ("engine slots", 45)
    assert "a stretch of the run" in verdict["basis_in_words"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("backends", "a change is KEY=VALUE"),
        ("backends=0", "from 1 to"),
        ("prefill_backends=2", "from 0 to 1"),
        ("replace=gpu-9", "the backends are backend-0, backend-1"),
        ("cache_tokens=lots", "a factor such as 2x"),
        ("step_ms=nan", "a factor such as 2x"),
        ("step_ms=-1", "step_ms"),
        ("routing=fastest", "fastest"),
        ("classes.batch.ttft_ms=1", "batch is not among chat"),
        ("classes.chat.name.first=1", "has no keys"),
        ("cache_token=2x", "cache_token"),
    ],
)
def test_a_change_that_cannot_be_made_is_explained(change, complaint):
    with pytest.raises(LabError, match=f"--try {change}: .*{complaint}"):
        fleet(2, classes=FAST).changed([change])


def test_more_backends_keep_the_pools_in_proportion_and_copy_no_fault():
    scenario = fleet(4).with_each(lambda s: s.slowed(3) if s.name == "backend-0" else s)
    grown = scenario.changed(["prefill_backends=1", "backends=8"])
    assert grown.num_prefill == 2
    assert sorted(server.profile.step_ms for server in grown.servers) == [6] * 7 + [18]


@pytest.mark.parametrize(("seed", "num_faults"), [(1, 1), (3, 2)])
def test_a_sample_of_the_fault_generator(seed, num_faults):
    result = score(planted(seed, num_faults, num_requests=80))
    assert result.leads and result.helps, result.line


def test_a_slow_link_is_not_also_blamed_on_the_size_of_the_fleet(tmp_path):
    (tmp_path / "c.yaml").write_text("disaggregation: {mode: always}")
    (tmp_path / "slow.yaml").write_text("link_gb_per_s: 1")
    files = "--config", tmp_path / "c.yaml", "--profile", tmp_path / "slow.yaml"
    load = "--prefill-backends", 2, "--rate", 8, "--requests", 200
    run("simulate", *files, *load, "--records", tmp_path / "r.jsonl")
    verdict = report(tmp_path / "r.slo-2P2D-always.jsonl", "--json")["verdict"]
    assert causes_in(verdict) == ["slow transfer"]
