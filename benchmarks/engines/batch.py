"""A batch of samples of long prompts on two real engines, under `slo` and `least_requests`."""

import argparse
import contextlib
import time

import uvloop

from backends.address import Address
from benchmarks.processes import proxies, tokenlane
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.summary import summarise
from tokenlane.lab.workload import Workload

_POLICIES = "slo", "least_requests"


async def measure(model: str, num_rounds: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        starts = [tokenlane("engine", model, "--threads=1", "--cache-mb=48") for _ in "ab"]
        backends = [{"url": (await stack.enter_async_context(each)).url} for each in starts]
        for seed in range(num_rounds):
            jobs = Workload("evaluation", 128, scale=0.2, seed=seed).jobs()
            jobs = [job._replace(output_tokens=max(2, job.output_tokens // 4)) for job in jobs]
            for policy in _POLICIES[:: -1 if seed % 2 else 1]:
                async with proxies(1, {"backends": backends, "routing": {"policy": policy}}) as [
                    proxy
                ]:
                    load = Load(Target(Address.parse(proxy.url), salt=time.time_ns()), Run())
                    async with load.connected():
                        await load.send(jobs, lambda: None)
                        took_s = load.elapsed_s
                summary = summarise(list(load.run.records.values()))
                print(
                    f"seed {seed}, {policy}: {took_s:.1f} s, {summary.cached_pct or 0:.0f}% cached,"
                    f" {summary.unserved} unserved",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="see benchmarks.random_model")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    uvloop.run(measure(options.model, options.rounds))
