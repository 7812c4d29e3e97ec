"""Appends records to a file from a thread of its own, and rotates it."""

import contextlib
import logging
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec
from xxhash import xxh3_64_intdigest

from tracing.fleet_snapshots import FleetSnapshots
from tracing.records import BackendRecord, Header, record_of
from tracing.settings import RecordSettings
from tracing.timeline import Timeline

log = logging.getLogger("tokenlane.tracing")

_MAX_QUEUED = 2000
_CLOSE_WAIT_S = 5.0


class RecordLog:
    def __init__(
        self,
        settings: RecordSettings,
        header: Header,
        started_at: float,
        counts: Counter[str],
        secret: int,
        take_fleet: Callable[[], list[BackendRecord]],
    ) -> None:
        """`counts` says what became of each: written, failed, or dropped at a full queue.

        `secret` keys the prefix hashes, so that nobody can test a guess at a prompt against them.
        """
        assert settings.path
        self.settings = settings
        self.header = header
        self._written_header: Header | None = None
        self._path = Path(settings.path)
        self._started_at = started_at
        self._counts = counts
        self._secret = secret
        self._snapshots = FleetSnapshots(take_fleet)
        self._queue: queue.SimpleQueue[tuple[Timeline, list[BackendRecord]] | None] = (
            queue.SimpleQueue()
        )
        self._file: BinaryIO | None = None
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="records", daemon=True)
        self._thread.start()

    def put(self, timeline: Timeline) -> None:
        if self._queue.qsize() < _MAX_QUEUED:
            self._queue.put((timeline, self._snapshots.for_next_record(timeline.ended_at)))
        else:
            self._counts["dropped"] += 1

    def close(self) -> None:
        """Blocks until the rest is written, for a few seconds at most."""
        self._queue.put(None)
        self._thread.join(_CLOSE_WAIT_S)

    def _run(self) -> None:
        while queued := self._queue.get():
            timeline, fleet = queued
            record = record_of(timeline, self._started_at)
            record.fleet = fleet
            record.prefix_hashes = [
                xxh3_64_intdigest(each.to_bytes(8), self._secret) >> 16
                for each in record.prefix_hashes
            ]
            try:
                self._write(msgspec.json.encode(record) + b"\n")
            except OSError as error:
                self._counts["failed"] += 1
                if not self._is_failing:
                    log.error("records cannot be written to %s: %s", self._path, error.strerror)
                self._is_failing = True
            else:
                self._counts["written"] += 1
                if self._is_failing:
                    log.info("records are being written again")
                self._is_failing = False
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _write(self, line: bytes) -> None:
        size_bytes = self._size_bytes()
        if not self._file or size_bytes is None or size_bytes >= self.settings.max_file_mb * 2**20:
            self._file, size_bytes = self._next_file(), 0
        if self._is_failing or not size_bytes or self.header != self._written_header:
            # A header may come again anywhere, and a failed write may have left half a line.
            self._written_header = self.header
            header = msgspec.json.encode(self._written_header) + b"\n"
            line = (b"\n" if self._is_failing and size_bytes else b"") + header + line
        self._file.write(line)

    def _size_bytes(self) -> int | None:
        """The open file's size, or None if it has been moved or deleted, as by logrotate."""
        with contextlib.suppress(FileNotFoundError):
            found = self._path.stat()
            if self._file and os.path.samestat(found, os.fstat(self._file.fileno())):
                return found.st_size
        return None

    def _next_file(self) -> BinaryIO:
        """Opens a new file. An earlier run's file is moved aside as a full one would be."""
        if self._file:
            self._file.close()
            self._file = None
        if self._path.exists() and self._path.stat().st_size:
            older = [f"{self._path}.{n}" for n in range(1, self.settings.max_files)]
            names = [self._path, *map(Path, older)]
            for newer_name, older_name in zip(names[-2::-1], names[:0:-1], strict=True):
                with contextlib.suppress(FileNotFoundError):
                    newer_name.replace(older_name)
        return self._path.open("ab", buffering=0)
