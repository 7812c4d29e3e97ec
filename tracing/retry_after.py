"""Reads a `Retry-After` header, which backends and trace collectors both send."""

import contextlib
import time
from email.utils import mktime_tz, parsedate_tz


def retry_after_s(header: str) -> float | None:
    """The wait that it asks for, in seconds or as a date."""
    if header.strip().replace(".", "", 1).isdecimal():
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        return (date := parsedate_tz(header)) and mktime_tz(date) - time.time()
    return None
