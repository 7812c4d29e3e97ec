import json
import re

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.support.commands import run, run_apart
from tests.support.simulations import findings_of, saved, simulation
from tests.tokenlane.report.runs import EXAMPLE, NO_TOKEN, TARGETED, in_turn
from tokenlane.lab.workload import Workload

ONE_TOKEN = replace(
    EXAMPLE, ttft_ms=1000, tpot_ms=None, last_token_ms=1000, gaps_us=[], output_tokens=1
)


def test_what_if(tmp_path):
    findings = findings_of(tmp_path, [EXAMPLE])
    assert findings["time_spent"]["all classes"] == {
        "proxy_queue_ms": 200,
        "engine_queue_ms": 0,
        "prefill_ms": 300,
        "transport_ms": 100,
        "transfer_ms": 0,
        "decode_admission_ms": 0,
        "decode_ms": 4000,
        "inferred_pct": 0,
    }
    scenarios = findings["what_if"]["short answers"]["scenarios"]
    assert {each["change"]: (each["ttft_ms"], each["total_ms"]) for each in scenarios} == {
        "as it is": (600, 4600),
        "no queue": (400, 4400),
        "half the prefill": (450, 4450),
        "TPOT 30 ms": (600, 3600),
    }


def test_requests_with_no_token_or_one_are_left_out_and_counted(tmp_path):
    records = [EXAMPLE, *[NO_TOKEN] * 3, *[ONE_TOKEN] * 2]
    figures = findings_of(tmp_path, records)["classes"]["all classes"]
    assert (figures["without_ttft"], figures["without_tpot"]) == (3, 5)
    assert (figures["ttft_ms"]["p50"], figures["tpot_ms"]["p50"]) == (1000, 40)
    assert figures["gap_ms"]["p99"] == pytest.approx(40, rel=0.01)
    text = " ".join(run("report", saved(tmp_path, records)).output.split())
    assert "3 requests showed no token" in text and "5 showed fewer than two" in text


@pytest.mark.parametrize(("cached_tokens", "evicted_pct"), [(768, 0), (512, 17.2)])
def test_only_whole_blocks_count_as_computed_again(tmp_path, cached_tokens, evicted_pct):
    first = replace(EXAMPLE, prefix_hashes=[7], prefix_tokens=[1000], cached_tokens=0)
    again = replace(first, arrived_s=10, cached_tokens=cached_tokens)
    use = findings_of(tmp_path, [first, again])["cache_use"]
    assert use == pytest.approx({"evicted_pct": evicted_pct, "elsewhere_pct": 0}, abs=0.1)


def test_warm_up_is_set_apart(tmp_path):
    cold = [replace(EXAMPLE, arrived_s=n, ttft_ms=4000, good=False) for n in range(9)]
    findings = findings_of(tmp_path, cold + [replace(EXAMPLE, arrived_s=n) for n in range(10, 101)])
    assert [period["requests"] for period in findings["periods"].values()] == [9, 91]
    assert findings["classes"]["all classes"]["ttft_ms"]["p99"] == 600
    assert findings["periods"]["steady"]["mean_concurrency"] == pytest.approx(4.6, rel=0.05)


def simulated(tmp_path, seed=0, rate=3, **profile):
    jobs = Workload("chat", 150, rate=rate, seed=seed).jobs()
    return saved(tmp_path, simulation(2, [Profile(**profile)]).run(jobs))


