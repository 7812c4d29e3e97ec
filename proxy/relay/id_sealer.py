"""Puts the client's ids in place of the backend's, in a reply about a stored response."""

import contextlib

import msgspec

from proxy.protocol.body_edits import fields_of
from proxy.protocol.errors import RequestError
from proxy.protocol.response_ids import ResponseIds, Stored
from proxy.protocol.sse import event_data

_ID_FIELDS = ("id", "previous_response_id", "response_id")


class IdSealer:
    def __init__(self, ids: ResponseIds, place: int, known: dict[str, str]) -> None:
        """`known` has the client's spelling of each id that has one, and gains the new ones."""
        self._ids, self._place, self._known = ids, place, known

    def filter(self, events: list[bytes]) -> list[bytes]:
        return [self._in_event(each) if b'"response' in each else each for each in events]

    def flush(self) -> bytes:
        return b""

    def in_response(self, body: bytes) -> bytes:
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
            fields["response"] = msgspec.Raw(self.in_response(bytes(fields["response"])))
        if "response_id" in fields:
            fields["response_id"] = self._sealed(fields["response_id"])
        others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
        data = msgspec.json.encode(fields).replace(b"\n", b"")
        return b"\n".join([*others, b"data: " + data, b"\n"])

    def _sealed(self, value: msgspec.Raw) -> msgspec.Raw:
        with contextlib.suppress(ValueError):
            if (plain := msgspec.json.decode(value, type=str)) not in self._known:
                self._known[plain] = self._ids.for_client(Stored(plain, self._place))
            return msgspec.Raw(msgspec.json.encode(self._known[plain]))
        return value
