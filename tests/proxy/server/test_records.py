"""The records that `serve` writes, and their replay."""

import resource
from collections import Counter

import pytest

from tests.support.commands import run
from tests.support.lab import config_text
from tests.support.waiting import eventually
from tests.support.wire import chat, text
from tokenlane.lab.jobs import Job, LabError
from tokenlane.lab.record_files import RecordReader
from tokenlane.lab.workload import Workload
from tracing.figures import record_of
from tracing.record_file import files_of
from tracing.record_log import RecordLog
from tracing.records import new_header
from tracing.settings import RecordSettings

SECRET = "the-launch-code " * 200


async def recorded(lab, bodies, **settings):
    proxy = await lab.proxy([await lab.server()], records={"path": "run.jsonl", **settings})
    for body in bodies:
        await proxy.ask(body)
    await eventually(lambda: proxy.service.recorder.record_counts["written"] == len(bodies))
    return lab.folder / "run.jsonl"


async def test_records_hold_no_text_yet_replay_with_their_shared_prefixes(lab):
    bodies = [chat(SECRET), chat(text(3000, 1)), chat(SECRET, "ok", "more"), chat(model="absent")]
    path = await recorded(lab, bodies)
    assert "launch" not in path.read_text() and " lane" not in path.read_text()
    records = list(RecordReader([path]))
    assert [record.status for record in records] == [200, 200, 200, 404]
    assert len(records[0].gaps_us) == 2 and records[0].attempts[0].legs[0].backend == "a"

    first, other, second = Workload(str(path)).jobs()
    assert first.at_s == 0 < other.at_s and first.output_tokens == 3
    assert second.follows == 0 < second.at_s  # a later turn counts from the end of the one before
    assert first.prompt_tokens == records[0].prompt_tokens
    assert first.text()[:2900] == second.text()[:2900] and first.text()[:40] != other.text()[:40]
    assert "all classes" in run("simulate", "--workload", path).output
    assert "Recorded by `serve`" in run("report", path).output


async def test_a_swapped_policy_is_written_in_a_new_header(lab):
    servers, records = [await lab.server()], {"path": "run.jsonl"}
    proxy = await lab.proxy(servers, records=records)
    for count, policy in enumerate(["slo", "slo", "round_robin"], 1):
        proxy.apply(servers, records=records, routing={"policy": policy})
        await proxy.ask()
        await proxy.metric_reaches("records_total", count, result="written")
    reader = RecordReader([lab.folder / "run.jsonl"])
    assert len(list(reader)) == 3
    assert [header.setup["routing"] for header in reader.headers] == ["slo", "round_robin"]


async def test_rotation_keeps_the_newest_records_within_the_total_size(lab):
    path = await recorded(lab, [chat()] * 40, max_files=3, max_file_mb=0.005)
    files = files_of(path)[::-1]
    assert [file.name for file in files] == ["run.jsonl.2", "run.jsonl.1", path.name]
    assert sum(file.stat().st_size for file in files) <= 3 * 0.005 * 2**20
    assert all(list(RecordReader([file])) for file in files)
    times = [record.arrived_s for record in RecordReader(files)]
    assert times == sorted(times) and 5 < len(times) < 40


def new_log(path, counts):
    settings, header = RecordSettings(str(path), max_files=2), new_header("serve", {}, {}, 1.0)
    return RecordLog(settings, header, counts, secret=1, take_fleet=list)


def put(log, number):
    timeline = Job(0, (), 1).timeline(number, 0.0)
    log.put(record_of(timeline), timeline.prefix, 0.0)


def ids_in(paths):
    return sorted(int(record.id) for record in RecordReader(paths))


def test_starts_delete_nothing_and_a_burst_is_written_whole(tmp_path):
    path, counts = tmp_path / "run.jsonl", Counter()
    for start in range(12):
        log = new_log(path, counts)
        for number in range(start, 30_000 if start == 11 else start + 1):
            put(log, number)
        log.close()
    assert ids_in(files_of(path)) == list(range(30_000)) and counts == {"written": 30_000}
    assert ids_in([tmp_path / "run.jsonl.1"]) == [10]


