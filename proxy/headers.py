"""Which headers cross the proxy, in each direction. The rest describe one hop only."""

from collections.abc import Iterable, Mapping

from aiohttp import web

from backends.server import Server

_ONE_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"}
    | {b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
    | {b"content-length", b"x-request-id"}
)
# aiohttp has decoded the body by now, and a compressed reply could not be observed.
_NOT_FORWARDED = _ONE_HOP | {b"host", b"expect", b"content-encoding", b"accept-encoding"}
_NOT_FORWARDED |= {b"traceparent"}
_NOT_FORWARDED_WITH_KEY = _NOT_FORWARDED | {b"authorization", b"x-api-key"}


def request_head(
    request: web.BaseRequest, server: Server, body_bytes: int, own: Mapping[str, str]
) -> bytes:
    address, query = server.address, request.rel_url.raw_query_string
    target = f"{address.prefix}{request.path}?{query}" if query else address.prefix + request.path
    start = (
        f"{request.method} {target} HTTP/1.1\r\nhost: {address.authority}\r\n"
        f"content-length: {body_bytes}\r\naccept-encoding: identity\r\n"
    )
    dropped = _NOT_FORWARDED_WITH_KEY if server.auth_headers else _NOT_FORWARDED
    return b"%b%b%b\r\n" % (
        start.encode(errors="surrogateescape"),
        _passed_on(request.raw_headers, dropped),
        _lines({**own, **server.auth_headers}),
    )


def reply_headers(from_backend: Iterable[tuple[bytes, bytes]], own: Mapping[str, str]) -> bytes:
    return _passed_on(from_backend, _ONE_HOP) + _lines(own)


def _passed_on(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> bytes:
    lines = [
        b"%b: %b\r\n" % (name, value)
        for name, value in headers
        if (key := name.lower()) not in dropped and not key.startswith(b"x-tokenlane-")
    ]
    return b"".join(lines)


def _lines(headers: Mapping[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
