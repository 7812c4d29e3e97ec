"""Seeded simulated runs whose faults are known, because they were planted.

A healthy run is drawn first. Each fault is then made worse until, alone, it costs a drawn share of
the targets. A draw that fails either test is thrown away. The report plays no part in this.
"""

import json
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from backends.simulated.profile import Profile
from proxy.config.recorded import without_secrets
from tokenlane.lab.record_files import write_records
from tokenlane.lab.simulation import Simulation
from tokenlane.lab.workload import Workload
from tokenlane.report.replay.scenario import ReplayServer, Scenario
from tracing.records import Record, new_header

# Requests a second that one default backend serves with ease, and the scale of their lengths.
_WORKLOADS = {
    "chat": (4.0, 1.0),
    "mix": (1.0, 1.0),
    "documents": (0.5, 1.0),
    "long_answers": (3.0, 0.3),
    "agent": (1.0, 1.0),
    "interference": (0.5, 1.0),
}
_GROWING = {"ttft_ms": 1000, "ttft_ms_per_1k_tokens": 100, "tpot_ms": 50}
_CLASSES = (
    None,
    [{"name": "all", **_GROWING}],
    [{"name": "all", "ttft_ms": 500, "ttft_ms_per_1k_tokens": 60, "tpot_ms": 40}],
    [
        {"name": "chat", "max_prompt_tokens": 4096, "priority": 1, "ttft_ms": 800, "tpot_ms": 40},
        {"name": "rest", **_GROWING},
    ],
)
_MAX_SEVERITY = 6


class Run(NamedTuple):
    workload: Workload
    scenario: Scenario
    has_engine_times: bool

    def records(self) -> list[Record]:
        simulation = Simulation(self.scenario.setup(), self.scenario.fleet(), self.workload.seed)
        return simulation.run(self.workload.jobs())

    def missed_share(self) -> float:
        """After the first tenth of the run, as the report counts."""
        records = self.records()
        from_s = min(60, max(record.arrived_s for record in records) / 10)
        steady = [record.good for record in records if record.arrived_s >= from_s]
        return 1 - sum(steady) / len(steady)

    def changed(self, *changes: str) -> "Run":
        return self._replace(scenario=self.scenario.changed(changes))

    def with_server(self, number: int, change: Callable[[ReplayServer], ReplayServer]) -> "Run":
        name = self.scenario.servers[number % len(self.scenario.servers)].name
        scenario = self.scenario.with_each(lambda s: change(s) if s.name == name else s)
        return self._replace(scenario=scenario)

    def write(self, path: Path) -> None:
        records, setup = self.records(), self.scenario.setup()
        for record in records if not self.has_engine_times else ():
            record.engine_ms = {}
            for leg in (leg for attempt in record.attempts for leg in attempt.legs):
                leg.engine_ms = {}
        described = msgspec.to_builtins(self.scenario.fleet()._asdict()) | setup.described
        described["roles"] = [server.role for server in self.scenario.servers]
        described["config"] = without_secrets(msgspec.to_builtins(setup.config))
        write_records(path, new_header("simulate", self.workload.described, described), records)

    def __str__(self) -> str:
        work, config = self.workload, self.scenario.config
        return (
            f"{work.source} at {work.rate:.3g}/s on {len(self.scenario.servers)}, "
            f"{json.dumps(config['routing']['policy'])}"
        )


class Fault(NamedTuple):
    names: tuple[str, ...]
    """What a report may call it."""
    workloads: tuple[str, ...]
    plant: Callable[[Run, int], Run]
    """Takes a severity, from 1 up."""
    needs_pools: bool = False
    needs_slo: bool = False
    """With another routing policy, that policy could as well be called the cause."""


def _overload(run: Run, severity: int) -> Run:
    assert run.workload.rate
    return run._replace(
        workload=replace(run.workload, rate=run.workload.rate * 1.6 ** (severity + 1))
    )


def _slow_backend(run: Run, severity: int) -> Run:
    return run.with_server(run.workload.seed, lambda server: server.slowed(1 + severity * 1.5))


def _refusing_backend(run: Run, severity: int) -> Run:
    """Retries would hide it, so they are turned off."""
    run, share = run.changed("limits.max_retries=0"), min(1, 0.3 * severity)
    return run.with_server(run.workload.seed, lambda server: server._replace(error_share=share))


def _in_flight(run: Run, severity: int) -> float:
    """A falling share of the requests that are in flight on a healthy fleet."""
    jobs, step_s = run.workload.jobs(), run.scenario.typical.decode_ms / 1000
    mean_s = step_s * sum(job.output_tokens for job in jobs) / len(jobs)
    return float(run.workload.mean_rate() * mean_s * 2 * 0.75**severity)


def _few_slots(run: Run, severity: int) -> Run:
    slots = round(_in_flight(run, severity) / len(run.scenario.servers))
    return run.changed(f"max_running={max(1, slots)}")


def _low_limit(run: Run, severity: int) -> Run:
    limit = max(1, round(_in_flight(run, severity)))
    return run.changed(f"admission=[{{policy: concurrency, limit: {limit}}}]")


def _small_cache(run: Run, severity: int) -> Run:
    """It still fits the longest request."""
    longest = max(job.prompt_tokens + job.output_tokens for job in run.workload.jobs())
    return run.changed(f"cache_tokens={round(longest * (1 + 6 * 0.5**severity)) + 512}")


def _blind_routing(run: Run, severity: int) -> Run:
    return run.changed(f"routing={'round_robin' if severity % 2 else 'power_of_two'}")