def test_compare_gates_on_what_is_beyond_noise(tmp_path):
    base, again = simulated(tmp_path), simulated(tmp_path, seed=1)
    slower, too_slow = simulated(tmp_path, step_ms=12), simulated(tmp_path, step_ms=60)
    assert run("compare", base, again, "--max-slowdown-pct=10").exit_code == 0
    assert run("compare", base, slower).exit_code == 0
    assert run("compare", base, slower, "--max-slowdown-pct=10").exit_code == 3
    assert run("compare", too_slow, base).exit_code == 0

    result = run("compare", base, too_slow, "--json", "--expect", "no change")
    comparison = json.loads(result.stdout)
    assert (
        result.exit_code == 3 and comparison["note"] == "no change" and not comparison["warnings"]
    )
    tpot = comparison["classes"]["all classes"]["tpot_p50_ms"]
    assert tpot["change"] == "worse" and 53 < tpot["low"] <= tpot["high"] < 58
    cost, cost_with_none_good = comparison["backend_seconds_per_good_request"]
    assert 0.6 < cost < 1.6 and cost_with_none_good is None
    assert "arrival rate goes from" in run("compare", base, simulated(tmp_path, rate=1)).output


def test_compare_gates_a_class_that_is_alone_in_one_run(tmp_path):
    chats = [replace(EXAMPLE, arrived_s=n) for n in range(20)]
    slower = [replace(each, ttft_ms=900) for each in chats]
    quick = [replace(each, class_name="quick", ttft_ms=550) for each in chats]
    paths = saved(tmp_path, chats), saved(tmp_path, slower + quick)
    comparison = json.loads(run("compare", *paths, "--max-slowdown-pct=10", "--json").stdout)
    assert "chat: ttft_p50_ms went from 600 to 900." in comparison["regressions"]
    assert "Only one of the runs has the classes quick." in comparison["warnings"]


def test_compare_sets_a_canary_beside_its_baseline_in_one_run(tmp_path):
    baseline = replace(TARGETED, model="v1")
    canary = replace(TARGETED, model="v2", ttft_ms=1500, good=False)
    path = saved(tmp_path, in_turn([baseline, baseline, baseline, canary] * 20))
    result = run("compare", path, "--model=v1", "--model=v2", "--json")
    comparison = json.loads(result.stdout)
    assert result.exit_code == 3 and not comparison["warnings"]
    assert comparison["regressions"] == ["all classes: good_pct went from 100 to 0."]
    by_model = findings_of(tmp_path, in_turn([baseline, canary]))["by_model"]
    assert {name: each["ttft_ms"]["p50"] for name, each in by_model.items()} == {
        "v1": 600,
        "v2": 1500,
    }
    assert "(v3): it holds no records" in run("compare", path, "--model=v1", "--model=v3").output
    assert "--model twice" in run("compare", path).output


async def test_compare_tells_whether_the_answers_stayed_the_same(lab):
    engine = await lab.started("engine", "--simulate")
    paths = [lab.folder / f"{name}.jsonl" for name in ("base", "same", "changed")]
    flags = ["--workload=interference", "--requests=8", "--scale=0.05", "--salt=1"]
    for path, more in zip(paths, ([], ["--unstreamed=1"]), strict=False):
        assert (await run_apart("bench", engine.url, *flags, *more, "--records", path))[0] == 0
    paths[2].write_text(paths[1].read_text().replace('"answer_hash":"', '"answer_hash":"x', 1))
    same, changed = (
        run("compare", paths[0], path, "--same-answers", "--max-good-drop-pct=100")
        for path in paths[1:]
    )
    assert same.exit_code == 0 and "0 of 8 greedy answers changed" in same.output
    assert changed.exit_code == 3 and "1 of 8 greedy answers changed" in changed.output


async def test_a_sweep_runs_idle_and_loaded_and_plots(lab):
    engine, page = await lab.started("engine", "--simulate"), lab.folder / "sweep.html"
    flags = ["--sweep=prompt", "--value=512", "--value=64", "--load=3", "--scale=0.1"]
    status, output = await run_apart("bench", engine.url, *flags, "--html", page)
    assert status == 0 and "What bounds decode" in output and "<svg" in page.read_text()
    rows = re.findall(r"^ +(\d+) +(\d+) +\d+ +[\d.]+ +\d+ *$", output, re.MULTILINE)
    assert rows == [("0", "64"), ("0", "512"), ("3", "64"), ("3", "512")]
