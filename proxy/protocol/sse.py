"""Cuts a server-sent event stream into whole events, wherever the network cut it."""

import re
from collections.abc import Mapping

import msgspec

MAX_EVENT_BYTES = 16 << 20

# The second alternative is how CRLF CRLF ends.
_BLANK_LINE = re.compile(rb"\n\n|\n\r\n|\r\r")
_LONGEST_PARTIAL_MATCH = 2


class Fragment(bytes):
    """A part of an event that was too large to hold."""


class EventSplitter:
    """Holds back an unfinished event, so that an error event can follow whatever went out."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self.is_mid_event = False
        """Whether part of an event has gone out, because it was too large to hold."""

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, each with all of its bytes."""
        tail = self._tail
        if not tail and b"\r" not in data:
            *whole, rest = data.split(b"\n\n")
            if not rest:
                return [event + b"\n\n" for event in whole]
        events, start = [], 0
        search_from = max(0, len(tail) - _LONGEST_PARTIAL_MATCH)
        tail += data
        for end in [match.end() for match in _BLANK_LINE.finditer(tail, search_from)]:
            events.append((Fragment if self.is_mid_event else bytes)(tail[start:end]))
            start, self.is_mid_event = end, False
        if len(tail) - start > MAX_EVENT_BYTES:
            events.append(Fragment(tail[start:-_LONGEST_PARTIAL_MATCH]))
            start, self.is_mid_event = len(tail) - _LONGEST_PARTIAL_MATCH, True
        del tail[:start]
        return events

    @property
    def tail(self) -> bytes:
        """What has come of an unfinished event."""
        return (Fragment if self.is_mid_event else bytes)(self._tail)

    def take_tail(self) -> bytes:
        tail = self.tail
        self._tail.clear()
        return tail


def ends_event(data: bytes) -> bool:
    return data.endswith((b"\n\n", b"\n\r\n", b"\r\r"))


def event_data(event: bytes) -> bytes | None:
    """The data of an event, or None if it has none, as a comment does."""
    lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines).strip() if lines else None


def named_event(kind: str, fields: Mapping[str, object]) -> bytes:
    data = msgspec.json.encode({"type": kind, **fields})
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