async def test_two_processes_on_one_path_keep_to_their_own_files(tmp_path):
    path, counts = tmp_path / "run.jsonl", Counter()
    logs = [new_log(path, counts) for _ in range(2)]
    for number in range(20):
        put(logs[number % 2], number)
        await eventually(lambda: counts["written"] == number + 1)  # noqa: B023
    for log in logs:
        log.close()
    by_file = [ids_in([file]) for file in files_of(path)]
    assert by_file == [list(range(1, 20, 2)), list(range(0, 20, 2))]


async def test_a_short_write_leaves_no_half_line(lab):
    server, path = await lab.server(), lab.folder / "run.jsonl"
    front = await lab.command("--backend", server.url, "--records", path)

    async def send(result, count, max_bytes=resource.RLIM_INFINITY):
        limits = max_bytes, resource.RLIM_INFINITY
        resource.prlimit(front.process.pid, resource.RLIMIT_FSIZE, limits)
        await front.ask()
        await front.metric_reaches("records_total", count, result=result)

    await send("written", 1)
    await send("failed", 1, path.stat().st_size + 100)
    await send("written", 2)
    reader = RecordReader([path])
    assert len(list(reader)) == 2 and not reader.torn_lines


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:40],
        lambda line: b"\0" * 99,
        lambda line: b"\xff\xfe" + line,
        lambda _: b"{}",
    ],
    ids=["cut", "zeroed", "not UTF-8", "no record"],
)
async def test_a_damaged_line_costs_only_itself(lab, damage):
    path = await recorded(lab, [chat()] * 3)
    lines = path.read_bytes().splitlines()
    for at, line in enumerate(lines):
        path.write_bytes(b"\n".join([*lines[:at], damage(line), *lines[at + 1 :]]))
        reader = RecordReader([path])
        assert len(list(reader)) == (2 if at else 3)
        assert reader.torn_lines == [f"{path}, line {at + 1}"]
        for command in (("report", "--no-replay"), ("simulate", "--workload")) if at < 2 else ():
            assert "1 damaged line was left out" in run(*command, path).output


async def test_a_file_that_holds_no_readable_records_says_so(lab):
    path = await recorded(lab, [chat()])
    header, first = path.read_text().splitlines(keepends=True)
    for content, message in [
        (first, "line 1 is not the header"),
        ("a,b\n1,2\n", "line 1 is not the header"),
        (header.replace('"version":1', '"version":2'), "version 2; upgrade"),
    ]:
        path.write_text(content)
        with pytest.raises(LabError, match=message):
            list(RecordReader([path]))


async def test_a_file_that_cannot_be_written_costs_no_request(lab, caplog):
    (folder := lab.folder / "gone").mkdir()
    server = await lab.server()
    proxy = await lab.proxy([server], records={"path": "gone/run.jsonl"})
    folder.rmdir()
    assert all([(await proxy.ask()).is_ok for _ in range(3)])
    await proxy.metric_reaches("records_total", 3, result="failed")
    assert caplog.text.count("records cannot be written") == 1
    (lab.folder / "c.yaml").write_text(config_text([server], records={"path": "gone/run.jsonl"}))
    assert "records.path" in run("check", lab.folder / "c.yaml").output
    folder.mkdir()
    await proxy.ask()
    await proxy.metric_reaches("records_total", 1, result="written")
    assert len(list(RecordReader([folder / "run.jsonl"]))) == 1


def move_and_create(path):
    path.rename(path.with_suffix(".old"))
    path.touch()


@pytest.mark.parametrize(
    "rotate",
    [lambda path: path.unlink(), move_and_create, lambda path: path.write_bytes(b"")],
    ids=["deleted", "moved", "truncated"],
)
async def test_a_file_that_logrotate_takes_away_is_begun_again(lab, rotate):
    rotate(path := await recorded(lab, [chat()] * 2))
    [proxy] = lab.proxies
    await proxy.ask()
    await proxy.metric_reaches("records_total", 3, result="written")
    assert len(list(RecordReader([path]))) == 1
