"""A batch is judged by when it ends."""

import json
import re

import pytest

from backends.simulated.profile import Profile
from tests.support.commands import run
from tests.support.simulations import ONE_CLASS, findings_of, job, simulation
from tokenlane.lab.jobs import ended_at_s

FEW_SLOTS = [Profile(max_running=4)]


def test_simulate_and_report_give_one_time_and_no_miss(tmp_path):
    flags = "--workload=rollout", "--requests=96", "--scale=0.1", "--records", tmp_path / "r.jsonl"
    (profile := tmp_path / "slots.yaml").write_text("max_running: 2")
    output = run("simulate", *flags, "--profile", profile).stdout
    took_s = float(re.search(r"all at once.*the batch takes (\S+) s", output, re.S)[1])
    findings = json.loads(run("report", tmp_path / "r.jsonl", "--json").stdout)
    [batch] = findings["batches"]
    assert (batch["requests"], batch["duration_s"]) == (96, pytest.approx(took_s, abs=0.1))
    assert findings["verdict"]["cause"] == "healthy" and not findings["incidents"]
    assert "Batch: 96 requests" in run("report", tmp_path / "r.jsonl").stdout


def test_the_idle_tail_starts_when_a_backend_runs_dry(tmp_path):
    jobs = [job(0, 20, 300 if n % 2 else 10, streamed=False) for n in range(40)]
    records = simulation(2, FEW_SLOTS, routing={"policy": "round_robin"}).run(jobs)
    [batch] = findings_of(tmp_path, records)["batches"]
    short_s, long_s = (max(map(ended_at_s, records[first::2])) for first in (0, 1))
    assert batch["idle_tail_s"] == pytest.approx(long_s - short_s)
    assert batch["idle_pct"] == pytest.approx(50 * (1 - short_s / long_s))


def test_chat_beside_a_batch_is_still_judged(tmp_path):
    jobs = [job(5, 20, 200, streamed=False) for _ in range(80)]
    jobs += [job(n / 2, 20, 10) for n in range(60)]
    findings = findings_of(tmp_path, simulation(1, FEW_SLOTS).run(jobs))
    assert len(findings["batches"]) == 1 and findings["verdict"]["cause"] != "healthy"
    assert findings["periods"]["steady"]["requests"] <= 60


def test_an_overload_of_unstreamed_requests_is_no_batch(tmp_path):
    jobs = [job(n / 6, 20, 200, streamed=False) for n in range(150)]
    findings = findings_of(tmp_path, simulation(1, FEW_SLOTS).run(jobs))
    assert not findings["batches"] and findings["verdict"]["cause"] != "healthy"


def test_a_burst_whose_class_sets_targets_is_held_to_them(tmp_path):
    (config := tmp_path / "config.yaml").write_text(json.dumps({"classes": ONE_CLASS}))
    flags = "--workload=rollout", "--requests=48", "--scale=0.1", "--config", config
    run("simulate", *flags, "--records", tmp_path / "r.jsonl")
    assert not json.loads(run("report", tmp_path / "r.jsonl", "--json").stdout)["batches"]
