"""Compares Tokenlane with the real vllm-router and SMG on chat, agents and batches.

The servers are simulated in real time, from measured GPU timings. Each router has a fleet of its
own, and all get the same requests at the same time.
"""

import argparse
import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
import uvloop
from msgspec.structs import replace

from backends.address import Address
from benchmarks.processes import proxies, started, tokenlane, unused_port
from benchmarks.proxy.relay import command_for
from proxy.server.serve import raise_open_file_limit
from tokenlane.commands.options import read_profile, read_setup
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.summary import ClosedLoopSummary, summarise
from tokenlane.lab.workload import Workload

_ROOT = Path(__file__).parents[2]
_NUM_ENGINES = 4
_ROUTERS = "tokenlane", "vllm-router", "smg"
# The profile of each kind of traffic, and the size of its cache if that is not the profile's.
_HARDWARE = {
    "chat": ("rtx_pro_6000_8b", None),
    "agents": ("rtx_pro_6000_8b", 300_000),
    "evaluation": ("rtx_pro_6000_8b", 200_000),
    "rollout": ("rtx_4090_8b", None),
}


@contextlib.asynccontextmanager
async def fleet_behind(router: str, kind: str, profile: Path) -> AsyncIterator[Load]:
    has_targets = kind in ("chat", "agents")
    classes = read_setup(
        _ROOT / "configs/recipes/targets.yaml" if has_targets else None
    ).rules.classes
    async with contextlib.AsyncExitStack() as stack:
        flags = "--simulate", f"--profile={profile}"
        engines = [tokenlane("engine", *flags) for _ in range(_NUM_ENGINES)]
        urls = [each.url for each in await asyncio.gather(*map(stack.enter_async_context, engines))]
        if router == "tokenlane":
            config = {"backends": [{"url": url} for url in urls], "classes": classes}
            [server] = await stack.enter_async_context(proxies(1, msgspec.to_builtins(config)))
        else:
            port = unused_port()
            peer = started(command_for(router, port, urls), port, "/readiness")
            server = await stack.enter_async_context(peer)
        load = Load(Target(Address.parse(server.url), classes=classes), Run())
        await stack.enter_async_context(load.connected())
        yield load


async def send(load: Load, kind: str, options: argparse.Namespace) -> str:
    if kind == "agents":
        users = Users(16, max_pause_s=10)
        closed_loop = Workload(options.sessions, seed=options.seed, users=users).closed_loop()
        with contextlib.suppress(TimeoutError):  # later turns would not count
            await asyncio.wait_for(load.play(closed_loop, lambda: None), users.duration_s)
        turns = ClosedLoopSummary.of(closed_loop)
        return f"{turns.turns_per_s:.2f} turns a second, {turns.good_pct:.1f}% good"
    workloads = {
        "chat": Workload(options.trace, 400, 1.8, seed=options.seed),
        "evaluation": Workload(kind, 1024, seed=options.seed),
        "rollout": Workload(kind, 640, seed=options.seed),
    }
    await load.send(workloads[kind].jobs(), lambda: None)
    summary = summarise(list(load.run.records.values()))
    figure = f"{summary.good_pct:.1f}% good" if kind == "chat" else f"{load.elapsed_s:.0f} s"
    return f"{figure}, {summary.unserved} unserved, the client {load.run.max_late_s:.2f} s late"


async def compare(kind: str, profile: Path, options: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:
        fleets = [fleet_behind(router, kind, profile) for router in _ROUTERS]
        loads = [await stack.enter_async_context(each) for each in fleets]
        results = await asyncio.gather(*(send(load, kind, options) for load in loads))
    for router, result in zip(_ROUTERS, results, strict=True):
        print(f"{kind}, {router}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="Mooncake's conversation trace")
    parser.add_argument("--sessions", default="coding_agent", help="or a file of sessions")
    parser.add_argument("--only", nargs="+", choices=_HARDWARE, default=list(_HARDWARE))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    raise_open_file_limit()
    for kind in options.only:
        name, cache_tokens = _HARDWARE[kind]
        profile = read_profile(_ROOT / f"configs/profiles/{name}.yaml")
        profile = replace(profile, cache_tokens=cache_tokens or profile.cache_tokens)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "profile.yaml")).write_bytes(msgspec.yaml.encode(profile))
            uvloop.run(compare(kind, path, options))
