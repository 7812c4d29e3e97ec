"""Finds the stretches of a run in which targets were missed, and what changed around them."""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Mask
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.causes import Cause
from tokenlane.report.diagnosis.diagnose import Diagnosis
from tokenlane.report.diagnosis.verdict import Verdict
from tokenlane.report.replay.recorded import ReplayOptions
from tokenlane.report.wording import listed

# Misses this few requests apart belong together, if there are this many of them in a row.
_MAX_GAP_REQUESTS, _MIN_CLUSTER = 10, 5
_MAX_PAUSE_S = 120.0
# An incident has this many misses, and they are this share of the requests of a minute or more.
_MIN_MISSES, _MIN_MISS_SHARE, _MIN_WINDOW_S = 20, 0.05, 60.0
_MAX_NAMES = 50
_MAX_STRETCH_RECORDS = 100_000
_MAX_INCIDENTS, _MAX_REPLAYED = 20, 5
_LEAD_IN_S, _SHORT_RUN_S = 120.0, 900.0
# Workers start, reload and notice a backend within this time of each other.
_SAME_EVENT_S = 10.0


class Span(NamedTuple):
    """A stretch, in seconds from the run's first arrival."""

    start_s: float
    end_s: float

    def arrivals(self, run: Columns) -> Mask:
        return (run["arrived_s"] >= self.start_s) & (run["arrived_s"] <= self.end_s)


class Incident(Struct):
    start: str | None
    end: str | None
    """Clock times. A simulated run has none."""
    start_s: float
    end_s: float
    requests: int
    misses: int
    classes: dict[str, int]
    tenants: dict[str, int]
    """The misses of each, with the most first."""
    causes: list[Cause]
    verdict: Verdict


class Event(Struct):
    at: str | None
    at_s: float
    kind: Literal["start", "reload", "backends"]
    text: str


def find_spans(run: Columns, steady: Mask) -> list[Span]:
    """The incidents. Each class and tenant is searched too, as the others may hide its misses."""
    judged = steady & (run["good"] >= 0)
    spans = _spans_among(run, judged)
    for column in "class", "tenant":
        if len(run.names[column].in_order) > 1:
            for name, count in run.counts(column, judged & (run["good"] == 0)).most_common(
                _MAX_NAMES
            ):
                if count >= _MIN_MISSES:
                    spans += _spans_among(run, judged & run.has(column, name))
    return _merged(spans)


def _spans_among(run: Columns, among: Mask) -> list[Span]:
    rows = np.flatnonzero(among)
    rows = rows[np.argsort(run["arrived_s"][rows], kind="stable")]
    arrived_s, places = run["arrived_s"][rows], np.flatnonzero(run["good"][rows] == 0)
    ended_s = arrived_s + run["ended_ms"][rows] / 1000
    clusters = np.split(places, np.flatnonzero(np.diff(places) > _MAX_GAP_REQUESTS) + 1)
    spans = [
        Span(float(arrived_s[each[0]]), float(ended_s[each].max()))
        for each in clusters
        if len(each) >= _MIN_CLUSTER
    ]

    def is_incident(span: Span) -> bool:
        margin_s = max(0, _MIN_WINDOW_S - (span.end_s - span.start_s)) / 2
        ends = np.searchsorted(arrived_s, [span.start_s - margin_s, span.end_s + margin_s])
        num_misses = np.diff(np.searchsorted(places, ends))[0]
        return bool(num_misses >= max(_MIN_MISSES, _MIN_MISS_SHARE * (ends[1] - ends[0])))

    return list(filter(is_incident, _merged(spans)))


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start_s - merged[-1].end_s <= _MAX_PAUSE_S:
            merged[-1] = Span(merged[-1].start_s, max(merged[-1].end_s, span.end_s))
        else:
            merged.append(span)
    return merged


def _incident_of(run: Columns, span: Span, verdict: Verdict) -> Incident:
    within = span.arrivals(run) & (run["good"] >= 0)
    missed = within & (run["good"] == 0)
    return Incident(
        *(run.clock_time(span.start_s), run.clock_time(span.end_s)),
        *(span.start_s, span.end_s),
        requests=int(within.sum()),
        misses=int(missed.sum()),
        classes=dict(run.counts("class", missed).most_common()),
        tenants=dict(run.counts("tenant", missed).most_common()),
        causes=[each.cause for each in verdict.causes],
        verdict=verdict,
    )


