"""A report's parts, and their two renderings: for a terminal, and as one HTML file."""

import re
from collections.abc import Callable, Sequence
from html import escape
from importlib.resources import files
from typing import NamedTuple

from rich import box, table

from tokenlane.lab.tables import plain_console


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_labels: int = 1
    """The columns after these hold figures."""


class Plot(NamedTuple):
    draw: Callable[[], str]
    """Gives SVG. A terminal never calls it."""


class Section(NamedTuple):
    title: str
    parts: Sequence[str | Table | Plot]
    tone: str = ""
    """`good` or `bad`, for a section that gives a verdict."""


def print_sections(sections: Sequence[Section]) -> None:
    console = plain_console()
    for section in sections:
        colour = {"good": " green", "bad": " red"}.get(section.tone, "")
        console.print(f"\n{_printable(section.title)}", style=f"bold{colour}")
        for part in section.parts:
            if isinstance(part, str):
                console.print(_printable(part))
            elif isinstance(part, Table):
                shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
                for number, heading in enumerate(part.headings):
                    is_label = number < part.num_labels
                    shown.add_column(
                        heading, justify="left" if is_label else "right", overflow="fold"
                    )
                for row in part.rows:
                    shown.add_row(*map(_printable, row))
                console.print(shown)


def as_html(title: str, sections: Sequence[Section]) -> str:
    style = files(__package__).joinpath("style.css").read_text()
    body = "".join(
        f'<section class="{section.tone}"><h2>{escape(section.title)}</h2>'
        f"{''.join(map(_part_as_html, section.parts))}</section>\n"
        for section in sections
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>\n{body}</html>"
    )


def _part_as_html(part: str | Table | Plot) -> str:
    if isinstance(part, str):
        return "<p>" + re.sub("`(.+?)`", r"<code>\1</code>", escape(part)) + "</p>"
    if isinstance(part, Plot):
        return f"<figure>{part.draw()}</figure>"

    def row_as_html(tag: str, cells: Sequence[str]) -> str:
        kinds = ["label" if n < part.num_labels else "figure" for n in range(len(cells))]
        pairs = zip(kinds, cells, strict=True)
        return (
            "<tr>" + "".join(f'<{tag} class="{k}">{escape(c)}</{tag}>' for k, c in pairs) + "</tr>"
        )

    rows = row_as_html("th", part.headings) + "".join(row_as_html("td", row) for row in part.rows)
    return f'<div class="scrolls"><table>{rows}</table></div>'


def _printable(text: str) -> str:
    """Clients choose model names, and a terminal would obey the control codes in one."""
    return "".join(character if character.isprintable() else "?" for character in text)
