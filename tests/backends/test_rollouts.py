"""Backends that freeze, restart, come and go."""

import asyncio
import signal
from collections import Counter
from itertools import count

import pytest
from aiohttp import web

from tests.support.lab import QUICK_HEALTH, config_text
from tests.support.scripted_server import silence
from tests.support.virtual_fleet import VirtualFleet, prompt_of
from tests.support.waiting import eventually
from tests.support.wire import chat, text


def counting(server, read):
    async def metrics(call):
        return web.Response(
            text=f"vllm:num_requests_running 1\nvllm:generation_tokens_total {read()}\n"
        )

    server.pages["/metrics"] = metrics


async def test_a_frozen_engine_is_ejected_though_it_passes_probes_and_a_busy_one_is_not(lab):
    frozen, busy = await lab.servers(silence, silence)
    counting(frozen, lambda: 7)
    counting(busy, count(1).__next__)
    health = QUICK_HEALTH | {"frozen_after_s": 1.5}
    proxy = await lab.proxy([frozen, busy], health=health, routing={"policy": "round_robin"})
    stuck = [proxy.start(), proxy.start()]
    await proxy.metric_reaches("backend_ejected", 1, backend="a")
    await asyncio.sleep(0.3)
    assert await proxy.metric("backend_ejected") == 1 and await proxy.metric("backend_up") == 2
    for task in stuck:
        task.cancel()


async def test_a_restart_between_probes_empties_the_shadow_cache(lab):
    server, made = await lab.server(), [100]
    counting(server, lambda: made[0])
    proxy = await lab.proxy([server], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_reporting", 1)
    await proxy.ask(chat(text(4000, 0)))
    assert await proxy.metric("backend_shadow_tokens") > 900
    made[0] = 0
    await proxy.metric_reaches("backend_shadow_tokens", 0)


async def test_requests_wait_out_a_rollout_but_not_a_long_outage(lab):
    server = await lab.server()
    proxy = await lab.proxy([server], health=QUICK_HEALTH, queue={"no_backend_wait_s": 30})
    await server.stop()
    asking = [proxy.start(), proxy.start()]
    await proxy.queue_holds(2)
    await server.start()
    assert all(reply.is_ok for reply in await asyncio.gather(*asking))

    proxy.apply([server], queue={"no_backend_wait_s": 0.1})
    await server.stop()
    assert [(await proxy.ask()).code for _ in range(2)] == ["no_backend"] * 2


async def test_a_request_for_a_model_that_is_scaled_to_zero_waits_and_is_shown(lab):
    warm, cold = await lab.server(), await lab.server(models=["cold"])
    await cold.stop()
    proxy = await lab.proxy([warm, cold], wait=False, queue={"no_backend_wait_s": 30})
    asking = [proxy.start(chat(model="cold")) for _ in range(3)]
    await proxy.metric_reaches("waiting_for_backend", 3, model="cold")
    await cold.start()
    assert {reply.backend for reply in await asyncio.gather(*asking)} == {"b"}
    waiting = [s for s in await proxy.samples() if s.name == "tokenlane_waiting_for_backend"]
    assert {each.labels["model"]: each.value for each in waiting} == {"tiny": 0, "cold": 0}


def test_each_request_waits_for_a_backend_from_its_own_arrival():
    fleet, tickets = VirtualFleet(1, queue={"no_backend_wait_s": 10}), []
    fleet.backends[0].is_up = False
    for model in ("one", "other", "one"):
        tickets.append(fleet.submit(model=model))
        fleet.advance(3)
    for num_refused in (1, 2, 3):
        assert fleet.decided == tickets[: num_refused - 1]
        fleet.advance(1.1 if num_refused == 1 else 3)
        assert fleet.decided == tickets[:num_refused]


@pytest.mark.parametrize(("age_s", "most"), [(0, 1), (15, 36), (30, 60)])
def test_a_new_backend_gets_a_growing_share_of_a_burst(age_s, most):
    fleet = VirtualFleet(3, routing={"policy": "least_requests"})
    fleet.backends[2].is_up = False
    for _ in range(120):
        fleet.start()
    fleet.backends[2].is_up, fleet.backends[2].slow_start = True, (fleet.now, 30)
    fleet.advance(age_s)
    assert most - 5 <= Counter(fleet.start() for _ in range(60))["c"] <= most


def test_a_context_that_fits_is_preferred_but_nothing_is_refused():
    fleet = VirtualFleet(3, routing={"policy": "round_robin"})
    for backend, length in zip(fleet.backends, (1000, 4000, 8000), strict=True):
        backend.context_tokens = {"tiny": length}
    for tokens, names in ((500, "abc"), (2000, "bc"), (20_000, "c")):
        assert {fleet.serve(prompt_of(tokens, 0)) for _ in range(6)} == set(names)


async def test_on_sigterm_ready_fails_first_while_requests_are_still_taken(lab):
    config = lab.folder / "c.yaml"
    config.write_text(config_text([await lab.server()], timeouts={"drain_delay_s": 600}))
    proxy = await lab.command("--config", str(config))
    proxy.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "no longer ready" in proxy.log.read_text())
    assert (await proxy.get("/ready")).status == 503 and (await proxy.ask()).is_ok
    proxy.process.send_signal(signal.SIGTERM)
    assert await proxy.process.wait() == 0
