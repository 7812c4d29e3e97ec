"""Which headers cross the proxy, in each direction. The rest describe one hop only."""

from collections.abc import Callable, Collection, Iterable, Mapping

from aiohttp import web
from msgspec import Struct

from backends.endpoint import CREDENTIAL_HEADERS
from backends.server import Server
from proxy.config.schema import Config
from tracing.timeline import Timeline

_ONE_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"}
    | {b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
    | {b"content-length", b"x-request-id"}
)
# aiohttp has decoded the body by now, and a compressed reply could not be observed.
_NOT_FORWARDED = _ONE_HOP | {b"host", b"expect", b"content-encoding", b"accept-encoding"}
_NOT_FORWARDED |= {b"traceparent"}
# SGLang lets these headers replace a body's priority, rank and transfer address.
_NOT_FORWARDED_PREFIXES = (b"x-tokenlane-", b"x-override-")
_CREDENTIALS = frozenset(map(str.encode, CREDENTIAL_HEADERS))
_PLACEMENT = frozenset({b"x-vllm-priority", b"x-data-parallel-rank"})
_TO_HOSTED = {b"content-type", b"accept", b"anthropic-version", b"anthropic-beta", b"openai-beta"}
_FROM_HOSTED = {b"content-type", b"content-encoding", b"cache-control", b"retry-after"}
# Engines allow every origin by default.
_NOT_RETURNED = _ONE_HOP | {b"access-control-allow-origin", b"access-control-allow-credentials"}
_NOT_RETURNED |= {b"access-control-expose-headers"}


def request_head(
    request: web.BaseRequest,
    server: Server,
    body_bytes: int,
    own: Mapping[str, str],
    config: Config,
    target: str,
) -> bytes:
    """The head of a call on the client's behalf. `target` is its path and query."""
    endpoint = server.endpoint
    start = (
        f"{request.method} {endpoint.target(target)} HTTP/1.1\r\n"
        f"host: {server.address.authority}\r\n"
        f"content-length: {body_bytes}\r\naccept-encoding: identity\r\n"
    )
    given: Iterable[tuple[bytes, bytes]] = request.raw_headers
    if server.backend.is_hosted:
        given, own = [each for each in given if each[0].lower() in _TO_HOSTED], {}
    dropped = _NOT_FORWARDED
    if endpoint.has_own_key or config.keeps_credentials:  # then the client's are not for it
        dropped |= _CREDENTIALS
    if config.has_tenants:
        dropped |= _PLACEMENT | {b"cookie"}
    if added := endpoint.own_headers | server.rank_headers:
        dropped = dropped.union(map(str.encode, added))
    return b"%b%b%b\r\n" % (
        start.encode(errors="surrogateescape"),
        _passed_on(given, dropped),
        _lines({**own, **added}),
    )


def from_hosted(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Leaves out a provider's cookies, and what it says of the account and its limits."""
    return [each for each in headers if each[0] in _FROM_HOSTED]


def reply_headers(from_backend: Iterable[tuple[bytes, bytes]], own: Mapping[str, str]) -> bytes:
    return _passed_on(from_backend, _NOT_RETURNED.union(map(str.encode, own))) + _lines(own)


class ReplyHeaders(Struct):
    """The headers that the proxy adds to one request's reply."""

    timeline: Timeline
    trace_id: int
    clock: Callable[[], float]
    cors: Mapping[str, str]
    from_policies: Mapping[str, str] = {}

    def now(self) -> dict[str, str]:
        timeline, headers = self.timeline, {**self.from_policies, **self.cors}
        headers["x-request-id"] = timeline.request_id
        headers["x-tokenlane-trace-id"] = f"{self.trace_id:032x}"
        if timeline.streamed:
            headers["x-accel-buffering"] = "no"  # or nginx would hold tokens back
        if timeline.class_name:
            headers["x-tokenlane-class"] = timeline.class_name
        if timeline.attempts:
            headers["x-tokenlane-queue-ms"] = f"{timeline.queue_ms_at(self.clock()):.1f}"
        if call := timeline.last_call:
            headers["x-tokenlane-backend"] = call.public_name
            if call.rank is not None:
                headers["x-tokenlane-rank"] = str(call.rank)
            if timeline.model and timeline.model.isascii():
                headers["x-tokenlane-model"] = timeline.model
        if call := timeline.prefill_call:
            headers["x-tokenlane-prefill-backend"] = call.public_name
            if call.rank is not None:
                headers["x-tokenlane-prefill-rank"] = str(call.rank)
        return headers


def cors_headers(request: web.BaseRequest, origins: Collection[str]) -> dict[str, str]:
    origin = request.headers.get("origin") if origins else None
    if not origin or not (origin in origins or "*" in origins):
        return {}
    allowed = origin if origin in origins else "*"
    return {
        "access-control-allow-origin": allowed,
        "access-control-expose-headers": "*",
        "vary": "origin",
    }


def _passed_on(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> bytes:
    lines = [
        b"%b: %b\r\n" % (name, value)
        for name, value in headers
        if (key := name.lower()) not in dropped and not key.startswith(_NOT_FORWARDED_PREFIXES)
    ]
    return b"".join(lines)


def _lines(headers: Mapping[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
