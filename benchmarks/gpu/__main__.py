"""Checks and measures the engine, the simulator and the routing policies on one GPU.

It needs no network and no downloaded weights, and saves its figures as it goes.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.gpu.plan import PLANS
from benchmarks.gpu.results import Results
from proxy.server.serve import raise_open_file_limit

_STEPS = ["check", "speed", "agreement", "routing"]
_PLAN_FLAGS = {
    "rounds": "how often each comparison is repeated",
    "seconds": "the length of each timed stretch of traffic",
    "load": "the rate of chats, as a share of the rate at which a burst of them ends",
    "num_engines": "the engines behind the proxy",
    "cache_mb": "the size of each engine's KV cache",
}


def main() -> None:
    started_at = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=PLANS, default="cuda", help="cpu uses a tiny model")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="the file of figures")
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS)
    parser.add_argument("--model", default="", help="a downloaded model, in place of a random one")
    parser.add_argument(
        "--against",
        nargs="+",
        default=["prefix_load", "round_robin"],
        help="routing policies, or the programs vllm-router and smg",
    )
    for name, meaning in _PLAN_FLAGS.items():
        kind = float if name in ("seconds", "load") else int
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=meaning)
    options = parser.parse_args()
    given = {name: value for name in _PLAN_FLAGS if (value := getattr(options, name)) is not None}
    if any(value <= 0 for value in given.values()):
        parser.error("every number must be above 0")
    plan = dataclasses.replace(PLANS[options.device], **given)

    # The libraries read these as they are imported, here and in every child.
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"OMP_NUM_THREADS": "1"}
    if plan.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    from benchmarks.gpu.steps import Benchmark

    if plan.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu runs the same steps on a tiny model")
    raise_open_file_limit()
    results = Results(options.out)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(plan, results, Path(folder), options.model, options.against)
        uvloop.run(benchmark.run(options.steps))
    results.add("seconds", "all", time.monotonic() - started_at)
    sys.exit(results.has_failed)


if __name__ == "__main__":
    main()
