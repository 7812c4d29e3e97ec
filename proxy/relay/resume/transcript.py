"""Keeps what a client has been sent, and holds back what could not be taken up again.

Events go out only up to the latest piece of text or reasoning. So a broken stream always ends in
an open block of text, never in half a tool call or half an ending. It is parsed only after a break.
"""

import asyncio
import re
from array import array

from proxy.protocol.sse import Fragment
from proxy.relay.observers import Observer
from proxy.relay.token_shortcut import KeepingShortcut

_MAX_BYTES = 64 << 20
_KEEP_ALIVE_S = 5.0
_TOKEN_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')


class Transcript:
    def __init__(self, hides_token_ids: bool) -> None:
        self.obstacle: str | None = None
        """Why the stream can no longer be resumed, after which events only pass through."""
        self._hides_token_ids = hides_token_ids
        self._sent: list[bytes | KeepingShortcut] = []
        self._held: list[bytes] = []
        self._num_ready = self._size_bytes = 0
        self._sent_at: float | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add(self, event: bytes, is_token: bool, observer: Observer) -> None:
        """Takes an event that the observer has just read."""
        self._size_bytes += len(event)
        if self._size_bytes > _MAX_BYTES or isinstance(event, Fragment):
            self.obstacle = "too_long"
        if event.startswith(b":"):  # a comment keeps the line alive, so it cannot wait
            self._held.insert(self._num_ready, event)
            self._num_ready += 1
            return
        self._held.append(event)
        if is_token and not (observer.has_tool_call or observer.answer.finish_reasons):
            self._num_ready = len(self._held)

    def release(self, now: float, is_final: bool) -> list[bytes]:
        """The events that can go to the client now."""
        if is_final or self.obstacle:
            self._num_ready = len(self._held)
        events = self._held[: self._num_ready]
        del self._held[: self._num_ready]
        self._num_ready = 0
        if not self.obstacle:
            self._sent += events
        if events or self._sent_at is None:
            self._sent_at = now
        elif now - self._sent_at > _KEEP_ALIVE_S:  # a long tool call must not look like a hang
            self._sent_at, events = now, [b": keep-alive\n\n"]
        if self._hides_token_ids:
            return [_TOKEN_IDS.sub(b'token_ids":null', event) for event in events]
        return events

    def drop_held(self) -> None:
        """Forgets what a broken stream had not yet released. It will be generated again."""
        self._held.clear()
        self._num_ready = 0

    def shortcut(
        self, token: bytes, times: "array[float]", transport: asyncio.Transport
    ) -> KeepingShortcut | None:
        """A shortcut for the events that follow this token's, whose tokens are kept too."""
        if shortcut := KeepingShortcut.like(token, times, transport, self._hides_token_ids):
            self._sent.append(shortcut)
        return shortcut

    def events(self) -> list[bytes]:
        """What the client has been sent, without comments and with runs of tokens joined."""
        runs = ([each] if isinstance(each, bytes) else each.as_events() for each in self._sent)
        return [event for run in runs for event in run if not event.startswith(b":")]
