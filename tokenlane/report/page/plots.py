"""The reports' plots. Each panel is an SVG of its own, so that a narrow page can stack them."""

import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from html import escape
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from tokenlane.lab.clock_time import local
from tokenlane.lab.sweep import SweepResult
from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.diagnosis.misses import HEALTHY_MISS_SHARE
from tokenlane.report.findings import TimeSpent, phases_in
from tokenlane.report.incidents import Event, Incident
from tracing.timeline import Outcome

_MIN_POINTS, _MAX_DOTS = 10, 1000
_NUM_BUCKETS, _NUM_TIMELINE_BUCKETS = 40, 240
_CLOCK_STEPS_S = 1, 5, 15, 60, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400, 604_800
_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "last_token_ms": "time to last token"}
_TARGETS = {"ttft_ms": "ttft_target_ms", "tpot_ms": "tpot_target_ms"}
_TARGETS |= {"last_token_ms": "total_target_ms"}

# These colours are legible on light and dark pages. `_INK` is replaced by the page's text colour.
_INK = "#010203"
_GOOD, _MISSED, _GREY = "#3b8fe0", "#e0563f", "#8d97a5"
_SERIES = _GOOD, "#e3a52b", "#2fa876", "#a07be0", _MISSED, "#22b0bf", "#c98d5b", _GREY
_EVENT_COLOURS = {"start": _GREY, "reload": "#e3a52b", "backends": "#a07be0"}
_EVENT_NAMES = {"start": "start", "reload": "reload", "backends": "backends came or went"}
_PHASE_COLOURS = {
    "proxy_queue": "#e3a52b",
    "engine_queue": _MISSED,
    "prefill": "#a07be0",
    "transport": _GREY,
    "transfer": "#22b0bf",
    "decode_admission": "#c98d5b",
    "decode": _GOOD,
}

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "text.parse_math": False,
        "font.size": 9.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": _GREY,
        "axes.labelcolor": _INK,
        "xtick.color": _INK,
        "ytick.color": _INK,
    }
)


