"""Seeded trouble of every kind at once. TOKENLANE_CHAOS_S=600 makes it the long run."""

import asyncio
import math
import os
import time
from collections import Counter
from itertools import cycle
from random import Random

import pytest

from tests.support.counting_server import CountingServer, counted, text_of
from tests.support.lab import config_text
from tests.support.scripted_server import ScriptedServer, silence, status
from tests.support.wire import ROLE, STOP, chat, delta, text

DURATION_S = float(os.getenv("TOKENLANE_CHAOS_S", 8))
NUM_CLIENTS = 24
CODES = {"backend_unreachable", "backend_broke_off", "stale_socket", "no_backend", "queue_timeout"}
CODES |= {"first_byte_timeout", "idle_timeout", "would_miss_target", "would_break_targets"}
REFUSAL = b'{"error":{"code":"refused"}}'


def events_of(name, length):
    return [ROLE, *(delta(content=f" {name}.{number}") for number in range(length)), STOP]


class Flaky(ScriptedServer):
    """Every token names its request and its place, so no wrong byte can pass for a right one."""

    def __init__(self):
        super().__init__(self._answer)
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.refuses_with = None

    async def _answer(self, call):
        self.calls.clear()
        if self.refuses_with:
            return await status(self.refuses_with, REFUSAL)(call)
        return await self._stream(call)

    async def _stream(self, call):
        for event in events_of(call.json["user"], call.json["max_tokens"]):
            await self.thawed.wait()
            await call.send(event)
            await asyncio.sleep(0.005)


