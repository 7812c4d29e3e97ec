"""Starts the workers, passes signals on to them, and replaces one that dies or freezes."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from ctypes import c_uint64
from multiprocessing.process import BaseProcess
from pathlib import Path

from proxy.admin.workers import Worker
from proxy.config.schema import Listen
from proxy.server.handover import Handover, tell_systemd_ready
from proxy.server.listener import create_server

log = logging.getLogger("tokenlane")

_POLL_S = 0.1
# One that dies at once will most likely do so again.
_MIN_LIFE_S = 1.0
_MAX_FAILED_STARTS = 5
_FROZEN_AFTER_S, _MAX_START_S = 10.0, 60.0

RunWorker = Callable[[Worker, socket.socket], None]


def open_sockets(listen: Listen, count: int) -> list[socket.socket]:
    """Opens a socket for each worker, so that the kernel spreads connections evenly.

    Connections to a dead worker wait in its socket for its replacement.
    """
    family, *_, address = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)[0]
    # Alone first, or the port could silently be shared with another proxy's workers.
    with create_server(address, family) as alone:
        address = alone.getsockname()
    return [create_server(address, family, reuse_port=True) for _ in range(count)]


class Supervisor:
    def __init__(
        self, run_worker: RunWorker, sockets: list[socket.socket], handover: Handover | None
    ) -> None:
        self._run_worker = run_worker
        self._sockets = sockets
        self._processes: dict[Worker, tuple[BaseProcess, float]] = {}
        self._handover = handover
        self._is_stopping = self._was_signalled = False
        self._failed_starts: dict[Worker, int] = {}
        self._silences: dict[Worker, tuple[int, float]] = {}
        """Each worker's last pulse, and for how long that has not changed."""

    async def run(self, config: bytes) -> bool:
        """Runs the workers until all have drained. Returns False if one cannot start."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._pass_on, signal.SIGHUP)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        with tempfile.TemporaryDirectory(prefix="tokenlane-") as folder:
            count, secret = len(self._sockets), secrets.randbits(64)
            workers = [
                Worker(number, count, Path(folder), secret, multiprocessing.RawValue(c_uint64))
                for number in range(count)
            ]
            workers[0].keep_config(config)
            for worker in workers:
                self._start(worker)
            is_ready, handing_over = False, None
            while self._processes:
                await asyncio.sleep(_POLL_S)
                self._kill_the_frozen()
                self._replace_the_dead()
                have_started = all(each.socket_of(each.number).exists() for each in workers)
                if have_started and not (is_ready or self._is_stopping):
                    if self._handover:
                        handing_over = self._handover.take_over(self._sockets, self._hand_over)
                    is_ready = True
                    tell_systemd_ready()
            if handing_over:
                handing_over.cancel()
        return max(self._failed_starts.values(), default=0) < _MAX_FAILED_STARTS

    def _start(self, worker: Worker) -> None:
        worker.socket_of(worker.number).unlink(missing_ok=True)
        worker.pulse.value, self._silences[worker] = 0, (0, 0.0)
        arguments = worker, self._sockets[worker.number]
        process = multiprocessing.get_context("spawn").Process(
            target=self._run_worker, args=arguments
        )
        process.start()
        self._processes[worker] = process, time.monotonic()
        log.info("worker %d is process %s", worker.number, process.pid)

    def _kill_the_frozen(self) -> None:
        """Counts polls and not the clock, so that a pause of the whole machine kills nobody."""
        for worker, (process, _) in self._processes.items():
            pulse, (last_pulse, silent_s) = worker.pulse.value, self._silences[worker]
            silent_s = silent_s + _POLL_S if pulse == last_pulse else 0.0
            if silent_s > (_FROZEN_AFTER_S if pulse else _MAX_START_S):
                log.error("worker %d has been frozen for %.0f s", worker.number, silent_s)
                process.kill()
                silent_s = 0.0
            self._silences[worker] = pulse, silent_s

    def _replace_the_dead(self) -> None:
        for worker, (process, started_at) in list(self._processes.items()):
            if process.is_alive():
                continue
            if self._is_stopping:
                del self._processes[worker]
            elif time.monotonic() - started_at > _MIN_LIFE_S:
                log.error("worker %d ended with status %s", worker.number, process.exitcode)
                had_started = worker.socket_of(worker.number).exists()
                failed = 0 if had_started else self._failed_starts.get(worker, 0) + 1
                self._failed_starts[worker] = failed
                if failed < _MAX_FAILED_STARTS:
                    self._start(worker)
                else:  # its share of the connections would hang for ever
                    self._stop()

    def _stop(self) -> None:
        self._let_go(signal.SIGINT if self._was_signalled else signal.SIGTERM)
        self._was_signalled = True

    def _hand_over(self) -> None:
        self._let_go(signal.SIGUSR2)

    def _let_go(self, number: signal.Signals) -> None:
        """Signals the workers, and closes its own sockets so that no connection waits in them."""
        self._is_stopping = True
        self._pass_on(number)
        while self._sockets:
            self._sockets.pop().close()

    def _pass_on(self, number: signal.Signals) -> None:
        for worker, (process, _) in self._processes.items():
            # A worker that is still starting would die of SIGHUP, and reads the file anyway.
            is_listening = worker.socket_of(worker.number).exists()
            if process.pid and process.is_alive() and (is_listening or number != signal.SIGHUP):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)
