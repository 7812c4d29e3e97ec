"""The proxy's CPU time for a chat, with resuming on and off. Linux only."""

import argparse
import asyncio
import os
from typing import NamedTuple

import uvloop

from benchmarks.processes import cpu_s, proxies
from benchmarks.proxy.paced_server import PacedServer
from benchmarks.proxy.relay import CHATS, ONE_BY_ONE, drive
from benchmarks.rounds import print_rounds

_TOKEN = (
    b'data: {"id":"chatcmpl-5f1c0b7e9a2d4c63","object":"chat.completion.chunk","created":1,'
    b'"model":"bench","choices":[{"index":0,"delta":{"content":" w%d"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":[%d]}]}\n\n'
)


class ServerWithIds(PacedServer):
    """Adds token ids as vLLM does: 1,000 for the prompt, and one in each event."""

    _PROMPT_IDS = b',"prompt_token_ids":%b' % str(list(range(9000, 10_000))).encode()

    def step(self, transport: asyncio.Transport, num_left: int, before: bytes = b"") -> None:
        if before:
            head, _, role = before.partition(b"\r\n\r\n")
            role = role.split(b"\r\n")[1].replace(b"}]}", b"}]%b}" % self._PROMPT_IDS)
            before = b"%b\r\n\r\n%x\r\n%b\r\n" % (head, len(role), role)
        if num_left == 1:
            super().step(transport, num_left, before)
            return
        self.tokens_left[transport] = num_left - 1
        token = _TOKEN % (num_left % 1000, num_left * 97)
        transport.write(b"%b%x\r\n%b\r\n" % (before, len(token), token))


class Cost(NamedTuple):
    cpu_ms_per_chat: float


async def cost(is_enabled: bool, core: int) -> Cost:
    server = ServerWithIds() if is_enabled else PacedServer()
    listener, pacing = await server.listen(), asyncio.create_task(server.run())
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    config = {"backends": [{"url": url}], "resume": {"enabled": is_enabled}}
    async with proxies(1, config | {"tracing": {"endpoint": url}}) as [proxy]:
        os.sched_setaffinity(proxy.process.pid, [core])
        await drive(proxy.port, ONE_BY_ONE)  # warms up
        before_s = cpu_s(proxy.process.pid)
        num_requests = len(await drive(proxy.port, CHATS._replace(requests_each=1)))
        await asyncio.sleep(0.2)
        used_s = cpu_s(proxy.process.pid) - before_s
    pacing.cancel()
    listener.close()
    return Cost(used_s * 1000 / num_requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    num_rounds = parser.parse_args().rounds
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])

    def run(name: str, _: int) -> Cost:
        return uvloop.run(cost(name == "on", cores[0]))

    print_rounds(["on", "off"], num_rounds, run, better=min)
