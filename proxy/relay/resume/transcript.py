"""Keeps what a client has been sent, and holds back what could not be taken up again.

Events go out only up to the latest piece of text or reasoning. So a broken stream always ends in
an open block of text, never in half a tool call or half an ending. It is parsed only after a break.
"""

import asyncio
import re
from array import array

from proxy.protocol.errors import ABORTED
from proxy.protocol.sse import Fragment, ends_event
from proxy.relay.filters import Filter
from proxy.relay.observers import Observer
from proxy.relay.token_shortcut import KeepingShortcut

_MAX_BYTES = 64 << 20
_KEEP_ALIVE_S = 5.0
_TOKEN_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')


class Transcript:
    def __init__(self, hides_token_ids: bool) -> None:
        self.obstacle: str | None = None
        """Why the stream can no longer be resumed, after which events only pass through."""
        self.hides_token_ids = hides_token_ids
        self.sent: list[bytes | KeepingShortcut] = []
        self.size_bytes = 0

    def shortcut(
        self, token: bytes, times: "array[float]", transport: asyncio.Transport
    ) -> KeepingShortcut | None:
        """A shortcut for the events that follow this token's, whose tokens are kept too."""
        if shortcut := KeepingShortcut.like(token, times, transport, self.hides_token_ids):
            self.sent.append(shortcut)
        return shortcut

    def events(self) -> list[bytes]:
        """What the client has been sent, without comments and with runs of tokens joined."""
        runs = ([each] if isinstance(each, bytes) else each.as_events() for each in self.sent)
        return [event for run in runs for event in run if not event.startswith(b":")]


class Transcriber(Filter):
    """Has one backend's events read, and adds to the transcript those that can go out."""

    def __init__(self, transcript: Transcript, observer: Observer) -> None:
        self._transcript, self._observer = transcript, observer
        self.held: list[bytes] = []
        self._sent_at: float | None = None

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        transcript, observer, held, num_ready = self._transcript, self._observer, self.held, 0
        for event in events:
            observer.feed([event], now)
            transcript.size_bytes += len(event)
            if transcript.size_bytes > _MAX_BYTES or isinstance(event, Fragment):
                transcript.obstacle = "too_long"
            if event.startswith(b":"):  # a comment keeps the line alive, so it cannot wait
                held.insert(num_ready, event)
                num_ready += 1
                continue
            held.append(event)
            is_open_text = not (observer.has_tool_call or observer.answer.finish_reasons)
            if observer.last_token and is_open_text and ends_event(event):
                num_ready = len(held)
        if observer.is_aborted:
            observer.failure = observer.failure or ABORTED
        # What comes with a failure goes out only if the answer is not resumed.
        if observer.failure or observer.has_ended or transcript.obstacle:
            return self.flush()
        ready, self.held = held[:num_ready], held[num_ready:]
        transcript.sent += ready
        if ready or self._sent_at is None:
            self._sent_at = now
        elif now - self._sent_at > _KEEP_ALIVE_S:  # a long tool call must not look like a hang
            self._sent_at, ready = now, [b": keep-alive\n\n"]
        return self._as_asked(ready)

    def flush(self) -> list[bytes]:
        held, self.held = self.held, []
        return self._as_asked(held)

    def _as_asked(self, events: list[bytes]) -> list[bytes]:
        if not self._transcript.hides_token_ids:
            return events
        return [_TOKEN_IDS.sub(b'token_ids":null', event) for event in events]
