"""Where a report goes: to the terminal or as JSON, and to an HTML file."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer

from tokenlane.lab.files import check_writable, write_file
from tokenlane.lab.jobs import LabError
from tokenlane.report.page.document import Section, as_html, print_sections


def check_output(flag: str, path: Path | None, others: Sequence[Path | str | None]) -> None:
    """Refuses an output file that cannot be written, or that is one of the command's others."""
    if path is None:
        return
    if path.resolve() in [Path(each).resolve() for each in others if each]:
        raise LabError(f"{flag} would overwrite {path}, which this command also uses")
    check_writable(path)


def show(title: str, sections: Sequence[Section], html: Path | None, as_json: object) -> None:
    if html:  # first, since a reader such as `head` may close the output
        write_file(html, as_html(title, sections).encode())
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(as_json)))
    else:
        print_sections(sections)
    if html:
        typer.echo(f"The plots are in {html}", err=True)
