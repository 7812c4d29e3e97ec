"""All the work that grows with a request's body. A large one is done in another process.

Parsing holds the interpreter's lock, so a thread would still put a gap in every stream.
"""

import asyncio
import contextlib
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

from proxy.ingress.body_edits import with_cache_salt, with_usage, without_transfer_params
from proxy.ingress.inspection import Look, inspect
from proxy.ingress.routes import Api, Route
from proxy.lifecycle.errors import RequestError

_MAX_INLINE_BYTES = 1 << 20


class Order(NamedTuple):
    route: Route
    arrived_at: float
    salt_for: str | None
    """The tenant whose cache is to be kept apart."""
    wants_usage: bool
    wants_tokens: bool = False
    fields: tuple[str, ...] = ()
    """The keys of the body that policies ask for."""


class Prepared(NamedTuple):
    look: Look
    body: bytes
    """As the backend is to get it."""
    hides_usage: bool


def prepare(order: Order, body: bytes) -> Prepared | RequestError:
    route = order.route
    if order.salt_for is not None and route.operation:
        if isinstance(salted := with_cache_salt(body, order.salt_for), RequestError):
            return salted
        body = salted
    look = inspect(route, body, order.arrived_at, order.wants_tokens, order.fields)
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
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="large-bodies")
        self._pipe: Connection | None = None

    async def prepare(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        if sum(map(len, parts)) <= _MAX_INLINE_BYTES:
            return prepare(order, b"".join(parts))
        return await asyncio.wrap_future(self._thread.submit(self._prepare_apart, order, parts))

    def close(self) -> None:
        """The process ends when its pipe does."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._pipe = None

    def _prepare_apart(self, order: Order, parts: list[bytes]) -> Prepared | RequestError:
        """Joining, writing and reading all let go of the lock."""
        body = b"".join(parts)
        if self._pipe is None or self._pipe.poll():  # between orders, readable means dead
            self._pipe, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            context.Process(target=_serve_orders, args=(theirs,), daemon=True).start()
            theirs.close()
        pipe = self._pipe
        pipe.send(order)
        pipe.send_bytes(body)
        result: Prepared | RequestError = pipe.recv()
        edited = pipe.recv_bytes()
        return result if isinstance(result, RequestError) else result._replace(body=edited or body)


def _serve_orders(pipe: Connection) -> None:
    # Ctrl-C reaches it too, but the proxy drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            order, body = pipe.recv(), pipe.recv_bytes()
            result, edited = prepare(order, body), b""
            if isinstance(result, Prepared):
                result, edited = result._replace(body=b""), result.body * (result.body is not body)
            pipe.send(result)
            pipe.send_bytes(edited)
            del body, edited
