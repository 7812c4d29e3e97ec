"""The ids that clients get for stored responses.

Each is the backend's own id and its place, sealed for one tenant. So every replica knows whose a
response is and where it is, with nothing to remember.
"""

import contextlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

import msgspec
from xxhash import xxh32_intdigest

from backends.server import Server
from proxy.protocol.errors import RequestError, bad_request
from proxy.protocol.sealing import Sealer

_PREFIX = "resp_tl"
_UNKNOWN_RESPONSE = bad_request("response_not_found", "No stored response has that id.", 404)


class StoredResponse(NamedTuple):
    id: str
    """The id that its backend knows it by."""
    place: int | None = None


def place_of(server: Server) -> int:
    """A hash of the server's name, above the 8 bits of its rank."""
    return xxh32_intdigest(server.backend.public_name.encode()) << 8 | (server.rank or 0)


def server_at(place: int | None, servers: list[Server]) -> Server | None:
    """The server of a place. If that rank is gone, another will do, as they share their store."""
    named = [each for each in servers if place is not None and place_of(each) >> 8 == place >> 8]
    return min(named, key=lambda each: place_of(each) != place, default=None)


class ResponseIds(NamedTuple):
    """One tenant's ids."""

    sealer: Sealer
    allows_plain: bool
    """Whether a backend's own id may be used, because there are no tenants to keep apart."""

    def for_client(self, stored: StoredResponse) -> str:
        sealed = self.sealer.seal(msgspec.msgpack.encode(stored))
        return _PREFIX + urlsafe_b64encode(sealed).decode().rstrip("=")

    def from_client(self, given: str) -> StoredResponse | RequestError:
        if given.startswith(_PREFIX):
            with contextlib.suppress(ValueError):
                if opened := self.sealer.open(
                    urlsafe_b64decode(given.removeprefix(_PREFIX) + "==")
                ):
                    return msgspec.msgpack.decode(opened, type=StoredResponse)
        return StoredResponse(given) if self.allows_plain else _UNKNOWN_RESPONSE
