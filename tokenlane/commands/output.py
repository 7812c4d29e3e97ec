"""Prints a report to the terminal or as JSON, and writes its HTML page."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenlane.lab.files import check_writable, write_file
from tokenlane.lab.jobs import LabError
from tokenlane.report.page.document import Section, as_html, print_sections


def check_output(flag: str, path: Path | None, others: Sequence[Path | str | None]) -> None:
    """Refuses an output file that cannot be written, or that the command also uses otherwise."""
    if path is None:
        return
    if path.resolve() in [Path(each).resolve() for each in others if each]:
        raise LabError(f"{flag} would overwrite {path}, which this command also uses")
    check_writable(path)


def new_progress() -> Progress:
    """A bar on standard error, with the count and the time left."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True)


def show(title: str, sections: Sequence[Section], html: Path | None, as_json: object) -> None:
    """Prints `as_json` if it is given, and else the sections."""
    if html:  # written first, since a pipe into `head` may stop this process
        write_file(html, as_html(title, sections).encode())
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(as_json)))
    else:
        print_sections(sections)
    if html:
        typer.echo(f"The plots are in {html}", err=True)
