"""The life of the serving process: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from typing import cast

import msgspec
import uvloop

from proxy.config.reader import ConfigError
from proxy.config.schema import Config
from proxy.config.setup import Setup, Source
from proxy.server.app import listen, listen_to_siblings
from proxy.server.logs import configure_logging, start_logging
from proxy.server.service import Service
from proxy.server.workers.siblings import Worker
from proxy.server.workers.supervisor import Supervisor, open_sockets

log = logging.getLogger("tokenlane")

_POLL_S = 0.05
_MAX_WARM_UP_S = 2.0
# Requests free nearly all they allocate, so the default of 700 mostly walks live ones.
_GC_ALLOCATIONS = 10_000


def serve(source: Source) -> None:
    """Returns after a drain. Raises ConfigError if it cannot start."""
    raise_open_file_limit()
    setup = source.load(content := source.read())
    if source.num_workers == 1:
        uvloop.run(_serve(source, content, setup))
        return
    with _listening():
        sockets = open_sockets(setup.config.listen, source.num_workers)
    configure_logging(setup.config.log)
    _announce(setup, sockets[0].getsockname()[:2])
    supervisor = Supervisor(partial(_run_worker, source, setup.config), sockets)
    if not asyncio.run(supervisor.run(content)):
        raise ConfigError("", "a worker cannot start; the log has its reason")


def _run_worker(source: Source, first: Config, worker: Worker, bound: socket.socket) -> None:
    """What takes a restart stays as in the `first` config, or a replacement would differ."""
    os.setpgid(0, 0)  # or Ctrl-C would come twice: from the terminal, and from the supervisor
    start_logging(worker=worker.number)
    source = replace(source, worker_number=worker.number)
    content = worker.last_good_config.read_bytes()
    setup = source.load(content, bound=first.listen)
    config = msgspec.structs.replace(setup.config, listen=first.listen, redis=first.redis)
    uvloop.run(_serve(source, content, setup._replace(config=config), worker, bound))


async def _serve(
    source: Source,
    content: bytes,
    setup: Setup,
    worker: Worker | None = None,
    bound: socket.socket | None = None,
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        service = Service(setup, worker=worker)
        stack.push_async_callback(service.close)
        reloader, stop = service.new_reloader(source, content), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, reloader.ask)
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        if worker:
            stack.push_async_callback((await listen_to_siblings(service, worker)).cleanup)
            _stop_with_the_supervisor(service, stop)
            # Its share of the connections waits, where a first probe would turn it away.
            await _until_ready(service)
        with _listening():
            listener = await listen(service, bound)
        stack.push_async_callback(listener.close)
        if source.path:
            service.reloads.now = lambda: asyncio.shield(reloader.reload_now())
            stack.callback(asyncio.create_task(reloader.watch()).cancel)
        gc.freeze()  # what the imports made need not be walked by every collection
        gc.set_threshold(_GC_ALLOCATIONS)
        if not worker:
            _announce(setup, listener.address)
        await stop.wait()
        stop.clear()
        await service.shutdown.drain(service.config.timeouts, stop)


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError("listen", error.strerror or str(error)) from None


def _announce(setup: Setup, address: tuple[str, int]) -> None:
    scheme = "https" if setup.config.listen.tls_cert_file else "http"
    log.info("listening on %s://%s:%d (%s)", scheme, *address, setup.summary)


def _stop_with_the_supervisor(service: Service, stop: asyncio.Event) -> None:
    """Only SIGINT hurries a worker, since systemd sends it a SIGTERM beside the supervisor's."""

    def begin_drain() -> None:
        loop.remove_reader(parent.sentinel)
        if not service.shutdown.is_draining:
            stop.set()

    loop, parent = asyncio.get_running_loop(), cast(BaseProcess, multiprocessing.parent_process())
    loop.add_reader(parent.sentinel, begin_drain)
    loop.add_signal_handler(signal.SIGTERM, begin_drain)


async def _until_ready(service: Service) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MAX_WARM_UP_S):
            while not service.state.is_ready:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)


def raise_open_file_limit() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (OSError, ValueError):
        log.warning("the open file limit stays at %d, enough for %d streams", soft, soft // 2)
