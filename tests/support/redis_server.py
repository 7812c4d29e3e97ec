"""A real Redis on loopback, which a test may freeze, kill and start again."""

import asyncio
import signal
import socket

from redis.asyncio import Redis

from tests.support.lab import end_process
from tests.support.ports import free_ports
from tests.support.waiting import eventually, program


class RedisServer:
    def __init__(self, folder, *lines, is_tls=False, is_sentinel=False):
        [self.port] = free_ports(1)
        self.url = f"{'rediss' if is_tls else 'redis'}://127.0.0.1:{self.port}"
        ports = ["port 0", f"tls-port {self.port}"] if is_tls else [f"port {self.port}"]
        self._config = folder / f"redis-{self.port}.conf"
        self._config.write_text("\n".join(["bind 127.0.0.1", f"dir {folder}", *ports, *lines]))
        self._flags = ["--sentinel"] if is_sentinel else ["--save", ""]

    async def start(self):
        command = program("redis-server"), self._config, *self._flags
        self._process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.DEVNULL
        )
        await eventually(self._accepts)

    async def stop(self):
        await end_process(self._process)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self, **options):
        return Redis.from_url(self.url, **options)

    def _accepts(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))
