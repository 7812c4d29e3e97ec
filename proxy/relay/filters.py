"""What a reply can pass through on its way to the client. Most replies pass through none."""

import contextlib
import re
from typing import Any

import msgspec

from proxy.protocol.body_edits import fields_of
from proxy.protocol.errors import RequestError
from proxy.protocol.response_ids import ResponseIds, StoredResponse
from proxy.protocol.sse import event_data

_ID_FIELDS = ("id", "previous_response_id", "response_id")
_ENDING = re.compile(rb'"usage": ?\{|"finish_reason": ?"')


class Filter:
    """One step on the way of a stream's events."""

    error: RequestError | None = None
    """Why the call must end after the events that it has given, if it must."""
    changes_whole_replies = False

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        """Takes whole events, and gives those that can go on."""
        raise NotImplementedError

    def flush(self) -> list[bytes]:
        """Gives what it has held back, at the end of the stream."""
        return []

    def in_whole_reply(self, body: bytes) -> bytes:
        return body


class _Choice(msgspec.Struct):
    finish_reason: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    system_fingerprint: Any = None


class UsageHider(Filter):
    """Drops the usage event, and gives the last chunk back the fingerprint that vLLM moved."""

    def __init__(self) -> None:
        self._finishing = b""

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        kept = []
        for event in events:
            if not (self._finishing or _ENDING.search(event)):
                kept.append(event)
                continue
            chunk, finishing = _read(event), b"".join(self.flush())
            if chunk.usage and not chunk.choices:
                kept.append(_with_fingerprint(finishing, chunk.system_fingerprint))
            elif not chunk.system_fingerprint and any(c.finish_reason for c in chunk.choices or ()):
                kept.append(finishing)
                self._finishing = event
            else:
                kept += finishing, event
        return kept

    def flush(self) -> list[bytes]:
        finishing, self._finishing = self._finishing, b""
        return [finishing]


def _read(event: bytes) -> _Chunk:
    try:
        return msgspec.json.decode(event_data(event) or b"", type=_Chunk)
    except (ValueError, RecursionError):
        return _Chunk()


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    if not event or not fingerprint:
        return event
    fields, _, rest = event.rpartition(b"}")
    return b'%b,"system_fingerprint":%b}%b' % (fields, msgspec.json.encode(fingerprint), rest)


class IdSealer(Filter):
    """Puts the client's ids in place of the backend's, in a reply about a stored response."""

    changes_whole_replies = True

    def __init__(self, ids: ResponseIds, place: int, known: dict[str, str]) -> None:
        """`known` has the client's spelling of each id that has one, and gains the new ones."""
        self._ids, self._place, self._known = ids, place, known

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        return [self._in_event(each) if b'"response' in each else each for each in events]

    def in_whole_reply(self, body: bytes) -> bytes:
        """A response object with its ids sealed. Anything else is left as it is."""
        if isinstance(fields := fields_of(body), RequestError):
            return body
        sealed = {name: self._sealed(fields[name]) for name in _ID_FIELDS if name in fields}
        return msgspec.json.encode(fields | sealed) if sealed else body

    def _in_event(self, event: bytes) -> bytes:
        fields = fields_of(event_data(event) or b"")
        if isinstance(fields, RequestError) or fields.keys().isdisjoint(
            ("response", "response_id")
        ):
            return event
        if "response" in fields:
            fields["response"] = msgspec.Raw(self.in_whole_reply(bytes(fields["response"])))
        if "response_id" in fields:
            fields["response_id"] = self._sealed(fields["response_id"])
        others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
        data = msgspec.json.encode(fields).replace(b"\n", b"")
        return b"\n".join([*others, b"data: " + data, b"\n"])

    def _sealed(self, value: msgspec.Raw) -> msgspec.Raw:
        with contextlib.suppress(ValueError):
            if (plain := msgspec.json.decode(value, type=str)) not in self._known:
                self._known[plain] = self._ids.for_client(StoredResponse(plain, self._place))
            return msgspec.Raw(msgspec.json.encode(self._known[plain]))
        return value
