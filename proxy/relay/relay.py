"""Carries one backend's reply to the client, and says how it ended.

Nothing goes out before the first token, so until then another backend can still take over.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from backends.connection import Connection, Headers
from proxy.config.schema import Timeouts
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Route
from proxy.protocol.sse import EventSplitter
from proxy.relay.client import Client
from proxy.relay.headers import reply_headers, retry_after_s
from proxy.relay.id_sealer import IdSealer
from proxy.relay.observers import Observer
from proxy.relay.resume.splice import Splice
from proxy.relay.resume.transcript import Transcript
from proxy.relay.token_observers import ALL_OBSERVERS
from proxy.relay.token_shortcut import TokenShortcut
from proxy.relay.usage import note_whole_reply
from proxy.relay.usage_hider import UsageHider
from tracing.timeline import Timeline

_MAX_HELD_BYTES = 4 << 20
_MAX_SEALED_BYTES = 256 << 20
# The wait for the body of an error: before a retry, and when the client is to get its words.
_ERROR_BODY_WAIT_S, _LAST_ERROR_BODY_WAIT_S = 0.05, 5.0


class Job(Struct, frozen=True):
    """What a relay needs to know of its request."""

    route: Route
    timeline: Timeline
    timeouts: Timeouts
    own_headers: dict[str, str]
    filter: UsageHider | IdSealer | None
    """Changes the reply on its way to the client."""
    on_reply_started: Callable[[], None]
    on_first_token: Callable[[], None]
    will_retry: Callable[[RequestError], bool]
    transcript: Transcript | None = None
    """Keeps what is sent, if the stream may have to be resumed."""
    splice: Splice | None = None
    """Translates the reply, if it is the rest of an answer that broke off."""
    held_back_at: Callable[[], float] = lambda: 0.0
    """When the engine last made tokens that a tool parser may be holding back from this stream."""
    lag_s: Callable[[float, float], float] = lambda start, end: 0.0
    """How long the event loop ran late between two moments."""


class Withheld(NamedTuple):
    """A backend's error reply that was kept from the client, because another is being tried."""

    error: RequestError
    status: int
    headers: Headers
    body: bytes


