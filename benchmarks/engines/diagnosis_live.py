"""Plants faults in engines that run in real time, behind the real proxy, and asks `report`.

The engines are simulated and give no timings of their own. The first advice is then taken, and the
load is sent again.

    python -m benchmarks.engines diagnosis_live [CASE]...
"""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import msgspec

from backends.engine.api.generation import Generation
from backends.simulated.profile import Profile
from benchmarks.processes import TOKENLANE, proxies, started, unused_port
from benchmarks.simulated.faults import Run
from tokenlane.cli import app
from tokenlane.lab.workload import Workload
from tokenlane.report.columns import read_columns
from tokenlane.report.findings import Findings, analyse, steady_state
from tokenlane.report.replay.recorded import ReplayOptions
from tokenlane.report.replay.scenario import ReplayServer, Scenario

# Slow hardware and loose targets, so that one core can keep time for all of it.
_CLASSES = [{"name": "all", "ttft_ms": 1000, "ttft_ms_per_1k_tokens": 300, "tpot_ms": 120}]
_SERVERS = tuple(ReplayServer(f"backend-{n}", Profile(block_tokens=64)).slowed(4) for n in range(2))
_HEALTHY = Run(Workload("chat", 140, 4, 0.25), Scenario({"classes": _CLASSES}, _SERVERS), False)

CASES = {
    "healthy": _HEALTHY,
    "half-speed": _HEALTHY.with_server(1, lambda server: server.slowed(2)),
    "slow-backend": _HEALTHY.with_server(1, lambda s: s.slowed(6)).changed("routing=round_robin"),
    "few-slots": _HEALTHY.changed("max_running=3"),
    "low-limit": _HEALTHY.changed("admission=[{policy: concurrency, limit: 6}]"),
    "small-cache": _HEALTHY._replace(workload=Workload("long_answers", 90, 3, 0.08)).changed(
        "cache_tokens=896"
    ),
    "overload": _HEALTHY._replace(workload=Workload("documents", 120, 4, 0.5)),
}


async def served(run: Run, folder: Path) -> Findings:
    records, work = Path(tempfile.mkdtemp(dir=folder), "run.jsonl"), run.workload
    async with contextlib.AsyncExitStack() as stack:
        backends = []
        for number, server in enumerate(run.scenario.servers):
            (profile := records.with_name(f"{number}.yaml")).write_bytes(
                msgspec.json.encode(server.profile)
            )
            flags = "--simulate", f"--profile={profile}", f"--port={(port := unused_port())}"
            command = sys.executable, "-m", __spec__.name, "engine", *flags
            engine = await stack.enter_async_context(started(command, port, "/health"))
            backends.append({"name": f"backend-{number}", "url": engine.url})
        config = run.scenario.config | {"backends": backends, "records": {"path": str(records)}}
        [proxy] = await stack.enter_async_context(proxies(1, config))
        bench = await asyncio.create_subprocess_exec(
            *(*TOKENLANE, "bench", proxy.url, f"--workload={work.source}", f"--rate={work.rate}"),
            *(f"--requests={work.num_requests}", f"--scale={work.scale}"),
            stdout=asyncio.subprocess.DEVNULL,
        )
        await bench.wait()
        await asyncio.sleep(0.5)  # for the last records to be written
    columns = read_columns([records])
    findings = analyse(columns, steady_state(columns, None), ReplayOptions())
    assert findings.time_spent["all classes"].inferred_pct == 100
    return findings


async def measure(name: str, folder: Path) -> None:
    before = await served(CASES[name], folder)
    verdict, good_pct = before.verdict, before.periods["steady"].good_pct
    named = ", ".join(f"{each.cause} {each.misses}" for each in verdict.causes) or "no cause"
    print(
        f"{name}: {good_pct:.0f}% good; {verdict.cause} ({named}), by {verdict.basis}", flush=True
    )
    if verdict.cause != "healthy" and (step := verdict.causes[0].step).changes:
        after = await served(CASES[name].changed(*step.changes), folder)
        good_pct = after.periods["steady"].good_pct
        print(
            f"{name}: {good_pct:.0f}% good with {' '.join(step.changes)}. {step.gain}", flush=True
        )


def main() -> None:
    if sys.argv[1:2] == ["engine"]:
        with mock.patch.object(Generation, "phases", {}):
            app()
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or CASES:
            asyncio.run(measure(name, Path(folder)))


if __name__ == "__main__":
    main()
