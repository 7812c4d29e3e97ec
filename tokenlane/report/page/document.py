"""A report's parts, and their two renderings: for a terminal, and as one HTML file."""

import re
from collections.abc import Callable, Sequence
from html import escape
from importlib.resources import files
from typing import Literal, NamedTuple

from rich import box, table
from rich.console import Console

from tokenlane.lab.tables import plain_console
from tokenlane.report.page.terms import TERMS

# On a phone, a table with more columns than this shows each row as a card.
_NARROW_COLUMNS = 3


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_labels: int = 1
    """The number of leading columns that hold labels. The rest hold figures."""


class Plot(NamedTuple):
    draw: Callable[[], str]
    """Draws the plot as HTML. It is never called for a terminal."""


class Paragraph(NamedTuple):
    kind: Literal["heading", "point", "step", "command", "note"]
    text: str


Part = str | Paragraph | Table | Plot


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]
    tone: str = ""
    """`good`, `warning` or `bad`, for a section that gives a verdict."""


_COLOURS = {"good": " green", "warning": " yellow", "bad": " red"}
_IN_A_TERMINAL = {
    "heading": ("\n", "bold"),
    "point": ("  - ", ""),
    "step": ("", ""),
    "command": ("    ", "cyan"),
    "note": ("", "dim"),
}
_TAGS = {"heading": "h3", "command": "pre"}


def print_sections(sections: Sequence[Section]) -> None:
    console = plain_console()
    for section in sections:
        console.print(
            f"\n{_printable(section.title)}", style=f"bold{_COLOURS.get(section.tone, '')}"
        )
        for part in section.parts:
            if isinstance(part, str):
                console.print(_printable(part), soft_wrap=True)
            elif isinstance(part, Paragraph):
                lead, style = _IN_A_TERMINAL[part.kind]
                console.print(lead + _printable(part.text), style=style, soft_wrap=True)
            elif isinstance(part, Table):
                _print_table(console, part)


def _print_table(console: Console, part: Table) -> None:
    shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, heading in enumerate(part.headings):
        is_label = number < part.num_labels
        shown.add_column(heading, justify="left" if is_label else "right", overflow="fold")
    for row in part.rows:
        shown.add_row(*map(_printable, row))
    console.print(shown)


def _printable(text: str) -> str:
    """Replaces control codes, which a client could put in a model name to drive a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def as_html(title: str, sections: Sequence[Section]) -> str:
    style = files(__package__).joinpath("style.css").read_text()
    unexplained, body = dict(TERMS), ""
    for section in sections:
        html = f"<h2>{escape(section.title)}</h2>{''.join(map(_part_as_html, section.parts))}"
        body += f'<section class="{section.tone}">{html}{_explain(html, unexplained)}</section>\n'
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>\n{body}</html>"
    )


def _explain(html: str, unexplained: dict[str, str]) -> str:
    """Defines the terms that appear here for the first time, and takes them off the list."""
    words, items = re.sub("<[^>]*>", " ", html), ""
    for term in list(unexplained):
        if re.search(rf"\b{re.escape(term)}(s|ed)?\b", words, re.IGNORECASE):
            words += f" {unexplained[term]}"  # a definition may use a later term
            items += f"<div><dt>{term}</dt> <dd>{escape(unexplained.pop(term))}</dd></div>"
    return f"<dl>{items}</dl>" if items else ""


def _part_as_html(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{_with_code(part)}</p>"
    if isinstance(part, Paragraph):
        tag = _TAGS.get(part.kind, "p")
        text = escape(part.text) if part.kind == "command" else _with_code(part.text)
        return f'<{tag} class="{part.kind}">{text}</{tag}>'
    if isinstance(part, Plot):
        return f"<figure>{part.draw()}</figure>"

    def row_as_html(tag: str, cells: Sequence[str]) -> str:
        kinds = ["label" if n < part.num_labels else "figure" for n in range(len(cells))]
        return "".join(
            f'<{tag} class="{kind}" data-heading="{escape(heading)}">{escape(cell)}</{tag}>'
            for kind, heading, cell in zip(kinds, part.headings, cells, strict=True)
        )

    rows = "".join(f"<tr>{row_as_html('td', row)}</tr>" for row in part.rows)
    width = "wide" if len(part.headings) > _NARROW_COLUMNS else "narrow"
    head = f"<thead><tr>{row_as_html('th', part.headings)}</tr></thead>"
    return f'<table class="{width}">{head}<tbody>{rows}</tbody></table>'


def _with_code(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(text))
