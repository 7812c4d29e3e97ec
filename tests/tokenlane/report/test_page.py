"""The report as a page, in a real browser."""

import re

import pytest
from msgspec.structs import replace

from tests.support.browser import browser_page
from tests.support.commands import run
from tests.support.simulations import saved, simulation
from tests.tokenlane.report.runs import NO_BACKEND, NO_TOKEN, TARGETED, in_turn, report
from tokenlane.lab.sweep import Point, SweepResult
from tokenlane.lab.workload import Workload
from tokenlane.report.page import plots

MARKUP = "<img src=x onerror=window.hacked=1>$\\bad$"
POD = "vllm-llama-3-1-70b-instruct-decode-7c9f8d6b54-x2k9q.inference.svc.cluster.local"

STICKING_OUT = """() => [...document.querySelectorAll("section *:not(svg *), svg text")]
    .filter(each => {
        const box = each.getBoundingClientRect();
        const frame = each.parentElement.closest("svg, section").getBoundingClientRect();
        return box.width && (box.right > frame.right + 1 || box.left < frame.left - 1);
    }).map(each => each.textContent)"""
SMALLEST_TEXT_PX = """() => Math.min(...[...document.querySelectorAll("svg text")]
    .map(t => parseFloat(getComputedStyle(t).fontSize) * t.ownerSVGElement.getScreenCTM().a))"""
COLOURS = """() => [getComputedStyle(document.querySelector("section")).backgroundColor,
    getComputedStyle(document.querySelector("svg text")).fill]"""


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


async def test_the_page_is_whole_and_legible_at_any_width_in_print_and_in_the_dark(tmp_path):
    pools = simulation(2, num_prefill=1, disaggregation={"mode": "always"})
    records = pools.run(Workload("mix", 80, rate=8, scale=0.6).jobs())
    for n, record in enumerate(records):
        record.id, record.model = f"{MARKUP}{n}", [MARKUP, POD][n % 2]
        record.class_name, record.tenant, record.session = (
            [MARKUP, POD][n % 2],
            POD,
            f"{n % 9:016x}",
        )
        for leg in record.attempts[0].legs:
            leg.backend += POD
    report(saved(tmp_path, records), "--html", path := tmp_path / "page.html")
    async with browser_page(path.as_uri()) as page:
        await page.goto(path.as_uri())
        assert (await page.inner_text("h2")).startswith("Verdict: ")
        assert MARKUP in await page.inner_text("body") and not await page.locator("img").count()
        for label in ("% of requests within against TTFT", "TTFT, ms against", "TPOT, ms against"):
            assert await page.locator(f'svg[aria-label^="{label}"] .target').count()
        assert await page.locator('td[data-heading="TPOT target ms"]').first.inner_text() == "50"

        sections = await page.locator("section").all()
        for term in ("TTFT", "TPOT", "prefill", "good", "warm-up", "p95"):
            first = next(iter([s for s in sections if term in await s.inner_text()]))
            assert term in await first.locator("dt").all_inner_texts()

        for width, media in ((1280, "screen"), (850, "screen"), (390, "screen"), (700, "print")):
            await page.set_viewport_size({"width": width, "height": 900})
            await page.emulate_media(media=media)
            assert await page.evaluate(STICKING_OUT) == [], (width, media)
            assert await page.evaluate("document.documentElement.scrollWidth") <= width
            assert media == "print" or await page.evaluate(SMALLEST_TEXT_PX) >= 10

        for scheme, sign in (("light", 1), ("dark", -1)):
            await page.emulate_media(media="screen", color_scheme=scheme)
            ground, ink = map(brightness, await page.evaluate(COLOURS))
            assert sign * (ground - ink) > 150


UNSTREAMED = replace(TARGETED, streamed=False, ttft_ms=None, tpot_ms=None, gaps_us=[])


@pytest.mark.parametrize(
    ("records", "why", "num_plots"),
    [
        ([NO_TOKEN] * 12, "too few answers had the tokens", 0),
        ([NO_BACKEND] * 12, "no request was served", 0),
        ([TARGETED] * 3, "fewer than 10 requests were served", 0),
        ([UNSTREAMED] * 12, "no plot of TTFT or TPOT, as the replies were not streamed", 2),
    ],
    ids=["no token", "all failed", "tiny", "not streamed"],
)
def test_a_sentence_stands_in_for_a_plot_that_would_be_empty(tmp_path, records, why, num_plots):
    path, page = saved(tmp_path, in_turn(records)), tmp_path / "page.html"
    report(path, "--html", page)
    html = page.read_text()
    assert why in html and html.count("<svg") == num_plots and not re.search(r"\bnan\b", html)
    assert run("compare", path, path, "--html", page).exit_code == 0 and why in page.read_text()


def test_a_failure_leaves_no_file_and_spoils_none(tmp_path):
    (records := tmp_path / "run.jsonl").write_text("not records")
    page, sheet = tmp_path / "page.html", tmp_path / "usage.csv"
    assert run("report", records, "--html", page, "--csv", sheet).exit_code == 1
    assert not page.exists() and not sheet.exists()
    page.write_text("yesterday's")
    assert run("compare", records, records, "--html", page).exit_code == 1
    assert page.read_text() == "yesterday's"
    assert "would overwrite" in run("report", records, "--html", records).output


def test_the_points_of_a_sweep_are_joined_in_order():
    points = [Point(value, 0, value, None, value) for value in (512, 64, 2048, 128)]
    html = plots.sweep(SweepResult("prompt", points, None))
    line = re.search(r'<path d="(M[^"]*)"\s+clip-path', html)[1]
    across = [float(x) for x in re.findall(r"[ML] ([\d.]+)", line)]
    assert len(across) == 4 and across == sorted(across)
    assert "no plot of TPOT" in html
