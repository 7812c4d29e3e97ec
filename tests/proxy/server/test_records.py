"""The records that `serve` writes, and their replay."""

import json

import pytest

from tests.support.commands import run
from tests.support.lab import config_text
from tests.support.waiting import eventually
from tests.support.wire import chat, text
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader
from tokenlane.lab.workload import Workload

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


async def test_rotation_keeps_the_newest_files_and_each_opens_alone(lab):
    (lab.folder / "run.jsonl").write_text("an earlier run")
    path = await recorded(lab, [chat()], max_files=3)
    assert (lab.folder / "run.jsonl.1").read_text() == "an earlier run"
    await recorded(lab, [chat()] * 30, max_files=3, max_file_mb=0.003)
    files = sorted(lab.folder.glob("run.jsonl*"), reverse=True)
    assert [file.name for file in files] == ["run.jsonl.2", "run.jsonl.1", path.name]
    assert all(list(RecordReader([file])) for file in files)
    times = [record.arrived_s for record in RecordReader(files)]
    assert times == sorted(times) and 5 < len(times) < 30


async def test_a_torn_last_line_loses_only_itself_and_other_damage_is_named(lab):
    path = await recorded(lab, [chat()] * 3)
    whole = path.read_text()
    header, first, *rest = whole.splitlines(keepends=True)
    path.write_text(whole[:-30])
    reader = RecordReader([path])
    assert len(list(reader)) == 2 and reader.torn_lines == [f"{path}, line 4"]
    for content, message in [
        (header + first[:40] + "\n" + rest[0], "line 2 is not valid JSON"),
        (header + json.dumps({"id": 1}), "line 2 is not a record"),
        (first, "line 1 is not the header"),
        (header.replace('"version":1', '"version":"1"'), "line 1 is a damaged header.*version"),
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
