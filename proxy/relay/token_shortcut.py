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
        """For the events that follow this token's, if its text can be found."""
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
