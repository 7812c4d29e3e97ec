"""What the engine's token budget trades: the worst gap of running answers, against the TTFT of a
long prompt that arrives among them. Both are read from the proxy's traces.
"""

import argparse
import asyncio

import aiohttp
import uvloop
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.processes import tokenlane
from tokenlane.commands.engine import DEMO_MODEL

_NUM_ANSWERS = 4
_PROMPT_TOKENS = 1024


class Traces:
    """A collector that keeps the attributes of each request's span."""

    def __init__(self) -> None:
        self.ended: asyncio.Queue[dict[str, float]] = asyncio.Queue()

    async def take(self, request: web.BaseRequest) -> web.Response:
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            for span in resource.scope_spans[0].spans:
                if span.kind == span.SPAN_KIND_SERVER:
                    self.ended.put_nowait({a.key: a.value.double_value for a in span.attributes})
        return web.Response()


async def interfere(session: aiohttp.ClientSession) -> None:
    """The long prompt's trace ends first."""

    async def post(prompt: list[int], max_tokens: int) -> aiohttp.ClientResponse:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        return await session.post("/v1/completions", json=body | {"stream": True})

    # The proxy's reply starts with the first token.
    answers = [await post([1000 + number], 1000) for number in range(_NUM_ANSWERS)]
    long = await post(list(range(2000, 2000 + _PROMPT_TOKENS)), 1)
    await long.read()
    await asyncio.sleep(1)  # for the tokens that end the answers' gaps
    for answer in answers:
        answer.close()


async def measure(budgets: list[int], flags: list[str]) -> None:
    traces = Traces()
    collector = await asyncio.get_running_loop().create_server(web.Server(traces.take), "127.0.0.1")
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.sockets[0].getsockname()[1]}",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    print("token budget   worst gap ms   long prompt's TTFT ms")
    for budget in budgets:
        async with (
            tokenlane("engine", *flags, f"--token-budget={budget}") as engine,
            tokenlane("serve", f"--backend={engine.url}", env=tracing) as proxy,
            aiohttp.ClientSession(proxy.url, raise_for_status=True) as session,
        ):
            await interfere(session)
            long, *answers = [await traces.ended.get() for _ in range(1 + _NUM_ANSWERS)]
        worst_gap_ms = max(answer["tokenlane.max_gap_ms"] for answer in answers)
        print(f"{budget:>12} {worst_gap_ms:>14.0f} {long['tokenlane.ttft_ms']:>23.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budgets", nargs="*", type=int, default=[2048, 256, 64, 16])
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--threads", default=1)
    arguments = parser.parse_args()
    uvloop.run(measure(arguments.budgets, [arguments.model, f"--threads={arguments.threads}"]))
