"""Where a report goes: to the terminal or as JSON, and to an HTML file."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer

from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import check_writable
from tokenlane.report.document import Section, as_html, print_sections


def check_html(html: Path | None, inputs: Sequence[Path] = ()) -> None:
    if html and html.resolve() in [path.resolve() for path in inputs]:
        raise LabError(f"--html would overwrite the records in {html}")
    if html:
        check_writable(html)


def show(title: str, sections: Sequence[Section], html: Path | None, as_json: object) -> None:
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(as_json)))
    else:
        print_sections(sections)
    if html:
        html.write_text(as_html(title, sections), encoding="utf-8")
        typer.echo(f"The plots are in {html}", err=True)
