"""The `simulate` command."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tokenlane.commands import options
from tokenlane.commands import simulate_output as output
from tokenlane.commands import simulate_sizes as sizes
from tokenlane.commands.output import check_output
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.clock_time import TimeRange
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.experiment import Experiment
from tokenlane.lab.experiment_plan import base_experiment, run_in_processes, variations
from tokenlane.lab.jobs import LabError
from tokenlane.lab.replay import Replay
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.synthetic import BATCHES
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Sender, Workload

_FIRST_USERS_TRIED = 32
_SEARCHES = {
    "rate": (Experiment.find_rate, output.describe_rate),
    "users": (Experiment.find_users, output.describe_users),
    "backends": (Experiment.find_backends, output.describe_backends),
}


def simulate(
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Config with the classes and policies to simulate."),
    ] = None,
    policies: Annotated[
        list[str] | None,
        Option("--routing", metavar="NAME", help="A routing policy; repeat to compare several."),
    ] = None,
    workload: options.WorkloadName = None,
    since: options.Since = None,
    until: options.Until = None,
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
            help="Part of the traffic, with the keys tenant, model, workload and share;"
            " repeat to mix.",
        ),
    ] = None,
    backends: Annotated[
        int | None,
        Option(min=1, help="Number of servers.", show_default="the config's, the records', or 4"),
    ] = None,
    profiles: Annotated[
        list[Path] | None,
        Option("--profile", metavar="FILE", help="A server's speed; repeat for a mixed fleet."),
    ] = None,
    prefill_backends: Annotated[
        list[int] | None,
        Option(
            min=1, metavar="N", help="N servers prefill and the rest decode; repeat to compare."
        ),
    ] = None,
    tokens_per_event: Annotated[int, Option(min=1, help="Tokens in each event of a stream.")] = 1,
    find_rate: Annotated[
        float | None,
        Option(
            min=1, max=100, metavar="PCT", help="Find the highest rate with PCT% good requests."
        ),
    ] = None,
    find_backends: Annotated[
        float | None,
        Option(min=1, max=100, metavar="PCT", help="Find the fewest servers with PCT% good."),
    ] = None,
    autoscale: Annotated[
        bool, Option("--autoscale", help="Scale the fleet by backends_needed, as an HPA would.")
    ] = False,
    start_s: Annotated[
        float | None,
        Option(
            callback=options.not_negative,
            help="How long an autoscaled server takes to start.",
            show_default="the config's, or 180",
        ),
    ] = None,
    out: options.Records = None,
    user_counts: Annotated[
        list[int] | None,
        options.session_option("Number of agents; repeat to compare.", "--users", min=1),
    ] = None,
    find_users: Annotated[
        float | None,
        options.session_option(
            "Find the most users with PCT% good turns.", min=1, max=100, metavar="PCT"
        ),
    ] = None,
    duration_s: options.Duration = options.DEFAULT_USERS.duration_s,
    warm_up_s: options.WarmUp = options.DEFAULT_USERS.warm_up_s,
    max_pause_s: options.MaxPause = options.DEFAULT_USERS.max_pause_s,
    anonymous: options.Anonymous = False,
    chat_rate: options.ChatRate = 0.0,
) -> None:
    """Try policies on simulated servers, in virtual time."""
    if sum(option is not None for option in (find_rate, find_backends, find_users, out)) > 1:
        fail("use only one of --find-rate, --find-backends, --find-users and --records")
    if autoscale and (find_rate or find_backends or find_users or user_counts or prefill_backends):
        fail("--autoscale does not go with --find-..., --users or --prefill-backends")
    if start_s is not None and not autoscale:
        fail("--start-s needs --autoscale")
    if workload in BATCHES and (rate or find_rate or find_backends or autoscale):
        fail(f"{workload} is sent all at once and has no targets; compare its time by --backends")
    if user_counts and find_rate:
        fail("users set their own pace; use --find-users in place of --find-rate")
    if senders and (user_counts or find_users):
        fail("--sender mixes requests, so it does not go with --users or --find-users")
    if prefill_backends and find_backends:
        fail("--find-backends would change the pools that --prefill-backends sets")
    with reporting(ConfigError, config), reporting(LabError):
        period = TimeRange.parse(since, until)
        mix = tuple(map(Sender.parse, senders or ()))
        num_users = user_counts[0] if user_counts else _FIRST_USERS_TRIED if find_users else 0
        name = workload or (BUILT_IN_SESSIONS if num_users else "mix")
        work = options.with_users(
            Workload(name, requests, rate, scale, unstreamed, seed, senders=mix, period=period),
            Users(num_users, duration_s, warm_up_s, max_pause_s, anonymous, chat_rate),
        )
        for line in work.recognised():
            typer.echo(line, err=True)
        replay = options.find_replay(name, period)
        profile_files = [(path, options.read_profile(path)) for path in profiles or ()]
        base = base_experiment(
            work, Source(config), replay, profile_files, backends, tokens_per_event
        )
        compared_users = () if find_users else user_counts or ()
        experiments = variations(base, policies or (), prefill_backends or (), compared_users)

        if find_backends and sizes.is_long(base):
            sizes.size_by_hour(output.title_of(base, with_fleet=False), experiments, find_backends)
        elif good_pct := find_rate or find_users or find_backends:
            title = output.title_of(base, with_pace=not find_rate, with_fleet=not find_backends)
            varied = "rate" if find_rate else "users" if find_users else "backends"
            search, describe = _SEARCHES[varied]
            limits = run_in_processes(
                {label: partial(search, each, good_pct) for label, each in experiments.items()}
            )
            output.print_limits(title, limits, good_pct, describe)
        else:
            paths = _record_paths(out, list(experiments)) if out else {}
            inputs = [config, workload, *(profiles or ()), *(each.workload for each in mix)]
            for path in paths.values():
                check_output("--records", path, inputs)
            if autoscale:
                start_s = base.load().config.autoscaling.start_s if start_s is None else start_s
                sizes.autoscale(
                    output.title_of(base, with_fleet=False), experiments, start_s, paths
                )
            else:
                _run(base, experiments, paths, replay)
            for path in paths.values():
                output.print_line(f"Records are in {path}")
        output.print_assumptions(base, replay)


def _run(
    base: Experiment,
    experiments: dict[str, Experiment],
    paths: dict[str, Path],
    replay: Replay | None,
) -> None:
    """Runs each experiment once and prints its figures, below the recorded ones of a replay."""
    title, workload = output.title_of(base), base.workload
    runs = run_in_processes(
        {label: partial(each.run, paths.get(label)) for label, each in experiments.items()}
    )
    if replay and not workload.users:
        runs = {"recorded": replay.summary(workload.num_requests), **runs}
    print_runs(title, runs, "policy")


def _record_paths(out: Path, labels: list[str]) -> dict[str, Path]:
    """The record file of each experiment. With several, its label goes into the file's name."""
    if len(labels) == 1:
        return {labels[0]: out}
    return {
        label: out.with_stem(f"{out.stem}.{re.sub(r'[^A-Za-z0-9_]+', '-', label).strip('-')}")
        for label in labels
    }