def _wrong_pools(run: Run, severity: int) -> Run:
    num_prefill = 1 if severity % 2 else len(run.scenario.servers) - 1
    return run.changed(f"prefill_backends={num_prefill}", "disaggregation.mode=always")


def _slow_link(run: Run, severity: int) -> Run:
    return run.changed(f"link_gb_per_s={4 * 0.6**severity}")


def _small_budget(run: Run, severity: int) -> Run:
    return run.changed(f"token_budget={max(32, 512 >> severity)}")


def _slow_steps(run: Run, severity: int) -> Run:
    return run.changed(f"step_ms={45 + 10 * severity}")


def _flat_target(run: Run, severity: int) -> Run:
    return run.changed(f"classes=[{{name: all, ttft_ms: {1400 * 0.7**severity}, tpot_ms: 50}}]")


_COMMON = "chat", "mix", "documents", "long_answers"
FAULTS = {
    "overload": Fault(("not enough backends",), _COMMON, _overload, needs_slo=True),
    "slow backend": Fault(("one slow backend",), (*_COMMON, "agent"), _slow_backend),
    "refusing backend": Fault(("a backend refuses",), _COMMON, _refusing_backend),
    "few slots": Fault(("engine slots",), (*_COMMON, "agent"), _few_slots),
    "low limit": Fault(("queueing",), (*_COMMON, "agent"), _low_limit),
    "small cache": Fault(
        ("cache capacity", "sessions outgrow the caches"),
        ("chat", "mix", "long_answers", "agent"),
        _small_cache,
        needs_slo=True,
    ),
    "blind routing": Fault(
        ("cache misses", "prefill interference", "uneven load"),
        ("agent", "interference", "mix", "documents"),
        _blind_routing,
        needs_slo=True,
    ),
    "wrong pools": Fault(("pool imbalance",), ("mix", "documents"), _wrong_pools, needs_slo=True),
    "slow link": Fault(("slow transfer",), ("mix", "documents"), _slow_link, needs_pools=True),
    "small budget": Fault(("token budget",), ("mix", "documents"), _small_budget),
    "slow steps": Fault(("decode speed",), ("chat", "documents"), _slow_steps),
    "flat target": Fault(("prefill speed",), ("documents",), _flat_target),
}
# The first of each pair hides the second completely, or the two set the same thing.
_NEVER_TOGETHER = [
    *({"slow steps", other} for other in FAULTS),
    {"wrong pools", "slow link"},
    {"overload", "blind routing"},
]


class Planted(NamedTuple):
    run: Run
    faults: list[str]


def healthy_run(rng: Random, faults: list[Fault], num_requests: int) -> Run | None:
    """One on which these faults could be planted, or None if the draw is not healthy."""
    names = [name for name in _WORKLOADS if all(name in fault.workloads for fault in faults)]
    if not names:
        return None
    name, size, slowdown = rng.choice(names), rng.randint(2, 8), rng.uniform(0.7, 1.3)
    rate, scale = _WORKLOADS[name]
    rate *= size * rng.uniform(0.6, 1.8) / slowdown
    unstreamed_share = rng.choice([0, 0, 0.3])
    workload = Workload(name, num_requests, rate, scale, unstreamed_share, rng.getrandbits(16))
    policies = ["slo", "slo", "prefix_load", "least_requests"]
    policy = "slo" if any(fault.needs_slo for fault in faults) else rng.choice(policies)
    config: dict[str, Any] = {"routing": {"policy": policy}}
    config |= {"classes": classes} if (classes := rng.choice(_CLASSES)) else {}
    servers = tuple(ReplayServer(f"backend-{n}", Profile()).slowed(slowdown) for n in range(size))
    run = Run(workload, Scenario(config, servers), has_engine_times=rng.random() < 0.5)
    if any(fault.needs_pools for fault in faults):
        run = run.changed(f"prefill_backends={max(1, size * 2 // 3)}", "disaggregation.mode=always")
    return run if run.missed_share() <= 0.01 else None


def planted(seed: int, num_faults: int, num_requests: int = 250) -> Planted:
    rng = Random(f"{seed} {num_faults}")
    for names in _draws(rng, num_faults):
        faults = [FAULTS[name] for name in names]
        if (healthy := healthy_run(rng, faults, num_requests)) is None:
            continue
        run = healthy
        for fault in faults:
            if (severity := _severity(healthy, fault, rng)) is None:
                break
            run = fault.plant(run, severity)
        else:
            return Planted(run, names)
    raise AssertionError("the draws never end")


def _draws(rng: Random, num_faults: int) -> Iterator[list[str]]:
    """Each is tried on a few runs, so that faults that are hard to plant are not left out."""
    for _ in count():
        # Other faults take their sizes from the healthy rate, so the rate is raised last.
        names = sorted(rng.sample(list(FAULTS), num_faults), key=lambda name: name == "overload")
        if num_faults < 2 or set(names) not in _NEVER_TOGETHER:
            yield from [names] * 3


def _severity(healthy: Run, fault: Fault, rng: Random) -> int | None:
    least_missed = rng.choice([0.05, 0.1, 0.3])
    severities = range(rng.randint(1, 2), 3 if fault.plant in _EITHER_OR else _MAX_SEVERITY + 1)
    return next(
        (n for n in severities if fault.plant(healthy, n).missed_share() >= least_missed), None
    )


_EITHER_OR = _blind_routing, _wrong_pools