def timeline(run: Columns, incidents: Sequence[Incident], events: Sequence[Event]) -> str:
    """Good and missed requests over the clock, with incidents shaded and changes marked."""
    arrived_s, origin_s = run["arrived_s"], run.origin_unix_s
    if len(run) < 2 * _MIN_POINTS or not arrived_s.max():
        return ""
    edges_s = np.linspace(0, arrived_s.max(), min(_NUM_TIMELINE_BUCKETS, len(run) // 10) + 2)
    good, missed = (
        np.histogram(arrived_s[run["good"] == n], edges_s)[0] / edges_s[1] for n in (1, 0)
    )
    drawn = []
    for kind, width, num_ticks in ("for-wide", 11.5, 9), ("for-narrow", 3.6, 3):
        panel = _panel("seconds", "requests a second", width)
        panel.stairs(good, edges_s, fill=True, color=_GOOD)
        panel.stairs(good + missed, edges_s, baseline=good, fill=True, color=_MISSED)
        for each in incidents:
            panel.axvspan(each.start_s, each.end_s, color=_MISSED, alpha=0.2, linewidth=2)
        for event in events:
            panel.axvline(event.at_s, color=_EVENT_COLOURS[event.kind], linewidth=1.2)
        panel.set_xlim(0, edges_s[-1])
        if origin_s is not None:
            _label_with_clock(panel, origin_s, edges_s[-1], num_ticks)
        drawn.append(
            f'<div class="{kind}">{_svg(panel, labelled="x" * (origin_s is not None))}</div>'
        )
    legend = {"good": _GOOD, "missed": _MISSED} | (
        {"incident": f"{_MISSED}33"} if incidents else {}
    )
    legend |= {_EVENT_NAMES[event.kind]: _EVENT_COLOURS[event.kind] for event in events}
    return _legend(legend, None) + "".join(drawn)


def _label_with_clock(panel: Axes, origin_unix_s: float, span_s: float, num_ticks: int) -> None:
    """Puts the ticks at round local times."""
    step_s = next((each for each in _CLOCK_STEPS_S if span_s / each <= num_ticks), span_s / 2)
    first = local(origin_unix_s)
    past_s = (origin_unix_s + (first.utcoffset() or timedelta()).total_seconds()) % step_s
    ticks_s = np.arange(-past_s % step_s, span_s, step_s)
    shape = "%H:%M:%S" if step_s < 60 else "%H:%M" if span_s < 86_400 else "%a %d\n%H:%M"
    panel.set_xticks(ticks_s, [local(origin_unix_s + at_s).strftime(shape) for at_s in ticks_s])
    panel.set_xlabel(f"time from {first:%a %d %b %Y}, UTC{first:%z}")


def over_time(run: Columns, steady: Mask) -> str:
    arrived_s = run["arrived_s"]
    if len(run) < 2 * _MIN_POINTS or not arrived_s.max():
        return _note("There is no plot over time, as the requests are too few or came all at once.")
    edges_s = np.linspace(0, arrived_s.max(), min(_NUM_BUCKETS, len(run) // 10) + 2)
    counts, middles_s = np.histogram(arrived_s, edges_s)[0], (edges_s[1:] + edges_s[:-1]) / 2
    begun, ended = (
        np.searchsorted(np.sort(s), middles_s) for s in (arrived_s, run.moment_s(run["ended_ms"]))
    )
    good, missed = (np.histogram(arrived_s[run["good"] == n], edges_s)[0] for n in (1, 0))
    series = {
        "requests a second": counts / edges_s[1],
        "requests open": begun - ended,
        "good, %": 100 * good / np.where(good + missed > 0, good + missed, np.nan),
    }
    panels, healthy_pct = [], 100 * (1 - HEALTHY_MISS_SHARE)
    for label, values in series.items():
        panel = _panel("seconds", label)
        panel.plot(middles_s, values, color=_GOOD, marker=".", markersize=3, clip_on=False)
        panel.axvspan(0, arrived_s[steady].min(), color=_GREY, alpha=0.25, linewidth=0)
        if label == "good, %":
            panel.axhline(healthy_pct, color=_INK, linestyle="--", linewidth=1, gid="target")
        panel.set_ylim(0, 105 if label == "good, %" else 1.05 * max(1, values.max()))
        panels.append(_svg(panel))
    return _figure({"warm-up": f"{_GREY}40"}, panels, f"healthy, at {healthy_pct:g}% good")


def latencies(groups: Mapping[str, tuple[Columns, Mask]]) -> str:
    """Plots the share of requests that stay within each latency."""
    colours = dict(zip(groups, cycle(_SERIES)))
    panels: dict[str, str | None] = {}
    for column, name in _LATENCIES.items():
        values = {label: run[column][among] for label, (run, among) in groups.items()}
        values = {label: each[each > 0] for label, each in values.items()}
        if sum(map(len, values.values())) < _MIN_POINTS:
            panels[name] = None
            continue
        panel, ranks = _panel(f"{name}, ms", "% of requests within"), np.linspace(0, 100, 201)
        for label, (run, among) in groups.items():
            if len(values[label]):
                panel.plot(np.percentile(values[label], ranks), ranks, color=colours[label])
                if len(targets := (each := run[_TARGETS[column]][among])[each > 0]):
                    moments = [np.median(targets)] * 2
                    panel.plot(moments, [0, 100], "--", color=colours[label], lw=1, gid="target")
        panels[name] = _svg(panel, logarithmic="x")
    return _unless_empty(panels, groups.values(), colours, "target, or its median where it varies")


def by_length(run: Columns, among: Mask) -> str:
    """Plots each request's latencies against its prompt or output length."""
    implied_ms = run["ttft_target_ms"] + (run["output_tokens"] - 1) * run["tpot_target_ms"]
    whole_ms = np.where(run["streamed"] == 1, np.nan, implied_ms)
    total_ms = np.where(np.isnan(run["total_target_ms"]), whole_ms, run["total_target_ms"])
    panels: dict[str, str | None] = {}
    for (column, name), length, targets_ms in zip(
        _LATENCIES.items(),
        ("prompt_tokens", "output_tokens", "output_tokens"),
        (run["ttft_target_ms"], run["tpot_target_ms"], total_ms),
        strict=True,
    ):
        rows = np.flatnonzero(among & (run[column] > 0) & (run[length] > 0))
        if len(rows := rows[:: 1 + len(rows) // _MAX_DOTS]) < _MIN_POINTS:
            panels[name] = None
            continue
        panel = _panel(length.replace("_", " "), f"{name}, ms")
        for is_good, colour in ((1, _GOOD), (0, _MISSED)):
            own = rows[run["good"][rows] == is_good]
            panel.plot(run[length][own], run[column][own], ".", ms=4, alpha=0.6, color=colour)
        for number in np.unique(run["class"][rows]):
            own = rows[(run["class"][rows] == number) & (targets_ms[rows] > 0)]
            _draw_target(panel, run[length][own], targets_ms[own])
        panels[name] = _svg(panel, logarithmic="xy")
    if not any(panels.values()):
        return ""  # the plots above have said why
    drawn = [svg for svg in panels.values() if svg]
    return _figure({"good": _GOOD, "missed": _MISSED}, drawn, "target")


def _draw_target(panel: Axes, lengths: Floats, targets_ms: Floats) -> None:
    """Draws a line fitted to the targets, which are linear in the length apart from noise."""
    if len(np.unique(lengths)) > 1:
        grid = np.geomspace(lengths.min(), lengths.max())
        line_ms = np.polyval(np.polyfit(lengths, targets_ms, 1), grid).clip(targets_ms.min())
        panel.plot(grid, line_ms, "--", color=_INK, linewidth=1, gid="target")
    elif len(lengths):
        panel.plot(lengths[:1], np.median(targets_ms), "_", color=_INK, ms=40, gid="target")


def time_spent(by_class: Mapping[str, TimeSpent]) -> str:
    phases = phases_in(by_class)
    html = _legend({phase.replace("_", " "): _PHASE_COLOURS[phase] for phase in phases}, None)
    for title, shown in (("To the last token", phases), ("To the first token", phases[:-1])):
        rows = {name: [getattr(each, p) for p in shown] for name, each in by_class.items()}
        longest_ms, bars = max(map(sum, rows.values())) or 1, ""
        for name, parts_ms in rows.items():
            pieces = "".join(
                f'<i style="background:{_PHASE_COLOURS[phase]};width:{ms / longest_ms:.2%}"></i>'
                for phase, ms in zip(shown, parts_ms, strict=True)
            )
            bars += f'<span>{escape(name)}</span><span class="bar">{pieces}</span>'
            bars += f'<span class="figure">{sum(parts_ms):,.0f} ms</span>'
        html += f'<p class="note">{title}</p><div class="bars">{bars}</div>'
    return html


def sweep(result: SweepResult) -> str:
    unit = "requests at once" if result.dimension == "concurrency" else f"{result.dimension} tokens"
    loads = dict(zip(sorted({point.load for point in result.points}), cycle(_SERIES)))
    in_order, panels = sorted(result.points, key=lambda point: point.value), []
    for column, name in _LATENCIES.items():
        if not (known := [point for point in in_order if getattr(point, column) is not None]):
            panels.append(_note(f"There is no plot of {name}, as no answer had two tokens."))
            continue
        panel = _panel(unit, f"{name}, ms")
        for load, colour in loads.items():
            own = [point for point in known if point.load == load]
            panel.plot([p.value for p in own], [getattr(p, column) for p in own], "o-", c=colour)
        panel.set_ylim(0, 1.1 * panel.dataLim.ymax or 1)
        panels.append(_svg(panel, logarithmic="x"))
    legend = {f"beside {n} other answers" if n else "idle": colour for n, colour in loads.items()}
    return _figure(legend, panels, None)


def _unless_empty(
    panels: Mapping[str, str | None],
    groups: Iterable[tuple[Columns, Mask]],
    legend: Mapping[str, str],
    target: str,
) -> str:
    served = [(run, among & run.has_outcome(Outcome.OK)) for run, among in groups]
    num_served = sum(among.sum() for _, among in served)
    if not num_served:
        reason = "no request was served"
    elif num_served < _MIN_POINTS:
        reason = f"fewer than {_MIN_POINTS} requests were served"
    elif not any(run["streamed"][among].any() for run, among in served):
        reason = "the replies were not streamed, so their tokens' times cannot be seen"
    else:
        reason = "too few answers had the tokens that it takes"
    missing = " or ".join(name for name, svg in panels.items() if svg is None)
    why = _note(f"There is no plot of {missing}, as {reason}.") if missing else ""
    drawn = [svg for svg in panels.values() if svg]
    return _figure(legend, [*drawn, why], target) if drawn else why


def _note(sentence: str) -> str:
    return f'<p class="note">{sentence}</p>'


def _figure(legend: Mapping[str, str], panels: list[str], target: str | None) -> str:
    html = "".join(panels)
    shown = target if 'class="target"' in html else None
    return f'{_legend(legend, shown)}<div class="panels">{html}</div>'


def _legend(colours: Mapping[str, str], target: str | None) -> str:
    keys = [f'<i style="background:{colour}"></i>{escape(n)}' for n, colour in colours.items()]
    keys += [f'<i class="target"></i>{target}'] if target else []
    return f'<div class="legend">{"".join(f"<span>{key}</span>" for key in keys)}</div>'


def _panel(x_label: str, y_label: str, width: float = 3.6) -> Axes:
    panel = Figure(figsize=(width, 2.6), layout="constrained").subplots()
    panel.set(xlabel=x_label, ylabel=y_label)
    return panel


def _svg(panel: Axes, logarithmic: str = "", labelled: str = "") -> str:
    """Draws the panel. The axes in `labelled` have their ticks already."""
    for name in "xy".replace(labelled, ""):
        axis, (low, high) = getattr(panel, f"{name}axis"), getattr(panel.dataLim, f"interval{name}")
        # over a smaller range, a log scale has too few ticks
        if name in logarithmic and 0 < 30 * low < high:
            panel.set(**{f"{name}scale": "log"})
            axis.set_major_locator(
                LogLocator(subs=(1, 3) if high < 200 * low else (1,), numticks=5)
            )
            axis.set_minor_formatter(NullFormatter())
        else:
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    figure = panel.get_figure(root=True)
    assert figure
    figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata={"Date": None})
    label = escape(f"{panel.get_ylabel()} against {panel.get_xlabel()}")
    svg = f'<svg role="img" aria-label="{label}"' + text.getvalue().partition("<svg")[2]
    return svg.replace(_INK, "currentColor").replace('id="target"', 'class="target"')
