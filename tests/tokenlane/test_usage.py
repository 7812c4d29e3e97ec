"""Hourly totals of usage, from `serve` to the `usage` command."""

import asyncio
import contextlib
import csv
import json
import sqlite3
from datetime import datetime

import aiohttp
import pytest

from tests.support.commands import run
from tests.support.lab import Front, config_text, end_process
from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, usage
from tests.tokenlane.report.runs import EXAMPLE
from tracing.judge import grade_of, tokens_of
from tracing.usage_store import UsageStore, store_path

TENANTS = [{"name": name, "keys": [key]} for name, key in (("product", "p"), ("batch", "b"))]


async def counted(call):
    await call.send(ROLE, WORD, usage(100, 7), STOP)


def totals(*arguments, count="requests"):
    result = run("usage", *arguments, "--json")
    rows = json.loads(result.stdout) if result.exit_code == 0 else []
    return {next(iter(row.values())): row[count] for row in rows}


def store_at(path, *times):
    store = UsageStore(store_path(path))
    for each in times:
        unix_s = datetime.fromisoformat(each).timestamp()
        store.add(EXAMPLE, "m", grade_of(EXAMPLE), tokens_of(EXAMPLE), unix_s)
    store.close()
    return path


async def test_usage_outlives_kills_reloads_workers_and_the_records(lab):
    redis, server = await lab.start(RedisServer(lab.folder)), await lab.server(counted)
    records, config = lab.folder / "run.jsonl", lab.folder / "c.yaml"
    sections = {"tenants": TENANTS, "records": {"path": str(records)}, "redis": {"url": redis.url}}
    each_anew = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
    await lab.stack.enter_async_context(each_anew)
    expected = {"product": 0, "batch": 0}
    for workers in "1", "2":
        config.write_text(config_text([server], **sections))
        started = await lab.command("--config", config, "--workers", workers)
        proxy = Front(each_anew, started.port)
        for policy in "round_robin", "slo":
            await asyncio.gather(*(proxy.ask(headers={"x-api-key": key}) for key in "pbbb" * 5))
            expected = {"product": expected["product"] + 5, "batch": expected["batch"] + 15}
            config.write_text(config_text([server], routing={"policy": policy}, **sections))
            await eventually(lambda: totals(records, "--by", "tenant") == expected)  # noqa: B023
        await end_process(started.process)
    for path in lab.folder.glob("run*"):
        path.unlink()

    assert totals(records, "--since", "2h", count="prompt_tokens") == {
        "product": 2000,
        "batch": 6000,
    }
    assert totals(records, "--by", "model", count="output_tokens") == {"tiny": 560}
    sheet = lab.folder / "usage.csv"
    assert "batch" in run("usage", records, "--csv", sheet).stdout
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert {row["tenant"]: int(row["requests"]) for row in rows} == expected


def test_periods_that_adjoin_share_nothing_and_replicas_add_up(tmp_path):
    one = store_at(
        tmp_path / "one.jsonl", "2026-02-28T23:59", "2026-03-01T00:00", "2026-03-01T14:30"
    )
    other = store_at(tmp_path / "other.jsonl", "2026-03-31T23:59")
    assert totals(one, other, one, "--by", "month") == {"2026-02": 1, "2026-03": 3}
    for border in "2026-03-01", "2026-03-01T14:15":
        halves = [totals(one, "--by", "model", flag, border) for flag in ("--until", "--since")]
        assert sum(half.get("m", 0) for half in halves) == 3


def test_what_cannot_be_written_is_kept_until_it_can(tmp_path, caplog):
    folder = tmp_path / "later"
    store = UsageStore(store_path(folder / "run.jsonl"))
    store.add(EXAMPLE, "m", grade_of(EXAMPLE), tokens_of(EXAMPLE), 7200)
    asyncio.run(eventually(lambda: "usage cannot be written" in caplog.text))
    folder.mkdir()
    store.close()
    assert totals(folder / "run.jsonl", "--by", "model") == {"m": 1}


def test_version_1_is_read_and_a_later_one_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "usage-run.jsonl.db")) as store:
        store.executescript("""
            CREATE TABLE usage (hour_unix_s, tenant, model, class, hosted, requests, good, errors,
                refusals, estimated_requests, prompt_tokens, cached_tokens, output_tokens);
            INSERT INTO usage VALUES (7200, 'product', 'm', 'chat', 0, 9, 8, 1, 0, 0, 900, 40, 63);
            PRAGMA user_version = 1""")
        assert totals(tmp_path / "run.jsonl", count="output_tokens") == {"product": 63}
        store.execute("PRAGMA user_version = 2")
    assert "upgrade Tokenlane" in " ".join(run("usage", tmp_path / "run.jsonl").output.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--by", "team"], "and not team"),
        (["--since", "Tuesday"], "--since takes a time"),
        (["--since", "1h", "--until", "2h"], "must be before"),
        (["nothing.jsonl"], "does not exist"),
    ],
)
def test_bad_input_is_named(tmp_path, flags, words):
    result = run("usage", store_at(tmp_path / "run.jsonl", "2026-03-01"), *flags)
    assert result.exit_code and words in " ".join(result.output.split())
