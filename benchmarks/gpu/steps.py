"""The benchmark's four steps, and the servers that they share."""

import asyncio
import contextlib
import dataclasses
import gc
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import agreement, correctness, routing, speed, traffic
from benchmarks.gpu.completions import MODEL_NAME, complete
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import Results
from benchmarks.processes import started, tokenlane, unused_port
from benchmarks.random_model import save_random_model

_AGREEMENT_LOADS = 0.25, 0.5
_VLLM_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


@dataclasses.dataclass
class Benchmark:
    plan: Plan
    results: Results
    folder: Path
    model: str
    """A model to use in place of the random one."""
    rivals: list[str]
    _urls: list[str] = dataclasses.field(default_factory=list)

    async def run(self, steps: list[str]) -> None:
        plan, results = self.plan, self.results
        results.add("setup", "plan", dataclasses.asdict(plan))
        device = torch.cuda.get_device_name() if plan.device == "cuda" else "one CPU thread each"
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        results.add("setup", "machine", {"device": device, **versions})
        results.add("setup", "model", self.model or f"random weights, shape {plan.shape}")
        if not self.model:
            self.model = str(self.folder / "model")
            save_random_model(Path(self.model), plan.shape, plan.device)
        async with contextlib.AsyncExitStack() as servers:
            async with asyncio.TaskGroup() as starting:  # nothing is timed yet
                for _ in range(plan.num_engines if "routing" in steps else 1):
                    starting.create_task(self._start_engine(servers))
                if "check" in steps:
                    starting.create_task(self._run_tests())
            for name in steps:
                gc.collect()  # frees the last step's models
                torch.cuda.empty_cache()
                gc.freeze()  # this process is also the client, and must not pause
                with results.step(name):
                    await getattr(self, name)()

    async def check(self) -> None:
        found = await correctness.check_greedy(self.plan, self.model, self._urls[0])
        self.results.add("check", "greedy", found)

    async def speed(self) -> None:
        plan, add = self.plan, partial(self.results.add, "speed")
        ceilings = speed.Ceilings.measure(plan)
        add("ceilings", {"gb_per_s": ceilings.bytes_per_s / 1e9, "tflops": ceilings.flops / 1e12})
        config = transformers.AutoConfig.from_pretrained(self.model)
        async with contextlib.AsyncExitStack() as stack:
            engines: dict[str, speed.Generate] = {"tokenlane": partial(complete, self._urls[0])}
            if shutil.which("vllm"):
                engines["vllm"] = partial(complete, await self._start_vllm(stack))
            engines["transformers"] = stack.enter_context(
                speed.continuous_batching(plan, self.model)
            )
            for batch in (*plan.batches, None):
                figures = await speed.measure_speed(plan, config, ceilings, engines, batch)
                add(f"decode of {batch}" if batch else "prefill", figures)

    async def agreement(self) -> None:
        plan, url, profile = self.plan, self._urls[0], self.folder / "profile.yaml"
        self.results.add("agreement", "profile", agreement.calibrate(plan, url, profile))
        burst_rate = await traffic.burst_rate(plan, url)
        for rate in (load * burst_rate for load in _AGREEMENT_LOADS):
            figures = await agreement.compare(plan, url, profile, rate)
            self.results.add("agreement", f"{rate:.3g} requests a second", figures)

    async def routing(self) -> None:
        plan, add, urls = self.plan, partial(self.results.add, "routing"), self._urls
        add("note", f"The {len(urls)} engines share one device, and so slow each other.")
        async with traffic.client(plan, urls[0]) as load:
            report = await load.read_report()
        assert report and report.kv_capacity_tokens
        cache_tokens = len(urls) * report.kv_capacity_tokens
        async with routing.router(plan, "round_robin", urls) as url:
            burst_rate = await traffic.burst_rate(plan, url)
        add("chats a second", plan.load * burst_rate)
        names, rounds = ["slo", *self.rivals], defaultdict[str, list[routing.Figures]](list)
        for seed in range(plan.rounds):
            for name in names[seed % len(names) :] + names[: seed % len(names)]:
                async with routing.router(plan, name, urls) as url:
                    figures = await routing.chat(plan, url, burst_rate, seed)
                    figures |= await routing.batch(plan, url, burst_rate, seed)
                    figures |= await routing.agents(plan, url, cache_tokens, seed)
                rounds[name].append(figures)
                add(f"round {seed + 1} of {name}", figures)
        for figure, by_router in routing.summary_of(rounds).items():
            add(figure, by_router)

    async def _run_tests(self) -> None:
        self.results.add("check", "tests", await correctness.run_gpu_tests(self.plan))

    async def _start_engine(self, stack: contextlib.AsyncExitStack) -> None:
        plan = self.plan
        flags = [f"--served-name={MODEL_NAME}", f"--device={plan.device}", f"--dtype={plan.dtype}"]
        flags += ["--threads=1", f"--cache-mb={plan.cache_mb}"]
        engine = await stack.enter_async_context(tokenlane("engine", self.model, *flags))
        self._urls.append(engine.url)

    async def _start_vllm(self, stack: contextlib.AsyncExitStack) -> str:
        plan, port = self.plan, unused_port()
        command = ["vllm", "serve", self.model, f"--served-model-name={MODEL_NAME}"]
        command += ["--host=127.0.0.1", f"--port={port}", f"--dtype={plan.dtype}"]
        command += [f"--max-model-len={2 * max(plan.prefill_tokens)}"]
        command += [
            f"--kv-cache-memory-bytes={plan.cache_mb << 20}",
            "--gpu-memory-utilization=0.2",
        ]
        if plan.device == "cpu":
            command += ["--enforce-eager", "--block-size=32"]
        vllm = started(command, port, "/health", _VLLM_ENVIRONMENT)
        return (await stack.enter_async_context(vllm)).url
