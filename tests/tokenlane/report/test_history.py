"""Reports on a day in production: its periods, incidents, files and events."""

import json
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from tests.support.commands import run
from tests.support.lab import config_text
from tests.support.waiting import eventually
from tests.tokenlane.report.runs import NO_BACKEND, TARGETED, in_turn, report
from tokenlane.lab.record_files import write_records
from tokenlane.report import columns
from tracing.records import new_header

START_S = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
QUICK = replace(TARGETED, gaps_us=[], tenant="product")
LATE = replace(QUICK, good=False, ttft_ms=3000, engine_ms={"queue": 2400, "prefill": 300})


def clock(at_s):
    return datetime.fromtimestamp(START_S + at_s, UTC).isoformat()


def seconds(text):
    return datetime.fromisoformat(text).timestamp() - START_S


def served(path, records, start_s=0, **setup):
    write_records(path, new_header("serve", {}, setup, START_S + start_s), records)
    return path


def day(folder, stretches, length=12_000, seed=0):
    """A request every two seconds. A few are late, and those of each stretch are as it says."""
    rng = random.Random(seed)
    records = [LATE if rng.random() < 0.004 else QUICK for _ in range(length)]
    for (start_s, end_s), record in stretches.items():
        records[start_s // 2 : end_s // 2] = [record] * ((end_s - start_s) // 2)
    return served(folder / "run.jsonl", in_turn(records, every_s=2))


@pytest.mark.parametrize("most_detailed", [10**6, 2000])
def test_each_incident_has_its_own_times_and_cause(tmp_path, monkeypatch, most_detailed):
    monkeypatch.setattr(columns, "MAX_DETAILED_RECORDS", most_detailed)
    path = day(tmp_path, {(4000, 4060): NO_BACKEND, (18_000, 18_080): LATE})
    findings = report(path, "--json", "--no-replay")
    assert findings["verdict"]["cause"] != "healthy"
    outage, queue = findings["incidents"]
    assert [seconds(each[end]) for each in (outage, queue) for end in ("start", "end")] == (
        pytest.approx([4000, 4060, 18_000, 18_080], abs=25)
    )
    assert (outage["causes"], queue["causes"]) == (["errors"], ["cache capacity"])
    assert list(queue["tenants"]) == ["product"] and list(queue["classes"]) == ["chat"]


@pytest.mark.parametrize("seed", range(3))
def test_scattered_misses_are_no_incident(tmp_path, seed):
    findings = report(day(tmp_path, {}, seed=seed), "--json", "--no-replay")
    assert (findings["verdict"]["cause"], findings["incidents"]) == ("healthy", [])


def test_a_small_tenants_incident_is_not_hidden_by_the_others(tmp_path):
    records = [QUICK] * 12_000
    records[6000:6600:20] = [replace(LATE, tenant="small")] * 30
    findings = report(
        served(tmp_path / "run.jsonl", in_turn(records, 0.2)), "--json", "--no-replay"
    )
    assert [each["tenants"] for each in findings["incidents"]] == [{"small": 30}]


def test_a_period_is_read_exactly_even_where_the_rest_of_the_file_is_skipped(tmp_path):
    path = day(tmp_path, {(18_000, 18_080): LATE})
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:100], "damaged\n", *lines[100:]]))
    for seed in range(5):
        start_s = 2 * random.Random(seed).randrange(1000, 8000)
        findings = report(
            path, "--since", clock(start_s), "--until", clock(start_s + 600), "--json"
        )
        assert findings["periods"]["steady"]["requests"] == 300 and not findings["torn_lines"]
        assert seconds(findings["start"]) == start_s and not findings["incidents"]
    assert "no request" in run("report", path, "--since", "1h").output.lower()


def test_one_run_is_split_at_a_time(tmp_path):
    path = day(tmp_path, {(1000, 2000): LATE}, length=1000)
    result = run("compare", path, "--split", clock(1000), "--json", "--no-replay")
    good = json.loads(result.stdout)["classes"]["all classes"]["good_pct"]
    assert result.exit_code == 3 and good["base"] > 98 and good["new"] == 0


def test_the_served_path_stands_for_its_rotations_workers_and_restarts(tmp_path):
    for start_s, name in enumerate(["run.jsonl.2", "run.jsonl.1", "run.0.jsonl", "run.1.jsonl.1"]):
        served(tmp_path / name, in_turn([QUICK] * 5), 100 * start_s)
    served(tmp_path / "running.jsonl", in_turn([QUICK] * 5))
    findings = report(tmp_path / "run.jsonl", "--json", "--no-replay")
    assert findings["periods"]["steady"]["requests"] == 20
    assert [seconds(each["at"]) for each in findings["events"]] == [100, 200, 300]


def test_unrelated_runs_are_not_merged(tmp_path):
    for seed in "12":
        run("simulate", "--requests", 20, "--seed", seed, "--records", tmp_path / f"{seed}.jsonl")
    result = run("report", tmp_path / "1.jsonl", tmp_path / "2.jsonl")
    assert result.exit_code and "compare" in result.output


async def test_a_reload_is_marked_and_splits_a_run_whose_backends_go_by_their_address(lab):
    server, path, config = await lab.server(), lab.folder / "run.jsonl", lab.folder / "c.yaml"
    backends, records = [(server, {"name": None})], {"path": str(path)}
    config.write_text(config_text(backends, records=records))
    proxy = await lab.command("--config", config)
    assert f"http://127.0.0.1:{proxy.port}/ui" in proxy.log.read_text()
    replies = [await proxy.ask() for _ in range(3)]
    await proxy.metric_reaches("records_total", 3, result="written")
    config.write_text(config_text(backends, records=records, routing={"policy": "round_robin"}))
    await proxy.metric_reaches("config_reloads_total", 1, result="applied")
    replies += [await proxy.ask() for _ in range(4)]
    await eventually(lambda: path.read_text().count("arrived_s") == 7)

    address = server.url.removeprefix("http://")
    assert not any(address in str(reply.headers) for reply in replies)
    findings = report(path, "--json", "--no-replay")
    assert list(findings["usage"]["backend"]) == [address]
    assert [each["kind"] for each in findings["events"]] == ["reload"]
    halves = json.loads(run("compare", path, "--split", "reload", "--json", "--no-replay").stdout)
    assert [halves[each]["periods"]["steady"]["requests"] for each in ("base", "new")] == [3, 4]


def test_a_period_of_records_is_simulated(tmp_path):
    flags = "--workload", day(tmp_path, {}, 1000), "--since", clock(100), "--until", clock(200)
    assert run("simulate", *flags, "--records", tmp_path / "out.jsonl").exit_code == 0
    assert (tmp_path / "out.jsonl").read_text().count("arrived_s") == 50
