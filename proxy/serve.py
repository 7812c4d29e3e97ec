"""The life of the serving process: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal

import uvloop

from proxy.app import listen
from proxy.config_reader import ConfigError
from proxy.reload import Reloader
from proxy.service import Service
from proxy.setup import Source

log = logging.getLogger("tokenlane")

_DRAIN_POLL_S = 0.05
# Requests free nearly all they allocate, so the default of 700 mostly walks live ones.
_GC_ALLOCATIONS = 10_000


def serve(source: Source) -> None:
    """Returns after a drain. Raises ConfigError if it cannot start."""
    raise_open_file_limit()
    uvloop.run(_serve(source))


async def _serve(source: Source) -> None:
    content = source.read()
    setup = source.load(content)
    async with contextlib.AsyncExitStack() as stack:
        service = Service(setup)
        stack.push_async_callback(service.close)
        reloader, stop = Reloader(source, service, content), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, reloader.ask)
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        try:
            listener = await listen(service)
        except OSError as error:
            raise ConfigError("listen", error.strerror or str(error)) from None
        stack.push_async_callback(listener.close)
        if source.path:
            service.reload = lambda: asyncio.shield(reloader.reload_now())
            stack.callback(asyncio.create_task(reloader.watch()).cancel)
        gc.freeze()  # what the imports made need not be walked by every collection
        gc.set_threshold(_GC_ALLOCATIONS)
        scheme = "https" if service.bound.tls_cert_file else "http"
        log.info("listening on %s://%s:%d (%s)", scheme, *listener.address, setup.summary)
        await stop.wait()
        stop.clear()
        await drain(service, stop)


async def drain(service: Service, hurry: asyncio.Event) -> None:
    """Refuses new work and lets the rest end. What outlasts the limit is ended with an error."""
    service.is_draining = True
    if delay_s := service.config.timeouts.drain_delay_s:
        log.info("no longer ready, but taking requests for %g s more", delay_s)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hurry.wait(), delay_s)
    service.is_refusing = True
    drain_s, loop = service.config.timeouts.drain_s, asyncio.get_running_loop()
    log.info(
        "draining %d requests for up to %g s, or until a second signal",
        len(service.cutoffs),
        drain_s,
    )
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(drain_s):
            while service.cutoffs and not hurry.is_set():  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_S)
    if service.cutoffs:
        log.warning("ending %d unfinished requests", len(service.cutoffs))
        for cutoff in service.cutoffs:
            cutoff.reschedule(loop.time())
        await asyncio.sleep(_DRAIN_POLL_S)


def raise_open_file_limit() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (OSError, ValueError):
        log.warning("the open file limit stays at %d, enough for %d streams", soft, soft // 2)
