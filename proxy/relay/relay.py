"""Carries one backend's reply to the client, and says how it ended.

Nothing goes out before the first token, so until then another backend can still take over. A
backend's error does not go out either, unless the caller later asks for the rest of that reply.
"""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct

from backends.connection import Connection, Headers
from proxy.config.schema import Timeouts
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Route
from proxy.protocol.sse import EventSplitter
from proxy.relay.client import Client
from proxy.relay.filters import Filter
from proxy.relay.headers import from_hosted
from proxy.relay.observers import Observer
from proxy.relay.resume.transcript import Transcriber, Transcript
from proxy.relay.token_observers import ALL_OBSERVERS
from proxy.relay.token_shortcut import TokenShortcut
from proxy.relay.usage import note_whole_reply
from tracing.retry_after import retry_after_s
from tracing.timeline import Timeline

_MAX_HELD_BYTES = 4 << 20
_MAX_CHANGED_BYTES = 256 << 20
_ERROR_BODY_WAIT_S = 5.0


class RelayJob(Struct, frozen=True):
    """What a relay needs to know of its request."""

    route: Route
    timeline: Timeline
    timeouts: Timeouts
    clock: Callable[[], float]
    on_first_token: Callable[[], None]
    translators: Sequence[Filter] = ()
    """The filters that events pass before they are read, which make them the client's API."""
    transcript: Transcript | None = None
    """Keeps what is sent, if the stream may have to be resumed."""
    editors: Sequence[Filter] = ()
    """The filters that events pass after they have been read."""
    held_back_at: Callable[[], float] = lambda: 0.0
    """When the engine last made tokens that a parser may be keeping out of this stream."""
    lag_s: Callable[[float, float], float] = lambda start, end: 0.0
    """How long the event loop ran late between two moments."""
    is_hosted: bool = False


