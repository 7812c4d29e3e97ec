"""Where a report goes: to the terminal or as JSON, and to an HTML file."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer

from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import check_writable
from tokenlane.report.page.document import Section, as_html, print_sections


def check_html(html: Path | None, inputs: Sequence[Path] = ()) -> None:
    check_output("--html", html, inputs)


def check_output(flag: str, path: Path | None, others: Sequence[Path]) -> None:
    if path and path.resolve() in [each.resolve() for each in others]:
        raise LabError(f"{flag} would overwrite {path}, which this command also uses")
    if path:
        check_writable(path)


def show(title: str, sections: Sequence[Section], html: Path | None, as_json: object) -> None:
    if html:  # first, since a reader such as `head` may close the output
        write_output(html, as_html(title, sections).encode())
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(as_json)))
    else:
        print_sections(sections)
    if html:
        typer.echo(f"The plots are in {html}", err=True)


def write_output(path: Path, content: bytes) -> None:
    """A write that fails, as on a full disk, leaves no part of a file behind."""
    try:
        path.write_bytes(content)
    except OSError as error:
        if path.is_file():
            path.unlink()
        raise LabError(f"{path} cannot be written: {error.strerror}") from None