class Relay:
    def __init__(
        self, job: Job, connection: Connection, client: Client, clock: Callable[[], float]
    ) -> None:
        self._job = job
        self._connection = connection
        self._client = client
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._splitter = EventSplitter()
        self._observer: Observer | None = None
        self._filter = job.filter
        self._held, self._last_read = bytearray(), b""
        self._started_at = self._resumed_at = clock()
        self._awaits_first_token, self._is_resumption = True, client.has_begun
        self._is_paused = self._is_done = self._is_events = False
        self._max_held_bytes = _MAX_HELD_BYTES
        self.is_set_aside = False
        """Whether its stream is kept open and unread, while another backend is asked to go on."""
        self.error: RequestError | None = None
        self.withheld: Withheld | None = None
        self._withholding: RequestError | None = None

    async def run(self, head: bytes, body: bytes) -> RequestError | None:
        """Sends the request and relays the reply. If it is cancelled, `error` has the result."""
        self._connection.send(head, body, self)
        return await self._relay()

    async def go_on(self) -> RequestError | None:
        """Relays the rest of a stream that was set aside."""
        assert self._observer
        self._observer.answer = self._job.timeline.answer
        self.is_set_aside, self._awaits_first_token, self._resumed_at = False, True, self._clock()
        self._connection.resume()
        return await self._relay()

    def close(self) -> None:
        self._break_off(errors.CLIENT_LEFT)

    async def _relay(self) -> RequestError | None:
        self._watch_time()
        try:
            while not self._is_done:
                await self._wake.wait()
                self._wake.clear()
                if self.is_set_aside:
                    return errors.DRAINED
                if not self._is_done:
                    await self._wait_for_client()
            return self.error
        except BaseException:
            self.close()
            raise
        finally:
            self._timer.cancel()

    @property
    def passed_on_at(self) -> float:
        """When a shortcut last took a token to the client, or 0 if none is in use."""
        return self._connection.read_at if self._connection.shortcut else 0.0

    @property
    def can_add_event(self) -> bool:
        is_stream = self._observer is not None or self._is_resumption
        return is_stream and not self._splitter.is_mid_event

    def move(self) -> None:
        """Leaves a backend that is being drained, if another can take the request over.

        An answer that is under way is only set aside, in case the other refuses to carry it on.
        """
        transcript = self._job.transcript
        if self._is_done or self._is_paused or self.is_set_aside:
            return
        if not self._job.will_retry(errors.DRAINED):
            return
        if self._awaits_first_token:
            self._break_off(errors.DRAINED)
        elif transcript and not transcript.is_holding:
            self.is_set_aside, self._connection.shortcut = True, None
            self._connection.pause()
            self._wake.set()

    # Called by the connection.

    def on_head(self, status: int, headers: Headers) -> None:
        self._status, self._headers = status, headers
        fields = dict(headers)
        self.error = errors.from_backend_status(status, retry_after_s(fields.get(b"retry-after")))
        # After a heartbeat, an error can reach the client only as an event.
        if self.error and ((will_retry := self._job.will_retry(self.error)) or self._client.status):
            self._withholding = self.error
            wait_s = _ERROR_BODY_WAIT_S if will_retry else _LAST_ERROR_BODY_WAIT_S
            self._loop.call_later(wait_s, self._stop, self.error)
            return
        content_type = fields.get(b"content-type", b"").lower()
        is_plain = fields.get(b"content-encoding", b"identity") == b"identity"
        route, timeline = self._job.route, self._job.timeline
        self._length = int(fields[b"content-length"]) if b"content-length" in fields else None
        self._is_json = b"json" in content_type and b"ndjson" not in content_type
        self._is_events = status == 200 and is_plain and b"event-stream" in content_type
        if isinstance(self._filter, IdSealer):  # a reply has its new length only once it is whole
            self._length, self._max_held_bytes = None, _MAX_SEALED_BYTES
        if self._is_events and route.generates:
            self._observer = ALL_OBSERVERS[route.api](timeline.answer, timeline.num_choices)
            self._length = None
        elif self._client.status:  # a heartbeat has promised a stream
            self._stop(errors.BROKEN)

    def on_body(self, data: bytes, now: float) -> None:
        if self._connection.is_complete:
            self._last_read = data  # `on_end` follows at once
        else:
            self._pass_on(data, now)

    def on_end(self) -> None:
        self._client.cork()
        try:
            if self._last_read:
                self._pass_on(self._last_read, self._connection.read_at)
            if not self._is_done:
                self._pass_on_end()
        finally:
            self._client.uncork()

    def on_broken(self) -> None:
        self._break_off(errors.STALE_SOCKET if self._connection.was_stale else errors.BROKEN)

    # The body of the reply.

    def _pass_on(self, data: bytes, now: float) -> None:
        if self._withholding:
            self._held += data
            if len(self._held) > _MAX_HELD_BYTES:
                self._stop(self._withholding)
            return
        observer, token, transcript = self._observer, None, self._job.transcript
        if observer:
            events = self._splitter.feed(data)
            if transcript:
                events, token = self._transcribe(events, observer, transcript, now)
                if self._is_done:
                    return
            else:
                for event in events:
                    token = event if observer.read(event, now) else None
            data = b"".join(self._filter.filter(events) if self._filter else events)
        elif self._is_events and self._filter:
            data = b"".join(self._filter.filter(self._splitter.feed(data)))
        if self._awaits_first_token:
            self._on_early_body(data)
        elif self._client.write(data):
            self._pause()
        if self._job.splice:
            if self._job.splice.has_ended_early:
                self._break_off(errors.BROKEN)
        elif token and (transcript or data.endswith(token)) and not self._splitter.tail:
            self._offer_shortcut(token)

    def _pass_on_end(self) -> None:
        if error := self._withholding:
            self.withheld = Withheld(error, self._status, self._headers, bytes(self._held))
            self._is_done = True
            self._wake.set()
            return
        observer, last = self._observer, b""
        if observer and (transcript := self._job.transcript):
            tail = [self._splitter.tail] if self._splitter.tail else []
            events, _ = self._transcribe(tail, observer, transcript, self._clock())
            if self._is_done or not (observer.is_whole or observer.error_status):
                self._stop(errors.BROKEN)
                return
            events += transcript.release(self._clock(), is_final=True)
            last = b"".join(self._filter.filter(events) if self._filter else events)
            last += self._filter.flush() if self._filter else b""
        elif observer:
            if last := self._splitter.tail:
                observer.read(last, self._clock())
            if not observer.is_whole and not observer.error_status:
                self._stop(errors.BROKEN)
                return
            if self._filter:
                last = b"".join(self._filter.filter([last] if last else [])) + self._filter.flush()
        elif self._is_events and self._filter:
            last = b"".join(self._filter.filter([self._splitter.tail]))
        elif not self._client.has_begun:
            if self._job.route.operation and not self.error:
                note_whole_reply(self._job.timeline.answer, bytes(self._held))
            if isinstance(self._filter, IdSealer) and not self.error:
                self._held[:] = self._filter.in_response(bytes(self._held))
            self._length = len(self._held)
        self._finish(last)

    def _transcribe(
        self, events: list[bytes], observer: Observer, transcript: Transcript, now: float
    ) -> tuple[list[bytes], bytes | None]:
        """The events that can go out now, and the last of them if it is a token."""
        splice, token = self._job.splice, None
        for event in splice.translate(events) if splice else events:
            token = event if observer.read(event, now) else None
            transcript.add(event, token is not None, observer)
        error = errors.ABORTED if observer.is_aborted else self._stream_error()
        if splice and splice.error:
            self._stop(splice.error)
        elif error and self._job.will_retry(error):
            self._stop(error)
        if self._is_done:
            return [], None
        events = transcript.release(now, is_final=observer.has_ended or error is not None)
        if error:
            transcript.obstacle = transcript.obstacle or "passed_on"
        return events, None if transcript.is_holding else token

    def _on_early_body(self, data: bytes) -> None:
        observer = self._observer
        if observer is None:
            # JSON is of no use in part, and whole it can be retried and its usage read.
            has_token, may_hold = not (self._is_json or self.error), self._is_json
        else:
            has_token = bool(observer.answer.token_times)
            error = self._stream_error()
            if error and not has_token and self._job.will_retry(error):
                self._stop(error)
                return
            # A comment is the backend keeping the line alive, which holding it would undo.
            may_hold = not (observer.has_begun or observer.has_comment or error)
        if not self._client.has_begun and may_hold and len(self._held) < self._max_held_bytes:
            self._held += data
            return
        if self._send(data):
            self._pause()
        if has_token:
            self._awaits_first_token = False
            # Once the rest of this read has gone out, since it can start a scheduling pass.
            self._loop.call_soon(self._job.on_first_token)

    def _send(self, data: bytes) -> bool:
        if not self._client.has_begun:
            headers = reply_headers(self._headers, self._job.own_headers)
            self._client.start(self._status, headers, self._length, bytes(self._held) + data)
            self._job.on_reply_started()
            self._held.clear()
            data = b""
        return self._client.write(data)

    def _stream_error(self) -> RequestError | None:
        status = self._observer and self._observer.error_status
        return errors.from_backend_status(status) if status else None

    def _offer_shortcut(self, token: bytes) -> None:
        transport, choices = self._client.chunked_transport, self._job.timeline.answer.token_times
        if transport and len(choices) == 1 and not (self._is_done or self._connection.is_complete):
            [times] = choices.values()
            like = self._job.transcript.shortcut if self._job.transcript else TokenShortcut.like
            self._connection.shortcut = like(token, times, transport)

    # Back-pressure and time limits.

    def _pause(self) -> None:
        self._is_paused = True
        self._connection.pause()
        self._wake.set()

    async def _wait_for_client(self) -> None:
        paused_at = self._clock()
        try:
            if not await self._client.catch_up(self._job.timeouts.client_stall_s):
                self._stop(errors.CLIENT_STALLED)
        finally:
            self._resumed_at, self._is_paused = self._clock(), False
            self._job.timeline.client_waits.append((paused_at, self._resumed_at))
        self._connection.resume()

    def _watch_time(self) -> None:
        """Checks the time limits.

        One timer does so, because resetting it for each token is costly.
        """
        timeouts, now = self._job.timeouts, self._clock()
        has_begun = self._observer.has_begun if self._observer else self._client.has_begun
        since = self._started_at
        if not self._job.timeline.streamed:
            limit_s, error = timeouts.whole_reply_s, errors.REPLY_TIMEOUT
        elif has_begun:
            since = now if self._is_paused else max(self._connection.read_at, self._resumed_at)
            if since + timeouts.idle_s <= now < since + timeouts.whole_reply_s:
                since = max(since, self._job.held_back_at())
            limit_s, error = timeouts.idle_s, errors.IDLE_TIMEOUT
        else:
            limit_s, error = timeouts.first_byte_s, errors.FIRST_BYTE_TIMEOUT
        if now >= (due_at := since + limit_s):
            due_at += self._job.lag_s(since, now)  # the proxy's own delay is not the backend's
        self._timer = self._loop.call_later(min(due_at - now, timeouts.idle_s), self._watch_time)
        if now >= due_at:
            self._timer.cancel()
            self._break_off(error)

    # Endings.

    def _finish(self, last: bytes) -> None:
        self.error = self.error or self._stream_error()
        self._send(last)
        self._client.end()
        self._is_done = True
        self._wake.set()

    def _break_off(self, error: RequestError) -> None:
        """Ends with the error, unless the closing event has come. SDKs hang up right after that."""
        if self._observer and self._observer.has_ended and not self._is_done:
            self._connection.close()
            self._finish(self._filter.flush() if self._filter else b"")
        else:
            self._stop(self._withholding or self._stream_error() or error)

    def _stop(self, error: RequestError) -> None:
        if not self._is_done:
            self._connection.close()
            self.error, self._is_done = error, True
            if self._job.transcript:
                self._job.transcript.drop_held()
            self._wake.set()
