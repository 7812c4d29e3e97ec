"""Decides who may read the proxy's state, and who may change it."""

import contextlib
import hmac
from base64 import b64decode

from aiohttp import web

from backends.address import is_loopback
from proxy.config.schema import Config
from proxy.protocol.errors import RequestError, bad_request

_OF_REVERSE_PROXIES = ("forwarded", "x-forwarded-for", "x-real-ip", "via")
_NO_KEY_SET = bad_request(
    "admin_key_not_set", "This needs the admin key, and the config sets no admin.key.", 403
)
_WRONG_KEY = bad_request(
    "admin_key_needed", "This needs the admin key: as a bearer token, or as the password.", 401
)


def refusal(
    request: web.Request, config: Config, bound_host: str, is_change: bool = False
) -> RequestError | None:
    """The error with which to refuse an admin request, or None if it is allowed."""
    is_reading = not is_change and (request.method == "GET" or request.path == "/admin/explain")
    is_for_workers = request.path.startswith("/workers")
    # Browsers send an origin, and no web page may add a backend that would be sent the prompts.
    if is_for_workers and config.admin.open_workers and "origin" not in request.headers:
        return None
    if config.admin.key is None:
        is_open = is_reading and not is_for_workers and _is_local(request, bound_host)
        return None if is_open else _NO_KEY_SET
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    key = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    # A browser sends a saved password by itself, even for another site's form, so basic
    # authentication may only read.
    if scheme.lower() == "basic" and is_reading:
        with contextlib.suppress(ValueError):
            key = b64decode(given).partition(b":")[2]
    return None if hmac.compare_digest(key, config.admin.key.strip().encode()) else _WRONG_KEY


def _is_local(request: web.Request, bound_host: str) -> bool:
    if not is_loopback(bound_host) or any(name in request.headers for name in _OF_REVERSE_PROXIES):
        return False
    try:
        # A web page could otherwise read this by rebinding its own name to loopback.
        return is_loopback(request.url.host or "")
    except ValueError:  # the Host header is malformed
        return False
