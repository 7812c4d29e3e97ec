"""Writes records, from a thread of its own."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from tracing.record_file import RecordFile
from tracing.records import BackendRecord, Header, Record
from tracing.settings import RecordSettings
from tracing.timeline import Prefix

_INTERVAL_S = 30.0
_GROWTH = 1.25
log = logging.getLogger("tokenlane.tracing")

# A whole queue of requests may end at once, so the lower bound holds only while a write hangs.
_MAX_QUEUED, _MAX_QUEUED_IN_STALL = 200_000, 20_000
_STALL_S = 5.0
# Each write gives up the GIL, so a busy process must write many records at once.
_MAX_BATCH_BYTES = 256 << 10
_MIN_BATCHES_PER_FILE = 8


class FleetSnapshots:
    """Schedules the snapshots, often at first so that even a short run records what it learnt."""

    def __init__(self, take: Callable[[], list[BackendRecord]]) -> None:
        self._take = take
        self._num_records = 0
        self._due_number = self._due_at = 0.0

    def for_next_record(self, now: float) -> list[BackendRecord]:
        """The snapshot for the next record, which is empty unless one is due."""
        self._num_records += 1
        if self._num_records < self._due_number and now < self._due_at:
            return []
        self._due_number, self._due_at = self._num_records * _GROWTH, now + _INTERVAL_S
        return self._take()


class RecordLog:
    def __init__(
        self,
        settings: RecordSettings,
        header: Header,
        counts: Counter[str],
        secret: int,
        take_fleet: Callable[[], list[BackendRecord]],
    ) -> None:
        """`counts` says what became of each: written, failed, or dropped behind a stalled disk.

        `secret` keys the prefix hashes, so that nobody can test a guess at a prompt against them.
        """
        assert settings.path
        self.settings = settings
        self.header = header
        self._written_header: Header | None = None
        self._file = RecordFile(Path(settings.path))
        self._counts = counts
        self._secret = secret
        self._snapshots = FleetSnapshots(take_fleet)
        self._queue: queue.SimpleQueue[tuple[Record, Prefix] | None] = queue.SimpleQueue()
        self._writing_since = math.inf
        self._is_losing = False
        self._thread = threading.Thread(target=self._run, name="records", daemon=True)
        self._thread.start()

    def put(self, record: Record, prefix: Prefix, now: float) -> None:
        if self._queue.qsize() >= (_MAX_QUEUED_IN_STALL if self._is_stalled() else _MAX_QUEUED):
            self._note_loss("dropped", 1, "the disk does not keep up")
        else:
            self._queue.put((replace(record, fleet=self._snapshots.for_next_record(now)), prefix))

    def close(self) -> None:
        """Blocks until the rest is written, unless the disk has stalled."""
        self._queue.put(None)
        while self._thread.is_alive():
            if self._is_stalled():
                log.error("%d or more records are lost to a stalled disk", self._queue.qsize())
                return
            self._thread.join(_STALL_S / 10)

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._writing_since > _STALL_S

    def _run(self) -> None:
        lines, num_bytes = [], 0
        while queued := self._queue.get():
            lines.append(self._line_of(*queued))
            num_bytes += len(lines[-1])
            file_share_bytes = self.settings.max_file_mb * 2**20 / _MIN_BATCHES_PER_FILE
            if num_bytes >= min(_MAX_BATCH_BYTES, file_share_bytes) or self._queue.empty():
                self._write(lines)
                lines, num_bytes = [], 0
        if lines:
            self._write(lines)
        with contextlib.suppress(OSError):
            self._file.close()

    def _line_of(self, record: Record, prefix: Prefix) -> bytes:
        hashes, record.prefix_tokens = prefix()
        record.prefix_hashes = [
            xxh3_64_intdigest(each.to_bytes(8), self._secret) >> 16 for each in hashes
        ]
        return msgspec.json.encode(record) + b"\n"

    def _write(self, lines: list[bytes]) -> None:
        data, header, self._writing_since = b"".join(lines), self.header, time.monotonic()
        try:
            if self._file.make_room(len(data), self.settings) or header != self._written_header:
                data = msgspec.json.encode(header) + b"\n" + data  # a header may come anywhere
            self._file.append(data)
        except OSError as error:
            self._note_loss("failed", len(lines), error.strerror)
        else:
            self._counts["written"] += len(lines)
            if self._is_losing:
                log.info("records are being written again")
            self._written_header, self._is_losing = header, False
        self._writing_since = math.inf

    def _note_loss(self, how: str, num_records: int, why: str | None) -> None:
        self._counts[how] += num_records
        if not self._is_losing:
            log.error("records cannot be written to %s: %s", self._file.path, why)
        self._is_losing = True
