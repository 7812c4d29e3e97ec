"""A request as it is handed from the ingress to the relay."""

from msgspec import Struct

from policies.api import Request
from policies.scheduler.backend import Backend
from proxy.protocol.errors import RequestError
from proxy.protocol.response_ids import ResponseIds


class Intake(Struct, frozen=True):
    """A request that has been read and inspected."""

    request: Request
    body: bytes
    """The body as the backend is to get it."""
    lacks_usage: bool
    """Whether it is a stream whose client asked for no usage."""
    sample: bytes
    """The end of the prompt's text, should its tokens need counting."""
    path: str
    """The path as the backend is to get it."""
    salt: str | None = None
    """The cache salt to add to the body, for a backend that takes one."""
    response_ids: ResponseIds | None = None
    """The tenant's ids, if the reply may name a stored response."""
    known_ids: dict[str, str] = {}
    """The client's id of each stored response that has one, by the backend's."""
    only: Backend | None = None
    """The backend that holds the stored response to which the request refers."""
    error: RequestError | None = None
    """Why no backend could ever serve it, if that is so."""
