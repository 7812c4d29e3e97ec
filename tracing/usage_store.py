"""Keeps hourly totals of usage in SQLite, where the rotation of records never deletes them."""

import logging
import sqlite3
import threading
from contextlib import closing
from operator import add
from pathlib import Path

from tracing.judge import Grade, Tokens
from tracing.records import Brief

VERSION = 1
HOUR_S = 3600
KEYS = "hour_unix_s", "tenant", "model", "class", "hosted"
COUNTS = (
    *("requests", "good", "errors", "refusals", "estimated_requests"),
    *("prompt_tokens", "cached_tokens", "output_tokens"),
)

log = logging.getLogger("tokenlane.tracing")

# A kill loses at most this much.
_WRITE_INTERVAL_S = 0.25
_MAX_CLOSE_S = 6.0
_CREATE = f"""
CREATE TABLE IF NOT EXISTS usage (
    hour_unix_s INTEGER, tenant TEXT, model TEXT, class TEXT, hosted INTEGER,
    {", ".join(f"{name} INTEGER" for name in COUNTS)},
    PRIMARY KEY ({", ".join(KEYS)})
) WITHOUT ROWID"""
_ADD = f"""
INSERT INTO usage VALUES ({", ".join("?" * len(KEYS + COUNTS))})
ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)}"""

_Totals = dict[tuple[object, ...], tuple[int, ...]]


def store_path(records_path: Path) -> Path:
    """The store beside a records path. Its name begins apart, so that `run*` finds only records."""
    return records_path.with_name(f"usage-{records_path.name}.db")


def check_version(connection: sqlite3.Connection) -> int:
    """The store's version, which is 0 while it is empty. Raises sqlite3.Error for a later one."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise sqlite3.DatabaseError(f"it is of version {version}; upgrade Tokenlane")
    return version


class UsageStore:
    """Adds up in memory, and writes from a thread. What cannot be written is kept until it can."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: _Totals = {}
        self._lock, self._is_closing = threading.Lock(), threading.Event()
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="usage", daemon=True)
        self._thread.start()

    def add(self, record: Brief, model: str, grade: Grade, tokens: Tokens, unix_s: float) -> None:
        hour_unix_s = int(unix_s // HOUR_S * HOUR_S)
        key = hour_unix_s, record.tenant or "", model, record.class_name or "", record.hosted
        results = grade is Grade.GOOD, grade is Grade.FAILED, grade is Grade.REFUSED
        is_estimated = record.tokens_estimated and tokens.prompt > 0
        self._keep(key, (1, *results, is_estimated, tokens.prompt, tokens.cached, tokens.output))

    def close(self) -> None:
        """Blocks until the rest is written, unless the disk has stalled."""
        self._is_closing.set()
        self._thread.join(_MAX_CLOSE_S)

    def _keep(self, key: tuple[object, ...], counts: tuple[int, ...]) -> None:
        with self._lock:
            earlier = self._unwritten.get(key)
            self._unwritten[key] = tuple(map(add, earlier, counts)) if earlier else counts

    def _run(self) -> None:
        while not self._is_closing.wait(_WRITE_INTERVAL_S):
            self._write()
        self._write()

    def _write(self) -> None:
        with self._lock:
            totals, self._unwritten = self._unwritten, {}
        if not totals:
            return
        try:
            with closing(sqlite3.connect(self._path)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                if not check_version(connection):
                    connection.execute(_CREATE)
                    connection.execute(f"PRAGMA user_version = {VERSION}")
                connection.executemany(_ADD, [key + counts for key, counts in totals.items()])
        except sqlite3.Error as error:
            if not self._is_failing:
                log.error("usage cannot be written to %s, and is kept: %s", self._path, error)
            for key, counts in totals.items():
                self._keep(key, counts)
            self._is_failing = True
        else:
            self._is_failing = False
