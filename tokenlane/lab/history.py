"""Finds the files behind a records path, and the lines of a period in one of them."""

import contextlib
import math
import mmap
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec

from tokenlane.lab.clock_time import TimeRange
from tokenlane.lab.files import read_lines
from tracing.records import FORMAT, Brief, Header

_HEADER_START = 64
_SAME_RELOAD_S = 2.0
_NUM_PROBES = 256
_MIN_SEARCHED_BYTES, _PIECE_BYTES = 1 << 20, 1 << 24
# Records are written as requests end, so one that arrived in the period may come this much later.
_LONGEST_REQUEST_S = 2 * 3600.0


def numbers_in(name: str, given: Path) -> tuple[int, int] | None:
    """The worker and the rotation of a file that `serve` writes for that path, or None."""
    stem, suffix = re.escape(given.stem), re.escape(given.suffix)
    found = re.fullmatch(rf"{stem}(?:\.([0-9]+))?{suffix}(?:\.([1-9][0-9]*))?", name)
    return found and (int(found[1] or -1), int(found[2] or 0))


def all_files(paths: Sequence[Path]) -> list[Path]:
    """The paths, with each one that `serve` was given replaced by all its files, oldest first."""
    found: dict[Path, Path] = {}
    for given in paths:
        if (given.exists() and not _is_served(given)) or not (files := _served_files(given)):
            files = [given]
        found |= {each.resolve(): each for each in files if each.resolve() not in found}
    return list(found.values())


def _served_files(given: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        numbered = {each: numbers_in(each.name, given) for each in given.parent.iterdir()}
        places = {each: (-at[1], at[0]) for each, at in numbered.items() if at and _is_served(each)}
        return sorted((each for each in places if each.stat().st_size), key=places.__getitem__)
    return []


def _is_served(path: Path) -> bool:
    """Whether `serve` may have written it. It may be empty, or its header may be damaged."""
    if not path.is_file() or path.suffix.lower() == ".gz":
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        first = file.readline()
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(first, type=Header).source == "serve"
        return not first or b'"arrived_s"' in file.readline()
    return False


def reload_times(files: Sequence[Path]) -> list[float]:
    """The Unix times of the reloads in those files. All workers' reloads count as one."""
    times_s: set[float] = set()
    for path in files:
        for _, line in read_lines(path, errors="replace"):
            if f'"{FORMAT}"' in line[:_HEADER_START]:
                with contextlib.suppress(ValueError):
                    times_s.add(msgspec.json.decode(line, type=Header).reloaded_unix_s or 0.0)
    pairs = pairwise(sorted(times_s | {0.0}))
    return [at_s for last_s, at_s in pairs if at_s - last_s > _SAME_RELOAD_S]


def lines_near(path: Path, period: TimeRange) -> Iterator[tuple[str, bytes]] | None:
    """The lines that may be of that period, each with its place, after the header in force there.

    It is None if the whole file has to be read, because it is small or not in the order of time.
    """
    if not (_is_served(path) and path.stat().st_size >= _MIN_SEARCHED_BYTES):
        return None
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    probes = _probes(data)
    # Requests that end together may be written in any order, so neighbours are not compared.
    if len(probes) < 3 or any(a[1] > b[1] for a, b in pairwise(probes[::4])):
        return None
    before = [place for place, ended_s in probes if ended_s < period.since_s]
    after = [place for place, ended_s in probes if ended_s > period.until_s + _LONGEST_REQUEST_S]
    return _lines(data, before[-2] if len(before) > 1 else 0, after[0] if after else math.inf)


def _probes(data: mmap.mmap) -> list[tuple[int, float]]:
    """Some evenly spaced records, as the place where each begins and the Unix time of its end."""
    probes = []
    with contextlib.suppress(ValueError):
        started_s = msgspec.json.decode(data.readline(), type=Header).started_unix_s
        for near in range(0, len(data), len(data) // _NUM_PROBES):
            data.seek(place := data.find(b"\n", near) + 1)
            with contextlib.suppress(ValueError):  # a header, or a damaged line
                record = msgspec.json.decode(data.readline(), type=Brief)
                probes.append((place, started_s + record.arrived_s + record.ended_ms / 1000))
    return probes


def _last_header_before(data: mmap.mmap, end: int) -> int:
    """A place in that header. It searches a piece at a time, and keeps none in memory."""
    mark = f'"{FORMAT}"'.encode()
    for start in reversed(range(0, end, _PIECE_BYTES)):
        stop = min(end, start + _PIECE_BYTES + len(mark))
        if data.find(mark, start, stop) >= 0:  # which is far quicker than `rfind`
            return data.rfind(mark, start, stop)
        data.madvise(mmap.MADV_DONTNEED, start, stop - start)
    return 0


def _lines(data: mmap.mmap, start: int, end: float) -> Iterator[tuple[str, bytes]]:
    with data:
        if start:
            data.seek(data.rfind(b"\n", 0, _last_header_before(data, start)) + 1)
            yield "its header", data.readline()
        data.seek(start)
        while (place := data.tell()) < end and (line := data.readline()):
            if not line.isspace():
                yield f"byte {place}", line
