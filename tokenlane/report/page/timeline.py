"""The sections on when things went wrong: the timeline, and each incident."""

from tokenlane.report.columns import Columns
from tokenlane.report.findings import Findings
from tokenlane.report.incidents import Incident
from tokenlane.report.page import plots
from tokenlane.report.page.document import Paragraph, Part, Plot, Section, Table
from tokenlane.report.page.verdict import verdict_section

_MAX_EVENTS, _MAX_NAMES = 30, 3


def timeline_section(run: Columns, findings: Findings) -> Section:
    incidents, events = findings.incidents, findings.events
    period = f"From {findings.start} to {findings.end}, there" if findings.start else "There"
    count = {0: "was no incident", 1: "was 1 incident"}.get(len(incidents))
    parts: list[Part] = [
        f"{period} {count or f'were {len(incidents)} incidents'}.",
        *(Paragraph("note", note) for note in findings.notes),
        Plot(lambda: plots.timeline(run, incidents, events)),
    ]
    if incidents:
        headings = ["from", "to", "cause", "classes", "tenants", "misses"]
        parts.append(Table(headings, list(map(_row, incidents)), num_labels=5))
    for event in events[-_MAX_EVENTS:]:
        parts.append(Paragraph("point", f"{event.at}: {event.text}"))
    if (num_more := len(events) - _MAX_EVENTS) > 0:
        parts.append(Paragraph("note", f"`--json` lists {num_more:,} earlier changes too."))
    return Section("Timeline", parts)


def incident_sections(findings: Findings) -> list[Section]:
    """A verdict for each incident, unless it is the one that the whole run has."""
    return [
        verdict_section(f"Incident at {_when(each.start, each.start_s)}", each.verdict)
        for each in findings.incidents
        if each.verdict is not findings.verdict
    ]


def _row(incident: Incident) -> list[str]:
    return [
        *(_when(incident.start, incident.start_s), _when(incident.end, incident.end_s)),
        "; ".join(incident.causes),
        *(_first_of(list(names)) for names in (incident.classes, incident.tenants)),
        f"{incident.misses:,} of {incident.requests:,}",
    ]


def _when(clock_time: str | None, at_s: float) -> str:
    return clock_time or f"{at_s:,.0f} s"


def _first_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
    return ", ".join(names[:_MAX_NAMES]) + more or "-"
