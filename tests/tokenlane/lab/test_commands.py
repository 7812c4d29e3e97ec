"""`simulate`, `bench` and `engine --simulate`, as their users run them."""

import asyncio
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import run, run_apart
from tests.support.lab import config_text
from tests.support.scripted_server import status
from tests.support.simulations import ONE_CLASS
from tokenlane.lab.search import fewest_backends, highest_rate

ROOT = Path(__file__).parents[3]
SMALL = ("--workload", "documents", "--requests", 60)


def lines_of(path):
    header, *records = map(json.loads, path.read_text().splitlines())
    return header, records


def test_simulate_compares_policies_and_plugins_and_repeats_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    plugins = [f"benchmarks/baselines.py:{name}" for name in ("LlmdScores", "LlmdSticky")]
    plugins += [f"benchmarks.baselines:{name}" for name in ("Dynamo", "LeastTtft")]
    flags = [f"--routing={name}" for name in ("slo", *plugins)]
    flags += [f"--profile={path}" for path in sorted(ROOT.glob("configs/profiles/*"))]
    flags += ["--scale=0.4"]
    flags += ["--config=benchmarks/mooncake.yaml", *SMALL, "--records", tmp_path / "run.jsonl"]
    result = run("simulate", *flags)
    assert result.exit_code == 0 and result.output.count("all classes") == 5
    assert "Simulated: 60 requests" in result.output
    header, records = lines_of(tmp_path / "run.slo.jsonl")
    assert (header["format"], header["version"]) == ("tokenlane-records", 1)
    assert (header["workload"]["source"], header["setup"]["routing"]) == ("documents", "slo")
    assert all(len(record["gaps_us"]) == record["output_tokens"] - 1 for record in records)
    assert run("simulate", *flags).output == result.output
    assert lines_of(tmp_path / "run.slo.jsonl")[1] == records


def good_pct(*flags):
    return float(
        re.search(r"all classes +\d+ +([\d.]+)", run("simulate", *SMALL, *flags).output)[1]
    )


def test_simulate_finds_the_limits():
    output = run("simulate", *SMALL, "--rate=6", "--find-backends=95").output
    count = int(re.search(r"slo keeps 95% good with (\d+) backends", output)[1])
    assert (
        good_pct("--rate=6", "--backends", count)
        >= 95
        > good_pct("--rate=6", "--backends", count - 1)
    )
    output = run("simulate", *SMALL, "--backends=2", "--find-rate=90").output
    rate = float(re.search(r"up to ([\d.]+) requests a second", output)[1])
    assert (
        good_pct("--backends=2", "--rate", rate / 2)
        > 90
        > good_pct("--backends=2", "--rate", rate * 2)
    )


@given(st.floats(0.001, 1000), st.integers(1, 2000))
def test_the_searches_find_a_threshold_or_say_that_there_is_none(limit, needed):
    rate = highest_rate(lambda rate: rate <= limit, start=1.0)
    if rate is None or rate == math.inf:
        assert limit < 1 / 64 if rate is None else limit > 64
    else:
        assert limit / 1.015 <= rate <= limit
    assert fewest_backends(lambda n: n >= needed, 4) == (needed if needed <= 1024 else None)


def test_a_plugin_that_fails_stops_the_simulation(tmp_path):
    (tmp_path / "p.py").write_text(
        "import tokenlane\nclass P(tokenlane.RoutingPolicy):\n    def choose(*_): 1 / 0"
    )
    result = run("simulate", *SMALL, f"--routing={tmp_path}/p.py:P")
    assert result.exit_code == 1 and "ZeroDivisionError" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "--workload=nope"], "nope is neither a file nor one of chat"),
        (["simulate", "--routing=sloo"], "did you mean `slo`?"),
        (["simulate", "--rate=0"], "above 0"),
        (["simulate", f"--profile={ROOT}/configs/plugin.yaml"], "unknown key `backends`"),
        (["simulate", f"--records={ROOT}/README.md/x"], "cannot be written"),
        (["bench", "localhost:80"], "must start with http://"),
        (["engine"], "name a MODEL"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = run(*arguments)
    assert result.exit_code != 0 and message in result.output


async def test_bench_measures_simulated_engines_through_the_proxy(lab):
    engines = await asyncio.gather(*(lab.started("engine", "--simulate") for _ in range(2)))
    proxy, collector = await lab.traced_proxy(engines, classes=ONE_CLASS)
    config, out = lab.folder / "targets.yaml", lab.folder / "run.jsonl"
    config.write_text(config_text([], classes=[{"name": "all", "total_ms": 600_000}]))
    flags = ["--workload=agent", "--requests=60", "--rate=500", "--scale=0.1", "--unstreamed=0.3"]
    status, output = await run_apart(
        "bench", proxy.url, *flags, "--config", config, "--records", out
    )
    assert status == 0 and re.search(r"all classes +60 +100.0", output)
    assert "a conversation takes" in output

    header, records = lines_of(out)
    assert (header["source"], header["setup"]["model"]["id"]) == ("bench", "simulated")
    assert {record["streamed"] for record in records} == {True, False}
    assert all(("ttft_ms" in record) == record["streamed"] for record in records)
    assert all(record["cached_tokens"] > record["prompt_tokens"] / 2 for record in records[-5:])
    assert {record["attempts"][0]["legs"][0]["backend"] for record in records} <= {"a", "b"}
    assert await proxy.metric("ttft_error_seconds_count") > 10
    traces = list(collector.traces.values())
    assert any("tokenlane.predicted_ttft_ms" in trace.attributes for trace in traces)


async def test_bench_counts_errors_and_shows_the_first(lab):
    server = await lab.server(status(400, b"unknown field ignore_eos"))
    code, output = await run_apart(
        "bench", server.url, "--workload=long_answers", "--requests=3", "--rate=100"
    )
    assert code == 1 and re.search(r"all classes +3 +- +- +3", output)
    assert "HTTP 400: unknown field ignore_eos" in output
    await server.stop()
    code, output = await run_apart("bench", server.url)
    assert code == 1 and "cannot be reached" in output