def worst_stretch(run: Columns, spans: list[Span]) -> tuple[Columns, Mask]:
    """The details of a long run: those of its worst incident, or else of its end."""
    if spans:
        return _around(run, max(spans, key=lambda span: _num_misses(run, span)))
    arrived_s = np.sort(run["arrived_s"])[-_MAX_STRETCH_RECORDS:]
    return _around(run, Span(float(arrived_s.min()), float(arrived_s.max())))


def _around(run: Columns, span: Span) -> tuple[Columns, Mask]:
    """A stretch with a lead-in, whose requests load the fleet but are not judged."""
    arrived_s = np.sort(run["arrived_s"][span.arrivals(run)])[:_MAX_STRETCH_RECORDS]
    stretch = run.stretch(span.start_s - _LEAD_IN_S, float(arrived_s[-1]))
    start_s = span.start_s + (run.origin_unix_s or 0) - (stretch.origin_unix_s or 0)
    return stretch, stretch["arrived_s"] >= start_s - 0.001


def _num_misses(run: Columns, span: Span) -> int:
    return int((span.arrivals(run) & (run["good"] == 0)).sum())


def diagnose_incidents(
    run: Columns, spans: list[Span], verdict: Verdict, options: ReplayOptions
) -> list[Incident]:
    """Each incident with a verdict of its own, unless it is most of the run."""
    worst = sorted(spans, key=lambda span: -_num_misses(run, span))[:_MAX_INCIDENTS]
    incidents = []
    for rank, span in enumerate(worst):
        is_most = span.arrivals(run).mean() > 0.5 or run["arrived_s"].max() < _SHORT_RUN_S
        if verdict.cause != "healthy" and (is_most if run.is_detailed else not rank):
            incidents.append(_incident_of(run, span, verdict))
            continue
        stretch, during = _around(run, span) if run.can_be_read_again else (run, span.arrivals(run))
        warm_up_s = math.floor(stretch["arrived_s"][during].min() * 1000) / 1000
        own = options._replace(
            is_wanted=options.is_wanted and rank < _MAX_REPLAYED,
            flags=[*options.flags, f"--warm-up-s={warm_up_s}"]
            if stretch is not run
            else options.flags,
        )
        case = Case.of(stretch, during, own)
        if case.misses.is_healthy:  # it hit one class or tenant, so only those are judged
            case = Case.of(stretch, during & _of_sufferers(stretch, during), own)
        if (found := Diagnosis(case, own).verdict()).cause != "healthy":
            incidents.append(_incident_of(run, span, found))
    return sorted(incidents, key=lambda each: each.start_s)


def _of_sufferers(run: Columns, among: Mask) -> Mask:
    """The requests of the class, and of the tenant if there is one, with the most misses."""
    for column in "class", "tenant":
        for name, _ in run.counts(column, among & (run["good"] == 0)).most_common(1):
            among = among & run.has(column, name)
    return among


def find_events(run: Columns) -> list[Event]:
    """The starts and reloads of the proxy, and the backends that came and went."""
    if run.origin_unix_s is None or run.headers[-1].source != "serve":
        return []
    found: set[tuple[float, Literal["start", "reload", "backends"], str]] = set()
    for header in run.headers:
        found.add((header.started_unix_s - run.origin_unix_s, "start", "The proxy started."))
        if header.reloaded_unix_s:
            text = f"The config was reloaded, with routing by `{header.setup.get('routing')}`."
            found.add((header.reloaded_unix_s - run.origin_unix_s, "reload", text))
    for (_, before), (at_s, after) in pairwise(sorted(run.fleets, key=lambda each: each[0])):
        for names, verb in (after - before, "came into service"), (before - after, "left service"):
            if names:
                found.add(
                    (at_s, "backends", f"{listed([f'`{n}`' for n in sorted(names)])} {verb}.")
                )
    events: list[Event] = []
    for at_s, kind, text in sorted(found):
        is_repeat = any(e.text == text and at_s - e.at_s < _SAME_EVENT_S for e in events[-2:])
        if at_s > 0 and not is_repeat:
            events.append(Event(run.clock_time(at_s), at_s, kind, text))
    return events
