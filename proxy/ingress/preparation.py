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

from proxy.ingress.inspection import BodyOptions, Inspection, inspect
from proxy.protocol.body_edits import edited
from proxy.protocol.errors import PROXY_ERROR, SHUTDOWN, RequestError
from proxy.protocol.json_body import SMALL_BODY_BYTES, estimate_values
from proxy.protocol.response_ids import StoredResponse

log = logging.getLogger("tokenlane")

# A value takes up to a microsecond to read, so this bounds how long a body holds the event loop.
_MAX_INLINE_VALUES = 40_000
_MAX_INLINE_FORM_BYTES = 16 << 10
_MAX_HELPERS = min(8, max(4, os.cpu_count() or 1))
# The time for each try. The second is long, in case the body or the machine was only slow.
_HELPER_LIMITS_S = (8.0, 120.0)


class PreparedBody(Struct, frozen=True):
    inspection: Inspection
    body: bytes
    """The body as the backend is to get it."""
    previous: StoredResponse | None = None
    """The stored response that the request continues."""


def prepare(options: BodyOptions, body: bytes) -> PreparedBody | RequestError:
    inspection = inspect(body, options)
    if isinstance(inspection, RequestError):
        return inspection
    changes = {"cache_salt": inspection.salt} if inspection.salt and inspection.has_own_salt else {}
    previous = None
    if inspection.previous_response_id and options.response_ids:
        found = options.response_ids.from_client(inspection.previous_response_id)
        if isinstance(found, RequestError):
            return found
        if (previous := found).id != inspection.previous_response_id:
            changes["previous_response_id"] = previous.id
    dropped = set(inspection.tenant_fields if options.is_of_tenant else ())
    if inspection.priority and options.may_yield:
        dropped.discard("priority")
    if changes or dropped or inspection.has_transfer_params:
        if isinstance(cleaned := edited(body, changes, dropped), RequestError):
            return cleaned
        body = cleaned
    return PreparedBody(inspection, body, previous)


class Preparer:
    """Prepares bodies, the heavy ones in helper processes that start only when all are busy."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_HELPERS, thread_name_prefix="large-bodies")
        self._helpers: dict[int, _Helper] = {}
        """The helper of each thread."""
        self._is_closed = False

    async def prepare(
        self, options: BodyOptions, parts: list[bytes]
    ) -> PreparedBody | RequestError:
        if sum(map(len, parts)) <= (
            _MAX_INLINE_FORM_BYTES if options.form_type else SMALL_BODY_BYTES
        ):
            parts = [body := b"".join(parts)]
            is_short = len(body) <= 2 * _MAX_INLINE_VALUES  # a value takes two bytes at least
            if is_short or estimate_values(body) <= _MAX_INLINE_VALUES:
                return prepare(options, body)
        return await asyncio.wrap_future(self._threads.submit(self._prepare_apart, options, parts))

    def close(self) -> None:
        """Kills the helpers, since one that is stopped would keep this process from ending."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in list(self._helpers.values()):
            helper.process.kill()

    def _prepare_apart(
        self, options: BodyOptions, parts: list[bytes]
    ) -> PreparedBody | RequestError:
        """Sends a body to this thread's helper, and to a new one if that dies or hangs."""
        body, thread = b"".join(parts), threading.get_ident()
        for limit_s in _HELPER_LIMITS_S:
            if self._is_closed:
                return SHUTDOWN
            if (helper := self._helpers.get(thread)) is None or not helper.process.is_alive():
                helper = self._helpers[thread] = _Helper()
            try:
                return helper.prepare(options, body, limit_s)
            except (EOFError, OSError):
                log.warning("the process that parses large bodies died or hung, and is replaced")
                self._helpers.pop(thread).process.kill()
        return PROXY_ERROR


class _Helper:
    """A process that prepares bodies.

    `ProcessPoolExecutor` cannot kill one hung worker, and it pickles the body under the lock: with
    64 MB the event loop stood still for about 150 ms, against 12 ms with this pipe.
    """

    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def prepare(
        self, options: BodyOptions, body: bytes, limit_s: float
    ) -> PreparedBody | RequestError:
        """None of its steps holds the interpreter's lock. Raises EOFError or OSError."""
        (watchdog := threading.Timer(limit_s, self.process.kill)).start()
        try:
            self._pipe.send(options)
            self._pipe.send_bytes(body)
            result: PreparedBody | RequestError = self._pipe.recv()
            changed = self._pipe.recv_bytes()
        finally:
            watchdog.cancel()
        return result if isinstance(result, RequestError) else replace(result, body=changed or body)


def _serve(pipe: Connection) -> None:
    # Ctrl-C reaches it too, but the proxy drains first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            options, body = pipe.recv(), pipe.recv_bytes()
            result, changed = prepare(options, body), b""
            if isinstance(result, PreparedBody):
                result, changed = replace(result, body=b""), result.body * (result.body is not body)
            pipe.send(result)
            pipe.send_bytes(changed)
            del body, changed
