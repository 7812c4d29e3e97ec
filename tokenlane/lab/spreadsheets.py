"""Reads CSV files as spreadsheets save them, and writes ones that they read rightly."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from dateutil import parser

from tokenlane.lab.files import write_file
from tokenlane.lab.jobs import LabError

Lines = Sequence[tuple[int, str]]
Column = list[tuple[int, str]]
"""The cells of a column, each with its line number."""
Names = TypeVar("Names", bound=tuple[str, ...])

_MAX_TITLE_LINES = 30
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_THREE_DECIMALS = re.compile(r"\d+[.,]000")
_ORDERS: dict[str, dict[str, Any]] = {
    "year": {"yearfirst": True},
    "day": {"dayfirst": True},
    "month": {},
}
"""For the part that a date begins with, the parser's options."""
_NUMBER = re.compile(r"\d+([.,]\d+)?(e[+-]?\d\d?)?", re.IGNORECASE)
_MAX_UNIX_S = 1e10
_SERIAL_DAYS = 43_000, 55_000  # the years 2017 to 2050
# Matches a name that a spreadsheet would take for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I
)
_TIME_COLUMNS = "hour", "day", "month"
_A_TIME = "a time such as 2023-11-16 18:15:46.680"


def write_csv(path: Path, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    def shown(heading: str, value: object) -> object:
        if isinstance(value, str) and heading not in _TIME_COLUMNS and _NOT_TEXT.match(value):
            return f"'{value}"
        return f"{value:.2f}" if isinstance(value, float) else value

    writer = csv.writer(text := io.StringIO())
    writer.writerows([headings, *(map(shown, headings, row) for row in rows)])
    write_file(path, text.getvalue().encode("utf-8-sig"))  # the mark tells a spreadsheet of UTF-8


def plain_name(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


def read_columns(lines: Lines, choices: Sequence[Names]) -> tuple[Names, list[Column]]:
    """Reads one of these sets of columns, and says which.

    The header is the first line that names the most of a set, so titles and `sep=` may precede it.
    """

    def num_named(choice: tuple[int, Names]) -> int:
        return len(set(map(plain_name, choice[1])) & set(_header(lines[choice[0]][1])[1]))

    place, wanted = max(product(range(min(len(lines), _MAX_TITLE_LINES)), choices), key=num_named)
    header_number, header = lines[place]
    if num_named((place, wanted)) < 2:
        sets = "; or ".join(", ".join(each) for each in choices)
        raise LabError(
            f"line {header_number} is neither a JSON object nor a header with the columns {sets}"
        )
    delimiter, names = _header(header)
    for name in wanted:
        if names.count(plain_name(name)) != 1:
            kind = f"a CSV header that names the column {name} once"
            raise LabError(f"line {header_number} is neither a JSON object nor {kind}")
    rows = []
    for number, line in lines[place + 1 :]:
        if any((cells := _cells(line, delimiter))[len(names) :]):
            raise LabError(f"line {number} has more values than there are columns")
        if any(cells):
            rows.append((number, cells + [""] * len(names)))
    places = [names.index(plain_name(name)) for name in wanted]
    return wanted, [[(number, cells[at]) for number, cells in rows] for at in places]


def without_separators(column: Column, name: str) -> Column:
    """Removes thousands separators from a column of whole numbers."""
    if column and all(_THREE_DECIMALS.fullmatch(cell) for _, cell in column):
        number, cell = column[0]
        raise LabError(
            f"line {number}: {name} is {cell!r}, which may have decimals or thousands;"
            " save that column with neither"
        )
    return [
        (number, re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell)
        for number, cell in column
    ]


def timestamps_s(column: Column, name: str, usually_dates: bool) -> list[float]:
    """Reads a column of dates with times, or of plain seconds.

    All dates must have their parts in one order. If two orders fit and disagree, it is refused.
    """
    if column and _NUMBER.fullmatch(column[0][1]):
        return _seconds(column, name, usually_dates)
    readings: dict[str, list[float]] = {order: [] for order in _ORDERS}
    for number, cell in column:
        for order in list(readings):
            if (timestamp_s := _timestamp_s(cell, order)) is None:
                del readings[order]
            else:
                readings[order].append(timestamp_s)
        if not readings:
            raise LabError(f"line {number}: {name} must be {_A_TIME}, not {cell!r:.60}")
    first, *others = readings.values()
    if any(other != first for other in others):
        number, cell = column[0]
        raise LabError(
            f"line {number}: {name} must be {_A_TIME}, not {cell!r:.60},"
            " in which either number may be the day"
        )
    return first


def _seconds(column: Column, name: str, usually_dates: bool) -> list[float]:
    for number, cell in column:
        if not _NUMBER.fullmatch(cell):
            raise LabError(f"line {number}: {name} must be a number of seconds, not {cell!r:.60}")
    seconds = [float(cell.replace(",", ".")) for _, cell in column]
    if max(seconds) > _MAX_UNIX_S:
        doubt = "milliseconds or less; give seconds"
    elif usually_dates and _SERIAL_DAYS[0] < min(seconds) <= max(seconds) < _SERIAL_DAYS[1]:
        doubt = "a spreadsheet's count of days; save the column as dates, or count seconds from 0"
    else:
        return seconds
    raise LabError(f"line {column[0][0]}: {name} is {column[0][1]}, which may be {doubt}")


def _timestamp_s(cell: str, order: str) -> float | None:
    """The time in a cell, if it has a whole date that begins with that part."""
    try:
        moment: datetime = parser.parse(cell, default=datetime.min, **_ORDERS[order])
    except (ValueError, OverflowError):
        return None
    # The parser takes an order as a hint only, and tries another without saying so.
    first = re.match(r"\d{1,4}", cell)
    if moment.year == 1 or (first and int(first[0]) % 100 != getattr(moment, order) % 100):
        return None
    if order == "year" and re.match(r"\d\d\W[a-z]", cell, re.IGNORECASE):
        return None  # in 16-Nov-23, as spreadsheets write it, the day comes first
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _header(line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=line.count)
    return delimiter, [plain_name(cell) for cell in _cells(line, delimiter)]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error as error:
        raise LabError(f"it is not CSV: {error}") from None
