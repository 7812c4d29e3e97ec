"""The `usage` command."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from tokenlane.commands import options
from tokenlane.commands.output import check_output
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.clock_time import TimeRange
from tokenlane.lab.jobs import LabError
from tokenlane.lab.spreadsheets import write_csv
from tokenlane.lab.usage_totals import GROUPINGS, add_up, find_stores, from_whole_hour
from tokenlane.report.page.document import Paragraph, Part, Section, Table, print_sections
from tracing.usage_store import COUNTS


def usage(
    records: Annotated[
        list[Path],
        Argument(metavar="RECORDS...", help="The path that `serve` was given, for each replica."),
    ],
    since: options.Since = None,
    until: options.Until = None,
    by: Annotated[
        str, Option(metavar="KEY,...", help=f"Any of {', '.join(GROUPINGS)}.")
    ] = "tenant,model",
    as_json: options.AsJson = False,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the table, for a spreadsheet.")
    ] = None,
) -> None:
    """Say who used what, from hourly totals that outlast the records."""
    keys = list(dict.fromkeys(filter(None, map(str.strip, by.split(",")))))
    if unknown := [key for key in keys if key not in GROUPINGS]:
        fail(f"--by takes {', '.join(GROUPINGS)}, and not {unknown[0]}")
    with reporting(LabError):
        stores, period = find_stores(records), TimeRange.parse(since, until)
        check_output("--csv", csv, [*records, *stores])
        if since and since.strip()[-1].isalpha() and not since.strip().endswith("Z"):  # an age
            period = from_whole_hour(period)
        rows = add_up(stores, period, keys)
        if csv:
            write_csv(csv, [*keys, *COUNTS], [list(row.values()) for row in rows])
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(rows)))
        return
    shown = [name for name in COUNTS if name != "estimated_requests"]
    cells = [[*(str(row[k]) for k in keys), *(f"{row[n]:,}" for n in shown)] for row in rows]
    headings = [name.replace("_", " ") for name in (*keys, *shown)]
    parts: list[Part] = [Table(headings, cells, len(keys)) if rows else "No request arrived then."]
    if count := sum(row["estimated_requests"] for row in rows):
        note = f"The backends gave no usage for {count:,} requests, so their tokens are estimates."
        parts.append(Paragraph("note", note))
    print_sections([Section(f"Usage {period.in_words()}".strip(), parts)])
