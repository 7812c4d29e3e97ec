"""Reads and prints clock times, and the period that `--since` and `--until` select."""

import math
import re
import time
from datetime import datetime
from typing import NamedTuple

from tokenlane.lab.jobs import LabError

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class TimeRange(NamedTuple):
    """From one Unix time up to, but not including, another."""

    since_s: float = -math.inf
    until_s: float = math.inf

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "TimeRange":
        found = cls(
            -math.inf if since is None else parse_time("--since", since),
            math.inf if until is None else parse_time("--until", until),
        )
        if found.since_s >= found.until_s:
            raise LabError(f"--since must be before --until, but they give {found.in_words()}")
        return found

    @property
    def is_bounded(self) -> bool:
        return self != ALL_TIME

    @property
    def flags(self) -> list[str]:
        """The flags that select it again, whenever they are run."""
        ends = zip(("--since", "--until"), self, strict=True)
        return [f"{flag}={local(at_s).isoformat()}" for flag, at_s in ends if math.isfinite(at_s)]

    def in_words(self) -> str:
        ends = zip(("from", "until"), self, strict=True)
        return " ".join(f"{word} {iso(at_s)}" for word, at_s in ends if math.isfinite(at_s))


ALL_TIME = TimeRange()


def parse_time(flag: str, text: str) -> float:
    """An ISO 8601 date or time, which is local unless it has an offset, or an age such as 2h."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text.strip()):
            return local(time.time() - float(age[1]) * _UNITS_S[age[2]]).timestamp()
        return datetime.fromisoformat(text.strip()).astimezone().timestamp()
    except (ValueError, OverflowError, OSError):
        examples = "2026-03-02, 2026-03-02T14:00, 2026-03-02T14:00+01:00, 2h or 7d"
        raise LabError(f"{flag} takes a time such as {examples}, not {text!r}") from None


def local(unix_s: float) -> datetime:
    return datetime.fromtimestamp(unix_s).astimezone()


def iso(unix_s: float) -> str:
    """The local time to the second, with its offset."""
    return local(unix_s).isoformat(timespec="seconds")
