"""The sentences that `simulate` prints around its tables."""

import math
from collections.abc import Callable, Mapping

from tokenlane.lab.experiment import Experiment, Limit
from tokenlane.lab.replay import Replay
from tokenlane.lab.search import MAX_BACKENDS, MAX_USERS
from tokenlane.lab.tables import plain_console, print_runs

_MAX_PROFILES_SHOWN = 4


def title_of(base: Experiment, *, with_pace: bool = True, with_fleet: bool = True) -> str:
    """The title of the table. A search leaves out the part that it varies.

    This reads the workload, so processes that are forked afterwards need not read it again.
    """
    workload = base.workload
    if workload.users:
        what, pace = "sessions", f"for {workload.closed_loop().users.duration_s:g} s"
    else:
        what, pace = f"{len(workload.jobs())} requests", workload.pace
    title = f"Simulated: {what} of {workload.source}"
    if with_pace:
        title += f" {pace}"
    if with_fleet:
        title += f" on {base.fleet.num_backends} servers"
    return title


def print_limits(
    title: str,
    limits: Mapping[str, Limit],
    good_pct: float,
    describe: Callable[[float | None], str],
) -> None:
    if runs := {name: limit.summary for name, limit in limits.items() if limit.summary}:
        print_runs(f"{title}, each policy at its limit", runs, "policy")
    for name, limit in limits.items():
        print_line(f"{name} keeps {good_pct:g}% good {describe(limit.value)}")


def describe_rate(rate: float | None) -> str:
    if rate == math.inf:
        return "at every rate tried; use more --requests"
    return f"up to {rate:.3g} requests a second" if rate else "at no rate"


def describe_backends(count: float | None) -> str:
    return f"with {count:g} backends" if count else f"with no fleet of up to {MAX_BACKENDS}"


def describe_users(count: float | None) -> str:
    if count and count >= MAX_USERS:
        return f"with {count:g} users, the most that were tried"
    return f"with up to {count:g} users" if count else "not even with one user"


def print_assumptions(base: Experiment, replay: Replay | None) -> None:
    """Says which hardware was simulated, and what a replay took from the records."""
    print_line(f"Hardware: {base.hardware}.")
    profiles = list(dict.fromkeys(each.summary for each in base.fleet.profiles))
    for profile in profiles[:_MAX_PROFILES_SHOWN]:
        print_line(f"  {profile}")
    if len(profiles) > _MAX_PROFILES_SHOWN:
        print_line(f"  and {len(profiles) - _MAX_PROFILES_SHOWN} more")
    if replay and not base.source.path:
        left_out = ", ".join(replay.config.left_out)
        without = f", without {left_out}, for which you need --config" if left_out else ""
        print_line(f"Classes and policies: those of the records{without}.")


def print_line(line: str) -> None:
    plain_console().print(line, soft_wrap=True)
