"""The life of the serving process: start, reload on SIGHUP, drain on SIGTERM or upgrade."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import re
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

from proxy.admin.workers import Worker
from proxy.config.reader import ConfigError
from proxy.config.schema import Config
from proxy.config.setup import Setup, Source
from proxy.server.app import listen, listen_to_siblings
from proxy.server.handover import Handover, tell_systemd_ready
from proxy.server.logs import configure_logging, start_logging
from proxy.server.service import Service
from proxy.server.shutdown import Shutdown, close_listening, stop_accepting
from proxy.server.supervisor import Supervisor, open_sockets
from tracing.tasks import supervise

log = logging.getLogger("tokenlane")

_POLL_S = 0.05
_MAX_WARM_UP_S = 2.0
# Requests free nearly all they allocate, so the default of 700 mostly walks live ones.
_GC_ALLOCATIONS = 10_000


def serve(source: Source) -> None:
    """Runs the proxy until it has drained. Raises ConfigError if it cannot start."""
    raise_open_file_limit()
    setup = source.load(content := source.read())
    settings = setup.config.listen
    with _listening():
        handover = Handover(settings, source.num_workers) if settings.handover_socket else None
        if source.num_workers == 1 and not handover:
            sockets = []
        else:
            sockets = (handover and handover.inherit()) or open_sockets(
                settings, source.num_workers
            )
    if source.num_workers == 1:
        uvloop.run(_serve(source, content, setup, None, next(iter(sockets), None), handover))
        return
    configure_logging(setup.config.log)
    _announce(setup, sockets[0].getsockname()[:2])
    supervisor = Supervisor(partial(_run_worker, source, setup.config), sockets, handover)
    if not asyncio.run(supervisor.run(content)):
        raise ConfigError("", "a worker cannot start; the log has its reason")


def _run_worker(source: Source, first: Config, worker: Worker, bound: socket.socket) -> None:
    """Runs one worker. Settings that need a restart come from `first`, so all workers agree."""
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
    handover: Handover | None = None,
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if worker:
            stack.callback(supervise("pulse", worker.show_life).cancel)
        service = Service(setup, worker=worker)
        stack.push_async_callback(service.close)
        reloader, stops = service.new_reloader(source, content), _StopSignals(service.shutdown)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, reloader.ask)
        loop.add_signal_handler(signal.SIGTERM, stops.stop_or_hurry)
        loop.add_signal_handler(signal.SIGINT, stops.stop_or_hurry)
        if worker:
            _follow_the_supervisor(stops)
            stack.push_async_callback((await listen_to_siblings(service, worker)).cleanup)
            worker.share_changes(
                service.fleet_changes
            )  # any later change reaches it from its siblings
        if worker or (handover and handover.has_predecessor):
            # Connections wait or go to the old process, where a first probe would turn them away.
            await _until_ready(service)
        with _listening():
            listener = await listen(service, bound)
        stack.push_async_callback(listener.close)
        stops.sockets = listener.acceptor.sockets
        if source.path:
            service.reloads.now = lambda: asyncio.shield(reloader.reload_now())
            stack.callback(supervise("config", reloader.watch).cancel)
        gc.freeze()  # what the imports made need not be walked by every collection
        gc.set_threshold(_GC_ALLOCATIONS)
        if handover:
            stack.callback(handover.take_over(stops.sockets, stops.hand_over).cancel)
        if not worker:
            _announce(setup, listener.address)
            tell_systemd_ready()
        await stops.stopping.wait()
        await service.shutdown.drain(service.config.timeouts, stops.hurrying)
        await stop_accepting(stops.sockets)


class _StopSignals:
    """What ends a process: signals, or a request from its successor."""

    def __init__(self, shutdown: Shutdown) -> None:
        self.stopping, self.hurrying = asyncio.Event(), asyncio.Event()
        self.sockets: list[socket.socket] = []
        self._shutdown = shutdown
        self._was_signalled = False

    def stop(self) -> None:
        self._was_signalled = True
        self.stopping.set()

    def stop_or_hurry(self) -> None:
        if self._was_signalled:
            self.hurrying.set()
        self.stop()

    def hand_over(self) -> None:
        self._shutdown.is_handed_over = True
        close_listening(self.sockets)
        self.stopping.set()


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError("listen", error.strerror or str(error)) from None


def _announce(setup: Setup, address: tuple[str, int]) -> None:
    scheme = "https" if setup.config.listen.tls_cert_file else "http"
    host, port = address
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    log.info("listening on %s (%s)", url, setup.summary)
    log.info("the dashboard is at %s/ui", re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])", "127.0.0.1", url))


def _follow_the_supervisor(stops: _StopSignals) -> None:
    """Sets up a worker's signals. Only SIGINT hurries it, since systemd adds its own SIGTERM."""

    def stop() -> None:
        loop.remove_reader(parent.sentinel)
        stops.stop()

    loop, parent = asyncio.get_running_loop(), cast(BaseProcess, multiprocessing.parent_process())
    loop.add_reader(parent.sentinel, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    loop.add_signal_handler(signal.SIGUSR2, stops.hand_over)


async def _until_ready(service: Service) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MAX_WARM_UP_S):
            while not service.state.is_ready:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)


def raise_open_file_limit() -> None:
    """Raises the limit on open files, which is usually 1,024. Each stream takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (OSError, ValueError):
        log.warning("the open file limit stays at %d, enough for %d streams", soft, soft // 2)
