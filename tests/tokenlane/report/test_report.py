import json
import re

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.support.browser import browser_page
from tests.support.commands import run, run_apart
from tests.support.simulations import findings_of, saved, simulation
from tokenlane.lab.workload import Workload
from tracing.records import AttemptRecord, LegRecord, Record
from tracing.timeline import Outcome

EXAMPLE = Record(
    id="example",
    arrived_s=0,
    class_name="chat",
    route="/v1/chat/completions",
    streamed=True,
    outcome=Outcome.OK,
    good=True,
    prompt_tokens=1000,
    output_tokens=101,
    ttft_ms=600,
    tpot_ms=40,
    last_token_ms=4600,
    ended_ms=4600,
    engine_ms={"queue": 0, "prefill": 300},
    attempts=[AttemptRecord(0, 200, legs=[LegRecord("a", 200, 4600)])],
    gaps_us=[40_000] * 100,
)
NO_TOKEN = replace(
    EXAMPLE, ttft_ms=None, tpot_ms=None, last_token_ms=None, gaps_us=[], output_tokens=0
)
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


@pytest.mark.parametrize(
    "record",
    [
        NO_TOKEN,
        replace(NO_TOKEN, outcome=Outcome.BUSY, good=False, error="queue_full", attempts=[]),
        replace(
            NO_TOKEN, streamed=False, last_token_ms=900, output_tokens=9, engine_ms={}, good=False
        ),
    ],
    ids=["no token", "refused", "not streamed"],
)
def test_a_run_with_few_figures_still_gets_a_page(tmp_path, record):
    path, page = saved(tmp_path, [record] * 3), tmp_path / "page.html"
    assert run("report", path, "--html", page).exit_code == 0 and "nan" not in page.read_text()
    assert run("compare", path, path, "--html", page).exit_code == 0
    assert "would overwrite" in run("report", path, "--html", path).output


async def test_the_page_stands_alone_and_client_text_stays_text(tmp_path):
    markup = "<img src=x onerror=window.hacked=1>$\\bad$"
    records = simulation(2).run(Workload("mix", 150, rate=8).jobs())
    records = [
        replace(r, model=markup, id=markup, class_name=markup * (n % 2))
        for n, r in enumerate(records)
    ]
    path = tmp_path / "page.html"
    assert run("report", saved(tmp_path, records), "--html", path).exit_code == 0
    async with browser_page(path.as_uri()) as page:
        await page.goto(path.as_uri())
        titles = await page.locator("h2").all_inner_texts()
        assert titles[0].startswith("Verdict: ") and titles[-2:] == ["Stalls", "What if"]
        heights = await page.locator("figure svg").evaluate_all(
            "all => all.map(s => s.clientHeight)"
        )
        assert len(heights) == 4 and min(heights) > 100
        assert markup in await page.inner_text("body") and not await page.locator("img").count()


def simulated(tmp_path, seed=0, rate=3, **profile):
    jobs = Workload("chat", 300, rate=rate, seed=seed).jobs()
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
    flags = ["--sweep=prompt", "--value=64", "--value=512", "--load=3", "--scale=0.1"]
    status, output = await run_apart("bench", engine.url, *flags, "--html", page)
    assert status == 0 and "A step takes" in output and "<svg" in page.read_text()
    rows = re.findall(r"^ +(\d+) +(\d+) +\d+ +[\d.]+ +\d+ *$", output, re.MULTILINE)
    assert rows == [("0", "64"), ("0", "512"), ("3", "64"), ("3", "512")]
