"""Decides which experiments one `simulate` command runs, and runs them side by side."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from backends.settings import ANY_MODEL
from backends.simulated.profile import Profile
from proxy.config.reader import ConfigError, unknown
from proxy.config.setup import Setup, Source
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.jobs import LabError
from tokenlane.lab.recorded_fleet import DEFAULT_HARDWARE
from tokenlane.lab.replay import Replay
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.lab.workload import Sender, Workload

T = TypeVar("T")

_DEFAULT_BACKENDS = 4


def base_experiment(
    workload: Workload,
    source: Source,
    replay: Replay | None,
    profile_files: Sequence[tuple[Path, Profile]],
    num_backends: int | None,
    tokens_per_event: int,
) -> Experiment:
    """The experiment that the others vary. Flags win over the config, which wins over records."""
    tree = dict(replay.config.tree) if replay and not source.path else source.read_tree()
    profiles, hardware = [Profile()], f"the default profile, {DEFAULT_HARDWARE}, not measured"
    if replay:
        tree["backends"] = tree.get("backends") or replay.fleet.config_section
        profiles, hardware = replay.fleet.profiles or profiles, replay.fleet.origin
    if profile_files:
        profiles = [profile for _, profile in profile_files]
        hardware = ", ".join(str(path) for path, _ in profile_files)
    try:
        setup = source.load_tree(tree, needs_backends=False)
    except ConfigError as error:
        if source.path or not replay:
            raise
        raise LabError(f"the records' config is unusable, so give --config: {error}") from None
    _check_senders(workload.senders, setup)
    num_backends = num_backends or len(setup.config.backends) or _DEFAULT_BACKENDS
    fleet = SimulatedFleet(num_backends, profiles, tokens_per_event)
    return Experiment(source, json.dumps(tree, default=str).encode(), workload, fleet, hardware)


def _check_senders(senders: Sequence[Sender], setup: Setup) -> None:
    """Refuses an unknown tenant or model, which would give figures for the wrong traffic."""
    tenants, backends = setup.tenants.by_name, setup.config.backends
    is_any_served = not backends or any(ANY_MODEL in (b.models or [ANY_MODEL]) for b in backends)
    models = [*setup.rules.aliases, *(name for each in backends for name in each.models or ())]
    for each in senders:
        if tenants and each.tenant and each.tenant not in tenants:
            raise unknown("tenant", each.tenant, tenants, "--sender")
        allowed = setup.tenants.models.get(each.tenant) or (None if is_any_served else models)
        if allowed and each.model and each.model not in allowed:
            raise unknown("model", each.model, allowed, "--sender")


def variations(
    base: Experiment,
    policies: Sequence[str],
    prefill_counts: Sequence[int],
    user_counts: Sequence[int],
) -> dict[str, Experiment]:
    """One experiment for each combination of policy, pools and number of users, by its label."""
    experiments = {name: base.with_policy(name) for name in policies}
    for experiment in experiments.values():
        experiment.load()  # so that an unknown policy is refused before anything runs
    experiments = experiments or {base.load().rules.routing.name: base}
    if prefill_counts:
        experiments = {
            f"{name} {label}": experiment.with_pools(*pools)
            for name, experiment in experiments.items()
            for label, pools in _pools(prefill_counts, base.fleet.num_backends).items()
        }
    if len(user_counts) > 1:
        experiments = {
            f"{name} x{count}": experiment.with_users(count)
            for name, experiment in experiments.items()
            for count in user_counts
        }
    return experiments


def _pools(prefill_counts: Sequence[int], num_backends: int) -> dict[str, tuple[int, str]]:
    """The number of prefill servers and the mode of each fleet. The first fleet has no pools."""
    if max(prefill_counts) >= num_backends:
        raise LabError(f"--prefill-backends must leave one of the {num_backends} servers to decode")
    return {"aggregated": (0, "never")} | {
        f"{count}P{num_backends - count}D {mode}": (count, mode)
        for count in prefill_counts
        for mode in ("always", "auto")
    }


def run_in_processes(tasks: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    with ProcessPoolExecutor(min(len(tasks), os.cpu_count() or 1)) as pool:
        futures = {name: pool.submit(task) for name, task in tasks.items()}
        shown = track(futures.items(), "Simulating", console=Console(stderr=True), transient=True)
        return {name: future.result() for name, future in shown}
