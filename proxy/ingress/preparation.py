"""All the work that grows with a request's body. A heavy one is done in another process.

Parsing holds the interpreter's lock, so a thread would still put a gap in every stream.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from msgspec import Struct
from msgspec.structs import replace

from proxy.ingress.inspection import Look, inspect
from proxy.protocol.body_edits import edited, with_usage
from proxy.protocol.errors import PROXY_ERROR, SHUTDOWN, RequestError
from proxy.protocol.json_body import SMALL_BODY_BYTES, estimate_values
from proxy.protocol.response_ids import ResponseIds, Stored
from proxy.protocol.routes import Api, Route

log = logging.getLogger("tokenlane")

# A value takes up to a microsecond to read, so this bounds how long a body holds the event loop.
_MAX_INLINE_VALUES = 40_000
_MAX_HELPERS = min(8, max(4, os.cpu_count() or 1))
# The time for each try. The second is long, in case the body or the machine was only slow.
_HELPER_LIMITS_S = (8.0, 120.0)


class Order(Struct, frozen=True):
    route: Route
    arrived_at: float
    salt_secret: bytes | None
    """The secret of the tenant's cache salts, if its cache is to be kept apart."""
    wants_usage: bool
    wants_tokens: bool = False
    fields: tuple[str, ...] = ()
    """The keys of the body that policies ask for."""
    form_boundary: bytes | None = None
    """What separates the parts, if the body is a multipart form."""
    keeps_billing_line: bool = False
    """Whether a backend takes Claude Code's billing line as part of the prompt."""
    is_of_tenant: bool = False
    may_yield: bool = False
    """Whether every backend serves a `priority` above 0 later, so that a tenant may set one."""
    response_ids: ResponseIds | None = None


class Prepared(Struct, frozen=True):
    look: Look
    body: bytes
    """The body as the backend is to get it."""
    hides_usage: bool
    previous: Stored | None = None
    """The stored response that the request continues."""


def prepare(order: Order, body: bytes) -> Prepared | RequestError:
    route = order.route
    look = inspect(
        route,
        body,
        order.arrived_at,
        order.wants_tokens,
        order.fields,
        order.form_boundary,
        order.keeps_billing_line,
        order.salt_secret,
    )
    if isinstance(look, RequestError):
        return look
    changes = {"cache_salt": look.salt} if look.salt and look.has_own_salt else {}
    previous = None
    if look.previous_response_id and order.response_ids:
        found = order.response_ids.from_client(look.previous_response_id)
        if isinstance(found, RequestError):
            return found
        if (previous := found).id != look.previous_response_id:
            changes["previous_response_id"] = previous.id
    dropped = set(look.tenant_fields if order.is_of_tenant else ())
    if look.priority and order.may_yield:
        dropped.discard("priority")
    if changes or dropped or look.has_transfer_params:
        if isinstance(cleaned := edited(body, changes, dropped), RequestError):
            return cleaned
        body = cleaned
    # The other APIs put usage in every stream.
    may_lack_usage = look.request.streamed and route.generates and route.api is Api.OPENAI
    asking = may_lack_usage and order.wants_usage and with_usage(body)
    return Prepared(look, asking or body, bool(asking), previous)


class Preparer:
    """Prepares bodies, the heavy ones in helper processes that start only when all are busy."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_HELPERS, thread_name_prefix="large-bodies")
        self._helpers: dict[int, _Helper] = {}
        """The helper of each thread."""
        self._is_closed = False

    async def prepare(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        if sum(map(len, parts)) <= SMALL_BODY_BYTES:
            parts = [body := b"".join(parts)]
            is_short = len(body) <= 2 * _MAX_INLINE_VALUES  # a value takes two bytes at least
            if is_short or estimate_values(body) <= _MAX_INLINE_VALUES:
                return prepare(order, body)
        return await asyncio.wrap_future(self._threads.submit(self._prepare_apart, order, parts))

    def close(self) -> None:
        """Kills the helpers, since one that is stopped would keep this process from ending."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in list(self._helpers.values()):
            helper.process.kill()

    def _prepare_apart(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        """Sends a body to this thread's helper, and to a new one if that dies or hangs."""
        body, thread = b"".join(parts), threading.get_ident()
        for limit_s in _HELPER_LIMITS_S:
            if self._is_closed:
                return SHUTDOWN
            if (helper := self._helpers.get(thread)) is None or not helper.process.is_alive():
                helper = self._helpers[thread] = _Helper()
            try:
                return helper.prepare(order, body, limit_s)
            except (EOFError, OSError):
                log.warning("the process that parses large bodies died or hung, and is replaced")
                self._helpers.pop(thread).process.kill()
        return PROXY_ERROR


class _Helper:
    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_serve_orders, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def prepare(self, order: Order, body: bytes, limit_s: float) -> Prepared | RequestError:
        """None of its steps holds the interpreter's lock. Raises EOFError or OSError."""
        (watchdog := threading.Timer(limit_s, self.process.kill)).start()
        try:
            self._pipe.send(order)
            self._pipe.send_bytes(body)
            result: Prepared | RequestError = self._pipe.recv()
            changed = self._pipe.recv_bytes()
        finally:
            watchdog.cancel()
        return result if isinstance(result, RequestError) else replace(result, body=changed or body)


def _serve_orders(pipe: Connection) -> None:
    # Ctrl-C reaches it too, but the proxy drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            order, body = pipe.recv(), pipe.recv_bytes()
            result, changed = prepare(order, body), b""
            if isinstance(result, Prepared):
                result, changed = replace(result, body=b""), result.body * (result.body is not body)
            pipe.send(result)
            pipe.send_bytes(changed)
            del body, changed
