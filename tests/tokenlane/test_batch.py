"""The `batch` command, against real sockets."""

import asyncio
import fcntl
import json
import sys
import time
from collections import Counter

import pytest
from aiohttp import web

from tests.support.commands import run, run_apart
from tests.support.lab import end_process
from tests.support.ports import free_ports
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat
from tokenlane.batch import runner


def line(name, **more):
    return json.dumps({"custom_id": name, "method": "POST", "url": CHAT, "body": chat(name)} | more)


def written(folder, lines):
    (folder / "in.jsonl").write_text("\n".join(lines))
    return folder / "in.jsonl"


def rows_in(folder):
    return [json.loads(each) for each in (folder / "out.jsonl").read_bytes().splitlines()]


def arguments(folder, url):
    return "batch", folder / "in.jsonl", url, "--out", folder / "out.jsonl"


def asked(call):
    return call.json["messages"][-1]["content"]


async def echo(call):
    assert not call.json.get("stream")
    return web.json_response({"choices": [{"message": {"content": asked(call)}}]})


async def test_after_a_kill_each_id_has_one_row(lab):
    gate = asyncio.Event()

    async def half(call):
        if int(asked(call)) >= 50:
            await gate.wait()
        return await echo(call)

    proxy = await lab.proxy([server := await lab.server(half)])
    written(lab.folder, ["not json", *(line(str(n)) for n in range(100))])
    words, out = arguments(lab.folder, proxy.url + "/v1"), lab.folder / "out.jsonl"
    first = await asyncio.create_subprocess_exec(sys.executable, "-m", "tokenlane", *words)
    await eventually(lambda: out.exists() and out.read_text().count("\n") == 51)
    await end_process(first)
    out.write_bytes(out.read_bytes() + b'{"id":"batch_req_52","custom_id":"50","resp')
    gate.set()
    for _ in range(2):
        exit_status, output = await run_apart(*words)
        assert exit_status == 0 and "100 are answered and 1 have failed" in output
    bad, *rows = rows_in(lab.folder)
    assert (bad["custom_id"], bad["error"]["line"]) == (None, 1)
    answers = [(r["custom_id"], r["response"]["body"]["choices"][0]["message"]) for r in rows]
    assert sorted(answers) == sorted((str(n), {"content": str(n)}) for n in range(100))
    assert Counter(map(asked, server.calls))["7"] == 1


async def test_it_retries_what_can_be_retried_and_waits_as_it_is_told(lab, monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_BACKOFF_S", 0.001)
    times = {}

    async def moody(call):
        times.setdefault(name := asked(call), []).append(time.monotonic())
        is_first = len(times[name]) == 1
        if name == "cut" and is_first:
            return call.cut()
        if name == "busy" and is_first:
            return await status(429, **{"Retry-After": "1"})(call)
        return await {"broken": status(500), "wrong": status(400)}.get(name, echo)(call)

    server = await lab.server(moody)
    written(lab.folder, map(line, ["cut", "busy", "broken", "wrong"]))
    assert (await asyncio.to_thread(run, *arguments(lab.folder, server.url))).exit_code == 0
    statuses = {row["custom_id"]: row["response"]["status_code"] for row in rows_in(lab.folder)}
    assert statuses == {"cut": 200, "busy": 200, "broken": 500, "wrong": 400}
    assert [len(times[name]) for name in ("cut", "busy", "broken", "wrong")] == [2, 2, 6, 1]
    assert times["busy"][1] - times["busy"][0] >= 0.99


async def test_the_window_grows_until_the_fleet_is_full(lab):
    async def all_or_none(call):
        await eventually(lambda: len(server.calls) == 100)
        return await echo(call)

    server = await lab.server(all_or_none)
    written(lab.folder, [line(str(n)) for n in range(100)])
    assert "100 are answered" in (await run_apart(*arguments(lab.folder, server.url)))[1]


async def test_bad_lines_get_rows_in_a_file_saved_on_windows(lab):
    server = await lab.server(echo)
    lines = [line("é"), "", line("far", url="http://elsewhere/v1"), line("bare", body=None), "[]"]
    content = "\r\n".join(lines).encode("utf-8-sig") + b'\r\n{"custom_id": "\xe9"}'
    (lab.folder / "in.jsonl").write_bytes(content)
    await run_apart(*arguments(lab.folder, server.url))
    errors = [
        (row["custom_id"], row["error"] and row["error"]["line"]) for row in rows_in(lab.folder)
    ]
    assert Counter(errors) == Counter([("é", None), ("far", 3), ("bare", 4), (None, 5), (None, 6)])


@pytest.mark.parametrize(("code", "words"), [(401, "--api-key"), (502, "fails every request")])
async def test_a_server_that_is_out_of_order_uses_up_no_line(lab, monkeypatch, code, words):
    monkeypatch.setattr(runner, "_FIRST_BACKOFF_S", 0.001)
    monkeypatch.setattr(runner, "_MAX_WINDOW", 32)
    server = await lab.server(status(code))
    written(lab.folder, [line(str(n)) for n in range(50)])
    result = await asyncio.to_thread(run, *arguments(lab.folder, server.url))
    assert result.exit_code == 1 and words in result.output and not rows_in(lab.folder)


@pytest.mark.parametrize(
    ("lines", "output", "words"),
    [
        ([line("a"), line("b"), line("a")], "", '"a" is on lines 1, 3'),
        (["prompt,answer"], "", "holds no request"),
        ([line("a")], "my notes", "line 1 is not a result"),
        ([line("a")], "", "cannot be reached"),
    ],
)
def test_a_batch_that_cannot_start_says_why_and_changes_nothing(tmp_path, lines, output, words):
    written(tmp_path, lines)
    (tmp_path / "out.jsonl").write_text(output)
    result = run(*arguments(tmp_path, f"http://127.0.0.1:{free_ports(1)[0]}"))
    assert result.exit_code == 1 and words in result.output
    assert (tmp_path / "out.jsonl").read_text() == output


def test_two_runs_cannot_share_an_output(tmp_path):
    written(tmp_path, [line("a")])
    with (tmp_path / "out.jsonl").open("w") as output:
        fcntl.flock(output, fcntl.LOCK_EX)
        result = run(*arguments(tmp_path, f"http://127.0.0.1:{free_ports(1)[0]}"))
    assert "another run is writing" in result.output
