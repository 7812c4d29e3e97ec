"""Records, replayed on the fleet and the config that served them."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from backends.simulated.learnt_profile import backend_record
from backends.simulated.profile import Profile
from proxy.config.recorded import recorded_config, without_secrets
from proxy.config.setup import Source
from tests.support.commands import run, run_apart
from tests.support.simulations import backend_of, job, saved, simulation
from tests.support.waiting import eventually
from tests.support.wire import chat, text
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader, jobs_of, write_records
from tokenlane.lab.replay import Replay
from tokenlane.lab.summary import summarise
from tokenlane.lab.workload import Workload
from tracing.record_log import FleetSnapshots
from tracing.records import BackendRecord, new_header

ROOT = Path(__file__).parents[3]
SLOW = Profile(request_ms=20, step_ms=15, prefill_token_us=70, answer_us=200, cache_tokens=150_000)


def title(output):
    return " ".join(output.partition("policy")[0].split())


def rows_of(output):
    return [row.split() for row in re.findall(r"all classes +(.*)", output)]


def test_a_simulation_names_its_hardware_and_its_records_replay_on_it(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "{classes: [{name: a, ttft_ms: 900}], admission: [{policy: concurrency, limit: 5}],"
        " routing: {policy: round_robin}, tenants: [{name: t, keys: [secret]}]}"
    )
    profile, out = ROOT / "configs/profiles/half_speed.yaml", tmp_path / "run.jsonl"
    flags = ("--workload=documents", "--requests=40", "--backends=3", "--config", config)
    assert "Hardware: the default profile, an H100" in run("simulate", *flags).output
    first = run("simulate", *flags, "--profile", profile, "--records", out).output
    assert f"Hardware: {profile}" in first and "secret" not in out.read_text()

    again = run("simulate", "--workload", out).output
    assert "on 3 servers" in title(again) and "round_robin" in again and "12 ms a step" in again
    recorded, replayed = rows_of(again)
    assert [recorded] == rows_of(first) and replayed[:4] == recorded[:4]
    assert "on 5 servers" in title(run("simulate", "--workload", out, "--backends=5").output)


def test_the_records_of_the_first_release_replay_on_a_guess():
    path = ROOT / "tests/fixtures/records_v1.jsonl"
    fleet = Replay.find(path).fleet
    assert fleet.is_guess and {each.role for each in fleet.backends} == {"prefill", "decode"}
    output = run("simulate", "--workload", path).output
    assert (
        "Hardware: a guess" in output and "on 2 servers" in title(output) and "recorded" in output
    )


def test_what_the_scheduler_learnt_gives_the_same_figures_again(tmp_path):
    live = simulation(2, [SLOW])
    records = live.run(Workload("mix", 150, rate=1.5, scale=0.5).jobs())
    records[-1].fleet = [backend_record(backend) for backend in live.servers]
    fleet = Replay.find(saved(tmp_path, records)).fleet
    assert not fleet.is_guess and fleet.profiles[0].cache_tokens == SLOW.max_model_len
    assert fleet.profiles[0].request_ms == pytest.approx(20, rel=0.25)
    was = summarise(records)
    now = summarise(simulation(2, fleet.profiles).run(jobs_of(records)))
    assert now.ttft_p50_ms == pytest.approx(was.ttft_p50_ms, rel=0.15)
    assert now.tpot_p50_ms == pytest.approx(was.tpot_p50_ms, rel=0.15)


def test_prompts_of_about_one_block_are_cached_in_a_replay_as_they_were(tmp_path):
    live = simulation(1)
    records = live.run(Workload("chat", 100, rate=20, scale=0.1).jobs())
    records[-1].fleet = [backend_record(backend) for backend in live.servers]
    fleet = Replay.find(saved(tmp_path, records)).fleet
    replayed = simulation(1, fleet.profiles).run(jobs_of(records))
    assert summarise(replayed).cached_pct == pytest.approx(summarise(records).cached_pct, abs=3)


def test_records_with_a_name_that_ends_in_gz_are_compressed(tmp_path):
    run("simulate", "--requests", "5", "--records", path := tmp_path / "run.jsonl.gz")
    assert len(list(RecordReader([path]))) == 5


def test_the_fleet_is_the_one_that_served_most_with_its_mean_costs(tmp_path):
    records = simulation(1).run([job(n, 100, 2) for n in range(10)])
    for index, names, step_ms in [(1, "ab", 10), (7, "ab", 20), (9, "c", 90)]:
        profile = {"step_ms": step_ms, "cache_tokens": 1000 * index, "from_the_future": 1}
        records[index].fleet = [BackendRecord(name, profile=profile) for name in names]
    fleet = Replay.find(saved(tmp_path, records)).fleet
    assert [each.name for each in fleet.backends] == ["a", "b"]
    assert (fleet.profiles[0].step_ms, fleet.profiles[0].cache_tokens) == (17.5, 7000)
    assert fleet.backends[0].known == {"step_ms", "cache_tokens", "block_tokens"}


def test_a_request_is_replayed_on_a_backend_that_served_its_model(tmp_path):
    records = simulation(1).run([job(n / 9, 100, 20, model="ab"[n > 1]) for n in range(10)])
    records[-1].fleet = [BackendRecord(name, models=[name]) for name in "ab"]
    run("simulate", "--workload", saved(tmp_path, records), "--records", out := tmp_path / "r")
    assert list(map(backend_of, RecordReader([out]))) == ["backend-0"] * 2 + ["backend-1"] * 8


def test_snapshots_thin_out_to_two_a_minute():
    snapshots = FleetSnapshots(lambda: [BackendRecord("a")])
    taken = [n for n in range(1, 100_001) if snapshots.for_next_record(now=n / 100)]
    assert taken[:4] == [1, 2, 3, 4] and sum(n > 40_000 for n in taken) == 20


def test_a_turn_waits_again_for_the_one_before_it():
    records = simulation(1).run([job(0, 100, 100), job(0.1, 100, 100), job(5, 100, 100)])
    records = [replace(record, session="s") for record in records]
    assert [each.follows for each in jobs_of(records)] == [None, None, 1]
    assert jobs_of(records)[2].at_s == pytest.approx(4.9 - records[1].ended_ms / 1000)
    assert [each.at_s for each in jobs_of(records, is_closed_loop=False)] == [0, 0.1, 5]


def test_a_plugin_is_recorded_without_options_and_never_run_from_records(tmp_path):
    (plugin := tmp_path / "p.py").write_text("raise SystemExit")
    config = {"routing": {"policy": f"{plugin}:P", "token": "secret"}, "admin": {"key": "secret"}}
    assert "secret" not in json.dumps(without_secrets(config))
    records = simulation(1).run([job(0, 100, 2)])
    write_records(out := tmp_path / "r.jsonl", new_header("serve", {}, {"config": config}), records)
    result = run("simulate", "--workload", out)
    assert result.exit_code == 0 and f"without {plugin}:P" in result.output


def test_records_cannot_make_a_replay_read_a_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "secret")
    records = simulation(1).run([job(0, 100, 2)])
    records[0].fleet = [BackendRecord("a", labels={"zone": "${PRIVATE}"})]
    run("simulate", "--workload", saved(tmp_path, records), "--records", out := tmp_path / "r")
    assert json.loads(out.read_text().splitlines()[0])["setup"]["labels"] == [
        {"zone": "${PRIVATE}"}
    ]


@pytest.mark.parametrize(
    ("command", "setup", "message"),
    [
        (["report"], {"profiles": [1]}, "the fleet in the records' header is damaged"),
        (["report"], {"config": {"admission": [1]}}, "the config in the records' header is"),
        (["simulate", "--workload"], {"classes": 3}, "give --config: classes: expected a list"),
    ],
)
def test_a_damaged_header_is_named(tmp_path, command, setup, message):
    records = simulation(1).run([job(0, 100, 2)])
    write_records(path := tmp_path / "r.jsonl", new_header("simulate", {}, setup), records)
    result = run(*command, path)
    assert result.exit_code == 1 and message in result.output


async def test_a_replay_names_the_torn_line_that_it_leaves_out(lab):
    server = await lab.server()
    path = saved(lab.folder, simulation(1).run([job(n / 100, 100, 2) for n in range(3)]))
    path.write_bytes(path.read_bytes()[:-20])
    _, benched = await run_apart("bench", server.url, "--workload", path)
    for output in run("simulate", "--workload", path).output, benched:
        assert "2 requests" in output and f"left out: {path}, line 4" in output


async def test_a_replay_does_not_overwrite_its_own_records(lab):
    server, path = await lab.server(), saved(lab.folder, simulation(1).run([job(0, 100, 2)]))
    before = path.read_bytes()
    for command in ["simulate"], ["bench", server.url, "--timeout-s=1"]:
        result = run(*command, "--workload", path, "--records", path)
        assert "--records would overwrite" in result.output and path.read_bytes() == before


def test_records_that_cannot_be_written_after_the_run_give_a_plain_error(tmp_path):
    with pytest.raises(LabError, match="cannot be written: Is a directory"):
        write_records(tmp_path, new_header("simulate", {}, {}), [])


def test_a_recorded_config_schedules_as_the_config_did():
    source = Source(ROOT / "configs/tokenlane.yaml")
    setup = source.load(source.read())
    config = without_secrets(msgspec.to_builtins(setup.config))
    tree, left_out = recorded_config(setup.described | {"config": config})
    again = Source().load(json.dumps(tree).encode(), needs_backends=False).rules
    assert not left_out and again.classes == setup.rules.classes
    assert (again.admission, again.limits) == (setup.rules.admission, setup.rules.limits)


@pytest.mark.parametrize(("max_running", "learnt"), [(3, 3), (1024, None)])
def test_slots_are_learnt_only_where_they_hold_requests_back(max_running, learnt):
    live = simulation(1, [Profile(max_running=max_running)], routing={"policy": "round_robin"})
    live.run(Workload("documents", 60, rate=4).jobs())
    [backend] = live.servers
    assert backend_record(backend).profile.get("max_running") == learnt


async def test_the_proxy_shows_and_records_what_it_has_learnt(lab):
    engine = await lab.started("engine", "--simulate")
    proxy = await lab.proxy([engine], records={"path": "run.jsonl"})
    for number in range(20):
        await proxy.ask(chat(text(2000, number), model="simulated", max_tokens=8))
    await eventually(lambda: proxy.service.recorder.record_counts["written"] == 20)
    [shown] = (await proxy.get("/admin/status")).json["backends"]
    fleet = Replay.find(lab.folder / "run.jsonl").fleet
    assert not fleet.is_guess and fleet.backends[0].name == shown["name"]
    assert msgspec.convert(shown["profile"], Profile).cache_tokens == Profile().max_model_len
    assert "that the proxy learnt" in run("simulate", "--workload", lab.folder / "run.jsonl").output
