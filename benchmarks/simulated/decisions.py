"""How long the scheduler keeps the event loop, in a large fleet and with a long queue."""

import json
import statistics
import time
from functools import partial

from proxy.config.setup import Source
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tokenlane.lab.workload import Workload
from tracing.judge import percentiles

_NUM_BACKENDS = 64
_CLASSES = [{"name": "all", "ttft_ms": 1000, "ttft_ms_per_1k_tokens": 100, "tpot_ms": 50}]


def time_calls(
    method: str, workload: Workload, min_running: int, min_waiting: int, **sections: object
) -> list[float]:
    """Milliseconds of each call to the scheduler's method, while the fleet was that busy."""
    config = json.dumps({"classes": _CLASSES, **sections}).encode()
    simulation = Simulation(
        Source().load(config, needs_backends=False), SimulatedFleet(_NUM_BACKENDS)
    )
    scheduler, durations_ms = simulation.scheduler, []
    untimed = getattr(scheduler, method)

    def timed(*arguments: object) -> object:
        is_busy = scheduler.in_flight.total >= min_running
        is_counted = is_busy and len(scheduler.waiting) >= min_waiting
        started_at = time.perf_counter()
        result = untimed(*arguments)
        if is_counted:
            durations_ms.append((time.perf_counter() - started_at) * 1000)
        return result

    setattr(scheduler, method, timed)
    simulation.run(workload.jobs())
    return durations_ms


def main() -> None:
    cases = {
        "a routing decision, with 2,000 answers running": partial(
            time_calls, "_consider", Workload("mix", 6000, rate=400), 2000, 0
        ),
        "a pass, with 10,000 waiting": partial(
            time_calls,
            "run_pass",
            Workload("chat", 14_000, rate=5000, scale=0.2),
            0,
            10_000,
            admission=[{"policy": "concurrency", "limit": 64}],
            queue={"max_waiting": 20_000, "max_wait_s": 3600},
        ),
    }
    for name, measure in cases.items():
        durations_ms = measure()
        print(
            f"{name}: median {statistics.median(durations_ms):.2f} ms, "
            f"p99 {percentiles(durations_ms, 99)[0]:.2f} ms, of {len(durations_ms)}"
        )