class Relay:
    error: RequestError | None = None
    is_set_aside = False
    """Whether the reply is kept open and unsent, while another backend is tried."""
    _observer: Observer | None = None
    _transcriber: Transcriber | None = None
    _filters: Sequence[Filter] = ()
    _woken: asyncio.Future[None] | None = None
    _status, _last_read = 0, b""
    _awaits_first_token = True
    _is_paused = _is_done = _may_send_errors = False
    _unread: bytearray | None = None
    """What has come since the reply was set aside."""
    _ending: Callable[[], None] | None = None
    """How the backend's reply has ended since then, if it has."""

    def __init__(self, job: RelayJob, connection: Connection, client: Client) -> None:
        self._job = job
        self._connection = connection
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._splitter = EventSplitter()
        self._held = bytearray()
        self._started_at = self._resumed_at = job.clock()
        self._is_resumption = client.has_begun

    async def run(self) -> RequestError | None:
        """Relays until the reply ends or is set aside. If cancelled, `error` has the result."""
        self._watch_time()
        try:
            while not (self._is_done or self.is_set_aside):
                if self._is_paused:
                    await self._wait_for_client()
                else:
                    self._woken = self._loop.create_future()
                    await self._woken
            return self.error
        except BaseException:
            self.close()
            raise
        finally:
            self._timer.cancel()

    def go_on(self) -> None:
        """Takes up a reply that was set aside. `run` must follow."""
        if self.error is errors.DRAINED and self._observer:
            self._observer.answer, self._awaits_first_token = self._job.timeline.answer, True
        self._may_send_errors = self.error is not errors.DRAINED
        self.error = self.error if self._may_send_errors else None
        unread, self._unread, self.is_set_aside = bytes(self._unread or b""), None, False
        self._resumed_at = self._job.clock()
        if not self._ending:
            self._connection.resume()
        self._pass_on(unread, self._resumed_at)
        if self._ending:
            self._ending()

    async def error_body(self) -> bytes:
        """The body of an error status that was set aside, as far as it comes in time."""
        if not self._ending:
            self._woken = self._loop.create_future()
            await asyncio.wait([self._woken], timeout=_ERROR_BODY_WAIT_S)
        return bytes(self._unread or b"")

    def close(self) -> None:
        self._break_off(errors.CLIENT_LEFT)

    @property
    def is_stream(self) -> bool:
        return self._observer is not None

    @property
    def is_read(self) -> bool:
        """Whether it has no more use for its connection."""
        return self._is_done or self._ending is not None

    @property
    def passed_on_at(self) -> float:
        """When a shortcut last took a token to the client, or 0 if none is in use."""
        return self._connection.read_at if self._connection.shortcut else 0.0

    @property
    def can_add_event(self) -> bool:
        return (self.is_stream or self._is_resumption) and not self._splitter.is_mid_event

    def leave(self) -> None:
        """Leaves a backend that is being drained.

        An answer that is under way is only set aside, in case the other refuses to carry it on.
        """
        if self._is_done or self._is_paused or self.is_set_aside:
            return
        if self._awaits_first_token:
            self._break_off(errors.DRAINED)
        elif self._transcriber and not self._transcriber.held:
            self._set_aside(errors.DRAINED)
            self._connection.pause()

    # Called by the connection.

    def on_head(self, status: int, headers: Headers) -> None:
        job, fields, self._status = self._job, dict(headers), status
        self._headers = from_hosted(headers) if job.is_hosted else headers
        content_type = fields.get(b"content-type", b"").lower()
        self._is_json = b"json" in content_type and b"ndjson" not in content_type
        self._length = int(fields[b"content-length"]) if b"content-length" in fields else None
        self._max_held_bytes = _MAX_HELD_BYTES
        if status >= 400:
            asked_wait_s = retry_after_s(fields.get(b"retry-after", b"").decode("latin-1"))
            self._set_aside(errors.from_backend_status(status, asked_wait_s))
            return
        is_plain = fields.get(b"content-encoding", b"identity") == b"identity"
        if status == 200 and is_plain and b"event-stream" in content_type:
            self._filters, self._length = job.editors, None
            if job.route.generates:
                observer = ALL_OBSERVERS[job.route.api](
                    job.timeline.answer, job.timeline.num_choices
                )
                if job.transcript:
                    self._transcriber = Transcriber(job.transcript, observer)
                reader = self._transcriber or observer
                self._observer, self._filters = observer, [*job.translators, reader, *job.editors]
        elif any(each.changes_whole_replies for each in job.editors):
            self._length, self._max_held_bytes = None, _MAX_CHANGED_BYTES
        if self._client.status and not self._observer:  # a heartbeat has promised a stream
            self._stop(errors.BROKEN)

    def on_body(self, data: bytes, now: float) -> None:
        if self._unread is not None:
            self._unread += data
            if len(self._unread) > _MAX_HELD_BYTES:
                self._connection.pause()
        elif self._connection.is_complete:
            self._last_read = data  # `on_end` follows at once
        else:
            self._pass_on(data, now)

    def on_end(self) -> None:
        self._client.cork()
        try:
            if last_read := self._last_read:
                self._last_read = b""
                self._pass_on(last_read, self._connection.read_at)
            if not (self._is_done or self.is_set_aside):
                self._pass_on_end()
            if self.is_set_aside:
                self._ending = self.on_end
                self._wake()
        finally:
            self._client.uncork()

    def on_broken(self) -> None:
        if self.is_set_aside:
            self._ending = self.on_broken
            self._wake()
        else:
            self._break_off(errors.STALE_SOCKET if self._connection.was_stale else errors.BROKEN)

    # The body of the reply.

    def _pass_on(self, data: bytes, now: float, is_last: bool = False) -> None:
        observer, error = self._observer, None
        if self._filters:
            events = [data] if is_last else self._splitter.feed(data)
            for each in self._filters:
                events, error = each.feed(events, now), error or each.error
            data = b"".join(events)
        if observer and (failure := observer.failure) and not self._may_send_errors:
            self._held += data
            self._set_aside(failure)
        elif is_last:  # it goes out with the ending, if the answer proves to be whole
            self._held += data
        elif self._awaits_first_token or self._held:
            self._pass_on_early(data)
        elif self._client.write(data):
            self._pause()
        if error:
            self._break_off(error)
        elif (
            observer and observer.last_token and not (self._ending or self._connection.is_complete)
        ):
            self._offer_shortcut(observer.last_token, data)

    def _pass_on_early(self, data: bytes) -> None:
        if observer := self._observer:
            has_token = bool(observer.answer.token_times)
            # A comment is the backend keeping the line alive, which holding it would undo.
            may_hold = not (observer.has_begun or observer.has_comment or self.error)
        else:  # JSON is of no use in part, and whole it can be retried and its usage read
            has_token, may_hold = not (self._is_json or self.error), self._is_json
        if not self._client.has_begun and may_hold and len(self._held) < self._max_held_bytes:
            self._held += data
            return
        if self._send(data):
            self._pause()
        if has_token and self._awaits_first_token:
            self._awaits_first_token = False
            # Once the rest of this read has gone out, since it can start a scheduling pass.
            self._loop.call_soon(self._job.on_first_token)

    def _pass_on_end(self) -> None:
        job, observer = self._job, self._observer
        if self._filters and (tail := self._splitter.take_tail()):
            self._pass_on(tail, job.clock(), is_last=True)
        if self._is_done or self.is_set_aside:
            return
        if observer and not (observer.is_whole or self.error):
            self._stop(errors.BROKEN)
            return
        if not (self._filters or self._client.has_begun):
            body = bytes(self._held)
            if job.route.operation and not self.error:
                note_whole_reply(job.timeline.answer, body)
            for each in () if self.error else job.editors:
                self._held[:] = body = each.in_whole_reply(body)
            self._length = len(body)
        self._finish()

    def _send(self, data: bytes) -> bool:
        """Sends what was held and then `data`. Returns whether the client is behind."""
        data = bytes(self._held) + data
        self._held.clear()
        if self._client.has_begun:
            return self._client.write(data)
        return self._client.start(self._status, self._headers, self._length, data)

    def _offer_shortcut(self, token: bytes, sent: bytes) -> None:
        job, transport = self._job, self._client.chunked_transport
        choices = job.timeline.answer.token_times
        is_plain = not self._transcriber.held if self._transcriber else sent.endswith(token)
        is_open = not (self._is_done or self.error or job.translators or self._splitter.tail)
        if transport and is_plain and is_open and len(choices) == 1:
            like = job.transcript.shortcut if job.transcript else TokenShortcut.like
            [times] = choices.values()
            self._connection.shortcut = like(token, times, transport)

    # Back-pressure and time limits.

    def _pause(self) -> None:
        if not self._ending:
            self._is_paused = True
            self._connection.pause()
            self._wake()

    async def _wait_for_client(self) -> None:
        paused_at = self._job.clock()
        try:
            if not await self._client.catch_up(self._job.timeouts.client_stall_s):
                self._stop(errors.CLIENT_STALLED)
        finally:
            self._resumed_at, self._is_paused = self._job.clock(), False
            self._job.timeline.client_waits.append((paused_at, self._resumed_at))
        self._connection.resume()

    def _watch_time(self) -> None:
        """Checks the time limits. One timer does so, as resetting it for each token is costly."""
        timeouts, now = self._job.timeouts, self._job.clock()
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
            # An opening event shows that the engine has begun, so its tokens may only be hidden.
            has_opened = self._observer and self._held
            if has_opened and since + timeouts.first_byte_s <= now < since + timeouts.whole_reply_s:
                since = max(since, self._job.held_back_at())
            limit_s, error = timeouts.first_byte_s, errors.FIRST_BYTE_TIMEOUT
        if now >= (due_at := since + limit_s):
            due_at += self._job.lag_s(since, now)  # the proxy's own delay is not the backend's
        self._timer = self._loop.call_later(min(due_at - now, timeouts.idle_s), self._watch_time)
        if now >= due_at:
            self._timer.cancel()
            self._break_off(error)

    # Endings.

    def _set_aside(self, error: RequestError | None) -> None:
        self.error, self.is_set_aside, self._unread = error, True, bytearray()
        self._connection.shortcut = None
        self._wake()

    def _finish(self) -> None:
        events: list[bytes] = []
        for each in self._filters:
            events = (each.feed(events, self._job.clock()) if events else []) + each.flush()
        self._send(b"".join(events))
        self._client.end()
        self._is_done = True
        if (self._observer or self._job.timeline.answer).is_aborted:
            self.error = self.error or errors.ABORTED
        self._wake()

    def _break_off(self, error: RequestError) -> None:
        """Ends with the error, unless the closing event has come. SDKs hang up right after that."""
        if self._observer and self._observer.has_ended and not (self._is_done or self.is_set_aside):
            self._close_connection()
            self._finish()
        else:
            self._stop(self.error or error)

    def _stop(self, error: RequestError) -> None:
        if not self._is_done:
            self._close_connection()
            self.error, self._is_done, self.is_set_aside = error, True, False
            self._wake()

    def _close_connection(self) -> None:
        if not self._ending:  # or else it may be serving another request by now
            self._connection.close()

    def _wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)
