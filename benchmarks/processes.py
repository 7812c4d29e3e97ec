"""Starts the servers of a benchmark on loopback, and reads what they have used. Linux only."""

import asyncio
import contextlib
import ctypes
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

import aiohttp

TOKENLANE = sys.executable, "-m", "tokenlane"


class Server(NamedTuple):
    process: asyncio.subprocess.Process
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


def cpu_s(pid: int) -> float:
    """Of all the process's threads, at a finer grain than /proc/PID/stat."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.asynccontextmanager
async def started(
    command: Sequence[str], port: int, ready_path: str | None, env: Mapping[str, str] | None = None
) -> AsyncIterator[Server]:
    """Runs a server. If it ends by itself and something fails, the error has its last words."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_exec(
            *command, env={**os.environ, **(env or {})}, stdout=log, stderr=log
        )
        server, is_ready = Server(process, port), ready_path is None
        try:
            async with asyncio.timeout(600), aiohttp.ClientSession() as session:
                while not is_ready:
                    if process.returncode is not None:
                        raise RuntimeError("a server did not start")
                    with contextlib.suppress(aiohttp.ClientError):
                        async with session.get(f"{server.url}{ready_path}") as reply:
                            is_ready = reply.ok
                    await asyncio.sleep(1 if is_ready else 0.1)
            yield server
        except Exception as error:
            if process.returncode is not None:
                log.seek(0)
                error.add_note(f"`{' '.join(command)}` ended with:\n{log.read()[-3000:]}")
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def tokenlane(
    command: str, *flags: str, env: Mapping[str, str] | None = None
) -> contextlib.AbstractAsyncContextManager[Server]:
    """`serve` or `engine`."""
    port, ready_path = unused_port(), "/ready" if command == "serve" else "/health"
    return started([*TOKENLANE, command, *flags, f"--port={port}"], port, ready_path, env)


def redis_server(port: int) -> contextlib.AbstractAsyncContextManager[Server]:
    command = "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""
    return started(command, port, None)


@contextlib.asynccontextmanager
async def proxies(
    count: int, config: Mapping[str, object], *flags: str, env: Mapping[str, str] | None = None
) -> AsyncIterator[list[Server]]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        async with contextlib.AsyncExitStack() as stack:
            starts = [
                tokenlane("serve", f"--config={file.name}", *flags, env=env) for _ in range(count)
            ]
            yield [await stack.enter_async_context(each) for each in starts]
