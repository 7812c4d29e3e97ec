"""Relays the commonest read without parsing it: one more token, in an event just like the last.

An engine's token events differ only in their text. Once one has been read in full, a read that is
a single HTTP chunk with the same bytes around another string is a token too, and is already
framed as the client needs it. Anything else takes the ordinary way.
"""

import asyncio
import re
from array import array
from typing import Self

_IN_STRING = re.compile(rb'(?:[^"\\]|\\.)+')
_TEXT = re.compile(
    rb'"(?:content|reasoning|reasoning_content|text|thinking|arguments|partial_json)": ?"(%b)"'
    % _IN_STRING.pattern
)
_TOKEN_IDS = re.compile(rb'"token_ids": ?(\[[^\]]+\])')
_QUOTE = ord('"')
_MAX_READ_BYTES = 1024
_MAX_UNSENT_BYTES = 16_384


def _size_lines() -> dict[int, bytes]:
    """The line that opens a chunk, by the length of the whole chunk."""
    lines = (b"%x\r\n" % size for size in range(_MAX_READ_BYTES))
    return {len(line) + size + 2: line for size, line in enumerate(lines)}


_SIZE_LINES = _size_lines()


class TokenShortcut:
    __slots__ = ("_after", "_before", "_fixed_bytes", "_num_quotes", "_times", "_transport")

    def __init__(
        self, before: bytes, after: bytes, times: "array[float]", transport: asyncio.Transport
    ) -> None:
        self._before, self._after = before, after + b"\r\n"
        self._fixed_bytes = len(before) + len(self._after)
        self._num_quotes = before.count(b'"') + after.count(b'"')
        self._times = times
        self._transport = transport

    @classmethod
    def like(cls, event: bytes, times: "array[float]", transport: asyncio.Transport) -> Self | None:
        """A shortcut for the events after this token's, or None if its text cannot be found."""
        text = _TEXT.search(event, 0, _MAX_READ_BYTES)
        return text and cls(event[: text.start(1)], event[text.end(1) :], times, transport)

    def take(self, data: bytes, now: float) -> bool:
        size_line, transport = _SIZE_LINES.get(len(data)), self._transport
        if (
            size_line
            and data.startswith(size_line + self._before)
            and data.endswith(self._after)
            and len(data) > len(size_line) + self._fixed_bytes
            and (
                data.count(b'"') == self._num_quotes
                or _IN_STRING.fullmatch(
                    data, len(size_line) + len(self._before), len(data) - len(self._after)
                )
            )
            and not transport.is_closing()
            and transport.get_write_buffer_size() < _MAX_UNSENT_BYTES
        ):
            transport.write(data)
            self._times.append(now)
            return True
        return False


class KeepingShortcut:
    """A shortcut for a stream that may be resumed. It keeps each token's text and ids."""

    def __init__(
        self,
        parts: tuple[bytes, bytes, bytes],
        times: "array[float]",
        transport: asyncio.Transport,
        hides_ids: bool,
    ) -> None:
        """`parts` are the bytes around the text and the ids. With no ids, the second is empty."""
        self._before, self._between, after = parts
        self._after = after + b"\r\n"
        is_hiding = hides_ids and self._between
        self._shown_after = self._between[:-1] + b"null" + after[1:] if is_hiding else None
        self._texts: list[bytes] = []
        self._ids: list[bytes] = []
        self._times = times
        self._transport = transport

    @classmethod
    def like(
        cls, event: bytes, times: "array[float]", transport: asyncio.Transport, hides_ids: bool
    ) -> Self | None:
        if len(event) > _MAX_READ_BYTES or not (text := _TEXT.search(event)):
            return None
        before, between, after = event[: text.start(1)], b"", event[text.end(1) :]
        if ids := _TOKEN_IDS.search(after):
            between, after = after[: ids.start(1) + 1], after[ids.end(1) - 1 :]
        if b'token_ids":[' in (before + between[:-1] + after).replace(b" ", b""):
            return None
        return cls((before, between, after), times, transport, hides_ids)

    def take(self, data: bytes, now: float) -> bool:
        size_line, transport, before = _SIZE_LINES.get(len(data)), self._transport, self._before
        if not (size_line and data.startswith(size_line + before) and data.endswith(self._after)):
            return False
        text, ids = data[len(size_line) + len(before) : -len(self._after)], b""
        if self._between:
            text, _, ids = text.rpartition(self._between)
        if (
            not text
            or (_QUOTE in text and not _IN_STRING.fullmatch(text))
            or (self._between and (not ids or _QUOTE in ids))
            or transport.is_closing()
            or transport.get_write_buffer_size() >= _MAX_UNSENT_BYTES
        ):
            return False
        if after := self._shown_after:
            size = len(before) + len(text) + len(after)
            data = b"%x\r\n%b%b%b\r\n" % (size, before, text, after)
        transport.write(data)
        self._times.append(now)
        self._texts.append(text)
        self._ids.append(ids)
        return True

    def as_events(self) -> list[bytes]:
        """Events with the tokens that it took. With ids, all but the last are joined in one."""
        before, between, after = self._before, self._between, self._after[:-2]
        if not between:
            return [before + text + after for text in self._texts]
        parts = slice(None, -1), slice(-1, None)
        return [
            before + b"".join(self._texts[part]) + between + b",".join(self._ids[part]) + after
            for part in parts
            if self._texts[part]
        ]
