"""The reports' plots, as SVG."""

import contextlib
import io
from collections.abc import Iterator, Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from tokenlane.lab.sweep import SweepResult
from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.findings import TimeSpent, phases_in

_MAX_DOTS = 1500
_NUM_BUCKETS = 40
_LATENCIES = {"ttft_ms": "TTFT, ms", "tpot_ms": "TPOT, ms", "last_token_ms": "last token, ms"}
_PHASE_COLOURS = {
    "proxy_queue": "#e3a52b",
    "engine_queue": "#c9432f",
    "prefill": "#7a5cc7",
    "transport": "#9aa3af",
    "transfer": "#0f9aa8",
    "decode_admission": "#c9a66b",
    "decode": "#2b7fd1",
}
_GOOD, _MISSED = "#2b7fd1", "#c9432f"

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)


class _Canvas:
    def __init__(self, num_panels: int, height_inches: float = 2.7) -> None:
        self.figure = Figure(figsize=(10.5, height_inches), layout="constrained")
        self.panels: list[Axes] = list(self.figure.subplots(1, num_panels, squeeze=False)[0])

    def svg(self) -> str:
        handles, labels = self.panels[0].get_legend_handles_labels()
        if len(labels) > 1:
            self.figure.legend(
                handles, labels, loc="outside upper center", ncols=min(5, len(labels))
            )
        self.figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
        return "<svg" + text.getvalue().partition("<svg")[2]


@contextlib.contextmanager
def _logarithmic(panel: Axes, axes: str) -> Iterator[None]:
    yield
    for name in axes:
        low, high = getattr(panel.dataLim, f"interval{name}")
        if 0 < 30 * low < high < np.inf:  # over less, its ticks would be too few
            panel.set(**{f"{name}scale": "log"})
            axis = getattr(panel, f"{name}axis")
            axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
            axis.set_minor_formatter(NullFormatter())


def _cumulative(panel: Axes, values: Floats, label: str) -> None:
    if len(known := values[values > 0]):
        ranks = np.linspace(0, 100, 201)
        panel.plot(np.percentile(known, ranks), ranks, label=label)


def over_time(run: Columns, steady: Mask) -> str:
    canvas, arrived_s = _Canvas(3), run["arrived_s"]
    edges_s = np.linspace(0, max(arrived_s.max(), 1e-3), min(_NUM_BUCKETS, len(run) // 10) + 2)
    counts, middles_s = np.histogram(arrived_s, edges_s)[0], (edges_s[1:] + edges_s[:-1]) / 2
    ended_s = np.sort(arrived_s + run["ended_ms"] / 1000)
    good = np.histogram(arrived_s, edges_s, weights=run["good"])[0]
    series = {
        "requests a second": counts / edges_s[1],
        "requests open": np.searchsorted(np.sort(arrived_s), middles_s)
        - np.searchsorted(ended_s, middles_s),
        "good, %": 100 * good / np.where(counts > 0, counts, np.nan),
    }
    for panel, (title, values) in zip(canvas.panels, series.items(), strict=True):
        panel.plot(middles_s, values, color=_GOOD, marker="." if len(values) < 10 else "")
        panel.axvspan(0, arrived_s[steady].min(), color="#e8ebef")
        panel.set(title=title, xlabel="seconds (warm-up shaded)")
        panel.set_ylim(bottom=0)
    return canvas.svg()


def latencies(groups: Mapping[str, tuple[Columns, Mask]]) -> str:
    canvas = _Canvas(3, 3)
    for panel, (column, title) in zip(canvas.panels, _LATENCIES.items(), strict=True):
        with _logarithmic(panel, "x"):
            for label, (run, among) in groups.items():
                _cumulative(panel, run[column][among], label)
        panel.set(xlabel=title, ylabel="% of requests below")
    return canvas.svg()


def by_length(run: Columns, among: Mask) -> str:
    canvas, rows = _Canvas(2, 3), np.flatnonzero(among)
    rows = rows[:: 1 + len(rows) // _MAX_DOTS]
    pairs = (("prompt_tokens", "ttft_ms"), ("output_tokens", "tpot_ms"))
    for panel, (length, latency) in zip(canvas.panels, pairs, strict=True):
        with _logarithmic(panel, "xy"):
            for is_good, label, colour in ((1, "good", _GOOD), (0, "missed", _MISSED)):
                own = rows[run["good"][rows] == is_good]
                dots = run[length][own], run[latency][own]
                panel.plot(*dots, ".", markersize=4, alpha=0.5, color=colour, label=label)
        panel.set(xlabel=length.replace("_", " "), ylabel=_LATENCIES[latency])
    return canvas.svg()


def time_spent(by_class: Mapping[str, TimeSpent]) -> str:
    canvas = _Canvas(2, 1.3 + 0.35 * len(by_class))
    for panel, title in zip(canvas.panels, ("to the last token", "to the first"), strict=True):
        left_ms = np.zeros(len(by_class))
        for phase in phases_in(by_class):
            if phase != "decode" or panel is canvas.panels[0]:
                widths_ms = [getattr(spent, phase) for spent in by_class.values()]
                label, colour = phase.replace("_", " "), _PHASE_COLOURS[phase]
                panel.barh(list(by_class), widths_ms, left=left_ms, color=colour, label=label)
                left_ms = left_ms + widths_ms
        panel.set(xlabel=f"mean ms {title}")
        panel.invert_yaxis()
    canvas.panels[1].set_yticks([])
    return canvas.svg()


def sweep(result: SweepResult) -> str:
    canvas = _Canvas(3, 3)
    unit = "requests at once" if result.dimension == "concurrency" else f"{result.dimension} tokens"
    for panel, (figure, title) in zip(canvas.panels, _LATENCIES.items(), strict=True):
        for load in sorted({point.load for point in result.points}):
            points = [point for point in result.points if point.load == load]
            values_ms = np.array([getattr(point, figure) for point in points], dtype=float)
            label = f"beside {load} other answers" if load else "idle"
            panel.plot([point.value for point in points], values_ms, marker="o", label=label)
        panel.set(xlabel=unit, ylabel=title)
        panel.set_ylim(bottom=0)
    return canvas.svg()
