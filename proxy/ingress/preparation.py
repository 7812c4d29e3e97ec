"""All the work that grows with a request's body. A heavy one is done in another process.

Parsing holds the interpreter's lock, so a thread would still put a gap in every stream.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from msgspec import Struct
from msgspec.structs import replace

from proxy.ingress.body_edits import with_cache_salt, with_usage, without_transfer_params
from proxy.ingress.inspection import Look, inspect
from proxy.ingress.json_body import SMALL_BODY_BYTES, estimate_values
from proxy.ingress.routes import Api, Route
from proxy.lifecycle.errors import RequestError

# A value takes up to a microsecond to read, so this bounds how long a body holds the event loop.
_MAX_INLINE_VALUES = 40_000
_MAX_HELPERS = min(8, max(4, os.cpu_count() or 1))


class Order(Struct, frozen=True):
    route: Route
    arrived_at: float
    salt_for: str | None
    """The tenant whose cache is to be kept apart."""
    wants_usage: bool
    wants_tokens: bool = False
    fields: tuple[str, ...] = ()
    """The keys of the body that policies ask for."""
    form_boundary: bytes | None = None
    """What separates the parts, if the body is a multipart form."""
    keeps_billing_line: bool = False
    """Whether a backend takes Claude Code's billing line as part of the prompt."""


class Prepared(Struct, frozen=True):
    look: Look
    body: bytes
    """The body as the backend is to get it."""
    hides_usage: bool


def prepare(order: Order, body: bytes) -> Prepared | RequestError:
    route = order.route
    if order.salt_for is not None and route.operation:
        if isinstance(salted := with_cache_salt(body, order.salt_for), RequestError):
            return salted
        body = salted
    look = inspect(
        route,
        body,
        order.arrived_at,
        order.wants_tokens,
        order.fields,
        order.form_boundary,
        order.keeps_billing_line,
    )
    if isinstance(look, RequestError):
        return look
    if look.has_transfer_params:
        if isinstance(cleaned := without_transfer_params(body), RequestError):
            return cleaned
        body = cleaned
    # The other APIs put usage in every stream.
    may_lack_usage = look.request.streamed and route.generates and route.api is Api.OPENAI
    edited = may_lack_usage and order.wants_usage and with_usage(body)
    return Prepared(look, edited or body, hides_usage=bool(edited))


class Preparer:
    """Prepares bodies, the heavy ones in helper processes that start only when all are busy."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_HELPERS, thread_name_prefix="large-bodies")
        self._own = threading.local()

    async def prepare(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        if sum(map(len, parts)) <= SMALL_BODY_BYTES:
            parts = [body := b"".join(parts)]
            is_short = len(body) <= 2 * _MAX_INLINE_VALUES  # a value takes two bytes at least
            if is_short or estimate_values(body) <= _MAX_INLINE_VALUES:
                return prepare(order, body)
        return await asyncio.wrap_future(self._threads.submit(self._prepare_apart, order, parts))

    def close(self) -> None:
        """Stops the threads. Each helper process ends when its thread's pipe closes."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _prepare_apart(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        """Sends a body to this thread's helper. None of the steps holds the interpreter's lock."""
        body = b"".join(parts)
        pipe: Connection | None = getattr(self._own, "pipe", None)
        if pipe is None or pipe.poll():  # between orders, readable means dead
            pipe, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            context.Process(target=_serve_orders, args=(theirs,), daemon=True).start()
            theirs.close()
            self._own.pipe = pipe
        pipe.send(order)
        pipe.send_bytes(body)
        result: Prepared | RequestError = pipe.recv()
        edited = pipe.recv_bytes()
        return result if isinstance(result, RequestError) else replace(result, body=edited or body)


def _serve_orders(pipe: Connection) -> None:
    # Ctrl-C reaches it too, but the proxy drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            order, body = pipe.recv(), pipe.recv_bytes()
            result, edited = prepare(order, body), b""
            if isinstance(result, Prepared):
                result, edited = replace(result, body=b""), result.body * (result.body is not body)
            pipe.send(result)
            pipe.send_bytes(edited)
            del body, edited
