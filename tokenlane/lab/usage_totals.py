"""Adds up the hourly totals of one or more usage stores."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenlane.lab.clock_time import TimeRange, iso, local
from tokenlane.lab.history import numbers_in
from tokenlane.lab.jobs import LabError
from tracing.usage import NONE
from tracing.usage_store import COUNTS, HOUR_S, check_version, store_path

GROUPINGS: dict[str, Callable[[sqlite3.Row], object]] = {
    "hour": lambda row: iso(row["hour_unix_s"]),
    "day": lambda row: local(row["hour_unix_s"]).strftime("%Y-%m-%d"),
    "month": lambda row: local(row["hour_unix_s"]).strftime("%Y-%m"),
    "tenant": lambda row: row["tenant"] or NONE,
    "model": lambda row: row["model"] or NONE,
    "class": lambda row: row["class"] or NONE,
    "hosted": lambda row: bool(row["hosted"]),
}


def find_stores(paths: Sequence[Path]) -> list[Path]:
    """The stores of all the workers behind each records path. A path may also be a store."""
    stores = []
    for given in paths:
        found = [given] if given.suffix == ".db" and given.is_file() else []
        for each in [] if found else given.parent.glob("usage-*.db"):
            if numbers_in(each.name.removeprefix("usage-").removesuffix(".db"), given):
                found.append(each)
        if not found:
            raise LabError(
                f"{store_path(given)} does not exist. `serve` keeps usage there when it writes "
                f"records to {given}; for other records, use `report --csv`"
            )
        stores += found
    return list(dict.fromkeys(each.resolve() for each in stores))


def add_up(stores: Sequence[Path], period: TimeRange, by: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each group.

    An hour counts if it begins in the period, so that periods which adjoin never share one.
    """
    totals: defaultdict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0] * len(COUNTS))
    for row in (row for store in stores for row in _rows(store, period)):
        counts = totals[tuple(GROUPINGS[name](row) for name in by)]
        for place, name in enumerate(COUNTS):
            counts[place] += row[name]
    names = *by, *COUNTS
    return [dict(zip(names, (*key, *totals[key]), strict=True)) for key in sorted(totals)]


def from_whole_hour(period: TimeRange) -> TimeRange:
    """The period from the start of its first hour, so that `--since 10m` is not empty."""
    return period._replace(since_s=max(0, period.since_s) // HOUR_S * HOUR_S)


def _rows(store: Path, period: TimeRange) -> list[sqlite3.Row]:
    query = "SELECT * FROM usage WHERE hour_unix_s >= ? AND hour_unix_s < ?"
    try:
        with contextlib.closing(sqlite3.connect(store)) as connection:
            connection.row_factory = sqlite3.Row
            return connection.execute(query, period).fetchall() if check_version(connection) else []
    except sqlite3.Error as error:
        raise LabError(f"{store}: {error}") from None