async def test_every_request_ends_once_and_whole_or_with_a_clear_error(lab):
    servers, rng = [await lab.start(Flaky()) for _ in range(3)], Random(0)
    collector, config = await lab.server(silence), lab.folder / "c.yaml"

    def write_config():
        limit = {"policy": "concurrency", "per_backend": rng.randint(4, 12)}
        settings = config_text(
            rng.sample(
                [(s, {"name": n}) for n, s in zip("abc", servers, strict=True)], rng.randint(2, 3)
            ),
            routing={"policy": rng.choice(["slo", "slo", "prefix_load", "power_of_two"])},
            admission=[limit, {"policy": "slo"}][: rng.randint(0, 2)],
            classes=[{"name": "all", "ttft_ms": 500, "tpot_ms": 50}],
            queue={
                "policy": rng.choice(["fair", "deadline"]),
                "max_wait_s": 2,
                "no_backend_wait_s": 0.5,
            },
            timeouts={"first_byte_s": 0.8, "idle_s": 0.8},
            health={
                "probe_interval_s": 0.1,
                "eject_s": 0.3,
                "max_eject_s": 1,
                "frozen_after_s": 0.5,
            },
            prefix_index={"max_memory_mb": 2},
            tracing={"endpoint": collector.url, "max_queue_mb": 1},
            auth={"trust_gateway": True},
            admin={"key": "k"},
        )
        config.write_text(settings)

    write_config()
    proxy = await lab.command("--config", str(config))
    ends_at, results, memory_mb = time.monotonic() + DURATION_S, Counter(), []

    async def client(rng, num_requests=math.inf):
        while time.monotonic() < ends_at and (num_requests := num_requests - 1) >= 0:
            name, length = f"{rng.getrandbits(48):x}", rng.randint(1, 40)
            body = chat(
                text(rng.randint(2, 9000), rng.randrange(300)), user=name, max_tokens=length
            )
            asking = proxy.start(body, headers={"x-tokenlane-tenant": rng.choice("xyz")})
            if (
                rng.random() < 0.1
                and not (await asyncio.wait([asking], timeout=rng.random() / 8))[0]
            ):
                asking.cancel()
                results["hung up"] += 1
                continue
            reply, whole = await asking, b"".join(events_of(name, length))
            if reply.is_ok:
                assert reply.body == whole
            elif reply.status == 200:
                assert not reply.is_whole and whole.startswith(reply.body.rpartition(b"data: ")[0])
            else:
                await asyncio.sleep(0.05)
            results["whole" if reply.is_ok else reply.code] += 1

    async def trouble():
        kinds = cycle(["death", "refusals", "freeze", "burst"])
        while time.monotonic() < ends_at:
            server, pause_s = rng.choice(servers), rng.uniform(0.1, 1.2)
            write_config()
            await proxy.ask({}, "/admin/reload", headers={"authorization": "Bearer k"})
            if (kind := next(kinds)) == "death":
                await server.stop()
                await asyncio.sleep(pause_s)
                await server.start()
            elif kind == "burst":
                await asyncio.gather(*(client(Random(rng.random()), 1) for _ in range(150)))
            elif kind == "refusals":
                server.refuses_with = rng.choice([429, 500, 503])
                await asyncio.sleep(pause_s)
                server.refuses_with = None
            else:
                server.thawed.clear()
                await asyncio.sleep(pause_s)
                server.thawed.set()
            samples = await proxy.samples()
            memory_mb.extend(
                s.value / 2**20 for s in samples if s.name.endswith("resident_memory_bytes")
            )

    await asyncio.gather(trouble(), *(client(Random(seed)) for seed in range(NUM_CLIENTS)))
    for gauge in (
        "in_flight",
        "waiting",
        "backend_in_flight",
        "backend_pending_prefill_tokens",
        "buffered_bytes",
    ):
        await proxy.metric_reaches(gauge, 0)
    print(
        dict(results),
        "memory, MB:",
        [round(each) for each in memory_mb[:: 1 + len(memory_mb) // 10]],
    )
    assert results.keys() <= {"whole", "hung up", "refused", *CODES}
    assert results["whole"] and len(results) > 2
    # One that hung up may never have reached the proxy, or may have ended just before.
    answered = results.total() - results["hung up"]
    assert answered <= await proxy.metric("requests_total") <= results.total()
    assert (
        0
        <= await proxy.metric("requests_total", outcome="ok") - results["whole"]
        <= results["hung up"]
    )
    assert "Traceback" not in proxy.log.read_text()
    if DURATION_S >= 120 and memory_mb:  # by then only the dashboard's history grows
        assert memory_mb[-1] == pytest.approx(memory_mb[len(memory_mb) // 2], rel=0.05)


async def test_with_resuming_on_no_stream_ends_in_an_error_while_a_backend_is_left(lab):
    servers, rng = [await lab.start(CountingServer(gap_s=0.005)) for _ in range(3)], Random(1)
    proxy = await lab.proxy(
        servers,
        resume={"enabled": True, "max_resumptions": 20},
        admission=[{"policy": "concurrency", "per_backend": 10}],
        timeouts={"first_byte_s": 0.8, "idle_s": 0.8},
        health={"probe_interval_s": 0.1, "eject_s": 0.3, "max_eject_s": 1},
    )
    ends_at, results = time.monotonic() + DURATION_S / 2, Counter()

    async def client(rng):
        while time.monotonic() < ends_at:
            name, length = f"{rng.getrandbits(48):x}", rng.randint(1, 80)
            reply = await proxy.ask(chat(text(900, name), user=name, max_tokens=length))
            if reply.status == 200:
                assert reply.is_ok and text_of(reply) == counted(name, length)
            results["whole" if reply.is_ok else reply.code] += 1

    async def trouble():
        while time.monotonic() < ends_at:
            await asyncio.sleep(0.3)
            server = max(servers, key=lambda each: each.num_active)
            results["troubled"] += server.num_active
            if rng.random() < 0.7:
                await server.stop()
                await asyncio.sleep(rng.uniform(0.05, 0.4))
                await server.start()
            else:
                server.thawed.clear()
                await asyncio.sleep(1)
                server.thawed.set()
            server.calls.clear()

    await asyncio.gather(trouble(), *(client(Random(seed)) for seed in range(NUM_CLIENTS)))
    print(dict(results))
    # A request that hangs before its first token has no stream to resume.
    assert {"whole", "troubled"} <= set(+results) <= {"whole", "troubled", "first_byte_timeout"}
