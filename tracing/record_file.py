"""The files behind one records path, which several processes may write at once.

The path itself is the newest file, and older ones are PATH.1, PATH.2 and so on. Each file has one
writer, which holds a lock on it, and which goes on in it when another process moves it aside.
"""

import contextlib
import fcntl
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from tracing.settings import RecordSettings

# A file without a lock may still have a writer, as not every file system or release takes one.
_ABANDONED_AFTER_S = 60.0


class RecordFile:
    """This process's file. Each method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None

    def make_room(self, num_bytes: int, settings: RecordSettings) -> bool:
        """Starts a new file if that is needed, and returns whether the file is empty."""
        max_file_bytes = settings.max_file_mb * 2**20
        if self._file:
            own = os.fstat(self._file.fileno())
            is_full = own.st_size and own.st_size + num_bytes > max_file_bytes
            if own.st_nlink and not is_full and not self._is_path_free(own):
                return not own.st_size
        self.close()
        with self.path.with_name(f".{self.path.name}.lock").open("ab") as rotating:
            _lock(rotating)
            if self.path.exists() and (self.path.stat().st_size or _is_in_use(self.path)):
                self._move_aside(max_file_bytes * (settings.max_files - 1))
            self._file = self.path.open("ab", buffering=0)
            _lock(self._file)
        return True

    def append(self, lines: bytes) -> None:
        """Writes all of the lines or none, so that a full disk leaves no half of one."""
        assert self._file
        size_bytes, unwritten = os.fstat(self._file.fileno()).st_size, memoryview(lines)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            self._file.truncate(size_bytes)
            raise

    def close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()

    def _is_path_free(self, own: os.stat_result) -> bool:
        """Whether its file has been moved, as by logrotate, and no other process has the path."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return True
        is_written = found.st_size and time.time() - found.st_mtime < _ABANDONED_AFTER_S
        return not (os.path.samestat(found, own) or is_written or _is_in_use(self.path))

    def _move_aside(self, max_total_bytes: float) -> None:
        """Renumbers the files, and deletes the oldest of those that exceed the total."""
        files = files_of(self.path)
        total_bytes = sum(each.stat().st_size for each in files)
        for file in reversed(files):
            if total_bytes > max_total_bytes and file != self.path and not _is_in_use(file):
                total_bytes -= file.stat().st_size
                file.unlink()
            else:
                file.replace(f"{self.path}.{_number_of(file, self.path) + 1}")


def files_of(path: Path) -> list[Path]:
    """The path and its older files, the newest first."""
    pattern = re.compile(rf"{re.escape(path.name)}(\.[1-9][0-9]*)?")
    found = [each for each in path.parent.iterdir() if pattern.fullmatch(each.name)]
    return sorted(found, key=lambda each: _number_of(each, path))


def _number_of(file: Path, path: Path) -> int:
    return 0 if file == path else int(file.suffix[1:])


def _lock(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, fcntl.LOCK_EX)


def _is_in_use(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
