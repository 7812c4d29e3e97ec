"""`simulate`."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from rich.console import Console
from rich.progress import track
from typer import Option

from backends.settings import ANY_MODEL
from backends.simulated.profile import Profile
from proxy.config.reader import ConfigError, parse_yaml, unknown
from proxy.config.setup import Setup, Source
from tokenlane.commands import options
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.crowd import Users
from tokenlane.lab.experiment import Experiment, Finding
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import check_writable
from tokenlane.lab.recorded_fleet import DEFAULT_HARDWARE
from tokenlane.lab.replay import Replay
from tokenlane.lab.search import MAX_BACKENDS, MAX_USERS
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.simulation import Fleet
from tokenlane.lab.synthetic import SYNTHETIC
from tokenlane.lab.tables import plain_console, print_runs
from tokenlane.lab.workload import Sender, Workload

T = TypeVar("T")

_DEFAULT_BACKENDS = 4
_FIRST_USERS = 32
_MAX_KINDS_SHOWN = 4


def simulate(
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The classes and policies, as `serve` takes them.")
    ] = None,
    policies: Annotated[
        list[str] | None,
        Option("--routing", metavar="NAME", help="A routing policy; repeat to compare several."),
    ] = None,
    workload: options.WorkloadName = None,
    requests: options.Requests = None,
    rate: options.Rate = None,
    scale: options.Scale = 1.0,
    unstreamed: options.Unstreamed = 0.0,
    seed: options.Seed = 0,
    senders: Annotated[
        list[str] | None,
        Option(
            "--sender",
            metavar="KEY=VALUE,...",
            help="A part of the traffic, by tenant, model, workload and share; repeat to mix.",
        ),
    ] = None,
    backends: Annotated[
        int | None, Option(min=1, help="Servers.", show_default="the config's, the records', or 4")
    ] = None,
    profiles: Annotated[
        list[Path] | None,
        Option("--profile", metavar="FILE", help="A server's speed; repeat for a mixed fleet."),
    ] = None,
    prefill_backends: Annotated[
        list[int] | None,
        Option(min=1, metavar="N", help="So many prefill and the rest decode; repeat to compare."),
    ] = None,
    tokens_per_event: Annotated[int, Option(min=1, help="Tokens in a stream's event.")] = 1,
    find_rate: Annotated[
        float | None,
        Option(min=1, max=100, metavar="PCT", help="Find the highest rate with this much good."),
    ] = None,
    find_backends: Annotated[
        float | None,
        Option(min=1, max=100, metavar="PCT", help="Find the fewest servers with this much good."),
    ] = None,
    out: options.Records = None,
    user_counts: Annotated[
        list[int] | None,
        options.session_option("Agents that play sessions; repeat to compare.", "--users", min=1),
    ] = None,
    find_users: Annotated[
        float | None,
        options.session_option(
            "Find the most users with this much good.", min=1, max=100, metavar="PCT"
        ),
    ] = None,
    duration_s: options.Duration = options.USUAL.duration_s,
    warm_up_s: options.WarmUp = options.USUAL.warm_up_s,
    max_pause_s: options.MaxPause = options.USUAL.max_pause_s,
    anonymous: options.Anonymous = False,
    chat_rate: options.ChatRate = 0.0,
) -> None:
    """Try policies on simulated servers, in virtual time."""
    if sum(option is not None for option in (find_rate, find_backends, find_users, out)) > 1:
        fail("use only one of --find-rate, --find-backends, --find-users and --records")
    if user_counts and find_rate:
        fail("users set their own pace; use --find-users in place of --find-rate")
    if senders and (user_counts or find_users):
        fail("--sender mixes requests, so it does not go with --users or --find-users")
    with reporting(ConfigError, config), reporting(LabError):
        mix = tuple(map(Sender.parse, senders or ()))
        count = user_counts[0] if user_counts else _FIRST_USERS if find_users else 0
        name = workload or (BUILT_IN_SESSIONS if count else "mix")
        work = options.with_users(
            Workload(name, requests, rate, scale, unstreamed, seed, senders=mix),
            Users(count, duration_s, warm_up_s, max_pause_s, anonymous, chat_rate),
        )
        replay = None if name in (*SYNTHETIC, BUILT_IN_SESSIONS) else Replay.find(name)
        base = _base_experiment(work, replay, config, profiles or [], backends, tokens_per_event)
        fleet = base.fleet
        _check_senders(mix, base.load())
        experiments = {name: base.with_policy(name) for name in policies or ()}
        for experiment in experiments.values():
            experiment.load()
        experiments = experiments or {base.load().rules.routing.name: base}
        if prefill_backends and find_backends:
            raise LabError("--find-backends would change the pools that --prefill-backends sets")
        if prefill_backends:
            experiments = _with_pools(experiments, prefill_backends, fleet.num_backends)
        if user_counts and len(user_counts) > 1 and not find_users:
            experiments = {
                f"{name} x{count}": experiment.with_users(count)
                for name, experiment in experiments.items()
                for count in user_counts
            }

        if work.users:
            work.crowd()  # reads the sessions once, before the processes fork
            what, at_rate = f"Simulated: sessions of {work.source}", f"for {duration_s:g} s"
        else:
            what = f"Simulated: {len(work.jobs())} requests of {work.source}"
            at_rate = f"at {work.mean_rate():.3g} a second"
        on_fleet = f"on {fleet.num_backends} servers"
        if find_rate:
            found = _each({n: partial(e.find_rate, find_rate) for n, e in experiments.items()})
            _print_findings(f"{what} {on_fleet}", found, find_rate, _describe_rate)
        elif find_users:
            found = _each({n: partial(e.find_users, find_users) for n, e in experiments.items()})
            _print_findings(f"{what} {at_rate} {on_fleet}", found, find_users, _describe_users)
        elif find_backends:
            found = _each(
                {n: partial(e.find_backends, find_backends) for n, e in experiments.items()}
            )
            _print_findings(f"{what} {at_rate}", found, find_backends, _describe_backends)
        else:
            paths = _record_paths(out, list(experiments))
            runs = _each({n: partial(e.run, paths.get(n)) for n, e in experiments.items()})
            if replay and not work.users:
                runs = {"recorded": replay.summary(requests), **runs}
            print_runs(f"{what} {at_rate} {on_fleet}", runs, "policy")
            for path in paths.values():
                plain_console().print(f"Records are in {path}", soft_wrap=True)
        _print_assumptions(base, replay if config is None else None)


def _base_experiment(
    work: Workload,
    replay: Replay | None,
    config: Path | None,
    profile_paths: list[Path],
    num_backends: int | None,
    tokens_per_event: int,
) -> Experiment:
    """Flags win over the config, and the config over the records."""
    source = Source(config)
    content = source.read()
    profiles, hardware = [Profile()], f"the default profile, {DEFAULT_HARDWARE}, not measured"
    if replay:
        tree = parse_yaml(content, source.folder) if config else dict(replay.config.tree)
        tree["backends"] = tree.get("backends") or replay.fleet.config_section
        content = json.dumps(tree, default=str).encode()
        profiles, hardware = replay.fleet.profiles or profiles, replay.fleet.origin
    if profile_paths:
        profiles = [options.read_profile(path) for path in profile_paths]
        hardware = ", ".join(map(str, profile_paths))
    num_named = len(source.load(content, needs_backends=False).config.backends)
    fleet = Fleet(num_backends or num_named or _DEFAULT_BACKENDS, profiles, tokens_per_event)
    return Experiment(source, content, work, fleet, hardware)


def _check_senders(senders: tuple[Sender, ...], setup: Setup) -> None:
    """A mistyped name would otherwise give figures for traffic that nobody meant."""
    tenants, backends = setup.tenants.by_name, setup.config.backends
    is_any_served = not backends or any(ANY_MODEL in (b.models or [ANY_MODEL]) for b in backends)
    models = [*setup.rules.aliases, *(name for each in backends for name in each.models or ())]
    for each in senders:
        if tenants and each.tenant and each.tenant not in tenants:
            raise unknown("tenant", each.tenant, tenants, "--sender")
        allowed = setup.tenants.models.get(each.tenant) or (None if is_any_served else models)
        if allowed and each.model and each.model not in allowed:
            raise unknown("model", each.model, allowed, "--sender")


def _print_assumptions(base: Experiment, config_from: Replay | None) -> None:
    lines = [f"Hardware: {base.hardware}."]
    kinds = list(dict.fromkeys(each.summary for each in base.fleet.profiles))
    lines += [f"  {kind}" for kind in kinds[:_MAX_KINDS_SHOWN]]
    lines += [f"  and {len(kinds) - _MAX_KINDS_SHOWN} more"] * (len(kinds) > _MAX_KINDS_SHOWN)
    if config_from:
        left_out = ", ".join(config_from.config.left_out)
        without = f", without {left_out}, for which you need --config" if left_out else ""
        lines.append(f"Classes and policies: those of the records{without}.")
    plain_console().print("\n".join(lines), soft_wrap=True)


def _with_pools(
    experiments: Mapping[str, Experiment], prefill_backends: list[int], num_backends: int
) -> dict[str, Experiment]:
    """Each split in both modes, after the same fleet with no pools."""
    if max(prefill_backends) >= num_backends:
        raise LabError(f"--prefill-backends must leave one of the {num_backends} servers to decode")
    fleets = {"aggregated": (0, "never")} | {
        f"{count}P{num_backends - count}D {mode}": (count, mode)
        for count in prefill_backends
        for mode in ("always", "auto")
    }
    return {
        f"{name} {label}": experiment.with_pools(*fleet)
        for name, experiment in experiments.items()
        for label, fleet in fleets.items()
    }


def _each(tasks: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    with ProcessPoolExecutor(min(len(tasks), os.cpu_count() or 1)) as pool:
        futures = {name: pool.submit(task) for name, task in tasks.items()}
        shown = track(futures.items(), "Simulating", console=Console(stderr=True), transient=True)
        return {name: future.result() for name, future in shown}


def _record_paths(out: Path | None, policies: list[str]) -> dict[str, Path]:
    """With several policies, each one's name goes into the file's."""
    if out is None:
        return {}
    paths = {
        name: out.with_stem(f"{out.stem}.{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')}")
        for name in policies
    }
    paths = paths if len(policies) > 1 else {policies[0]: out}
    for path in paths.values():
        check_writable(path)
    return paths


def _print_findings(
    title: str,
    findings: Mapping[str, Finding],
    good_pct: float,
    describe: Callable[[float | None], str],
) -> None:
    runs = {name: found.summary for name, found in findings.items() if found.summary}
    if runs:
        print_runs(f"{title}, each policy at its limit", runs, "policy")
    for name, found in findings.items():
        line = f"{name} keeps {good_pct:g}% good {describe(found.value)}"
        plain_console().print(line, soft_wrap=True)


def _describe_rate(rate: float | None) -> str:
    if rate == math.inf:
        return "at every rate tried; use more --requests"
    return f"up to {rate:.3g} requests a second" if rate else "at no rate"


def _describe_backends(count: float | None) -> str:
    return f"with {count:g} backends" if count else f"with no fleet of up to {MAX_BACKENDS}"


def _describe_users(count: float | None) -> str:
    if count and count >= MAX_USERS:
        return f"with {count:g} users, the most that were tried"
    return f"with up to {count:g} users" if count else "not even with one user"
