"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from typer import Option

from backends.simulated.profile import Profile
from proxy.config.reader import ConfigError, convert
from proxy.config.setup import Setup, Source
from tokenlane.commands.terminal import fail, reporting
from tokenlane.lab.clock_time import ALL_TIME, TimeRange
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.record_files import describe_damage
from tokenlane.lab.replay import Replay
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.synthetic import SYNTHETIC
from tokenlane.lab.workload import Workload

DEFAULT_USERS = Users(1)


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be above 0")
    return value


def not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("it must be 0 or more")
    return value


def session_option(meaning: str, *names: str, **settings: Any) -> Any:
    """An option that `--help` lists under agents' sessions."""
    return Option(*names, help=meaning, rich_help_panel="Agents' sessions", **settings)


WorkloadName = Annotated[
    str | None,
    Option(
        "--workload",
        metavar="NAME|FILE",
        help=f"{', '.join(SYNTHETIC)}, a trace, or a file of records. With --users,"
        f" {BUILT_IN_SESSIONS}, records, or a file or folder of sessions.",
        show_default=f"mix; chat for bench; {BUILT_IN_SESSIONS} with --users",
    ),
]
Requests = Annotated[
    int | None,
    Option(min=1, help="Number of requests.", show_default="1000; 57,600 for day; a whole trace"),
]
Rate = Annotated[
    float | None,
    Option(
        callback=positive, help="Requests a second.", show_default="2; 8 for day; a trace's own"
    ),
]
Scale = Annotated[
    float, Option(callback=positive, help="Multiplies the length of every prompt and answer.")
]
Unstreamed = Annotated[float, Option(min=0, max=1, help="Share of requests that are not streamed.")]
Seed = Annotated[int, Option(help="Seed of the workload's random choices.")]
Records = Annotated[
    Path | None, Option("--records", metavar="FILE", help="Write one record for each request.")
]
Model = Annotated[str | None, Option(help="Model to ask for.", show_default="the server's first")]
ApiKey = Annotated[str | None, Option(envvar="TOKENLANE_API_KEY", help="The server's API key.")]
IgnoreEos = Annotated[
    bool, Option(help="Send ignore_eos, so that answers have the length asked for.")
]
_TIME = "an ISO 8601 date or time, local unless it has an offset, or an age such as 2h or 7d"
Since = Annotated[str | None, Option(metavar="T", help=f"Only what arrived from T on: {_TIME}.")]
Until = Annotated[str | None, Option(metavar="T", help="Only what arrived before T.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML page, with plots.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Duration = Annotated[float, session_option("How long the users send turns.", callback=positive)]
WarmUp = Annotated[
    float, session_option("Time at the start that the figures leave out.", callback=not_negative)
]
MaxPause = Annotated[
    float, session_option("Longest pause between two turns.", callback=not_negative)
]
Anonymous = Annotated[bool, session_option("Send no x-session-id header.", "--anonymous")]
ChatRate = Annotated[
    float, session_option("Short chats a second, in addition to the users.", callback=not_negative)
]


def with_users(workload: Workload, users: Users) -> Workload:
    """Adds the users to a workload, once their flags are checked. A count of 0 means no --users."""
    if not users.count:
        if replace(users, count=DEFAULT_USERS.count) != DEFAULT_USERS:
            fail(
                "--duration-s, --warm-up-s, --max-pause-s, --anonymous and --chat-rate need --users"
            )
        return workload
    if workload.num_requests or workload.rate or workload.unstreamed_share:
        fail("users set their own pace, so --requests, --rate and --unstreamed do not go with them")
    if users.warm_up_s >= users.duration_s:
        fail(f"--duration-s must be longer than --warm-up-s, which is {users.warm_up_s:g}")
    return replace(workload, users=users)


def find_replay(workload: str, period: TimeRange = ALL_TIME) -> Replay | None:
    """The recorded run, if the workload is a record file. It warns of lines that are left out."""
    replay = Replay.find(workload, period)
    for sentence in describe_damage(replay.torn_lines if replay else ()):
        typer.echo(sentence, err=True)
    return replay


def read_setup(config: Path | None) -> Setup:
    """The set-up of a config for a command that does not serve, so it need list no backends."""
    source = Source(config)
    return source.load(source.read(), needs_backends=False)


def read_profile(path: Path) -> Profile:
    with reporting(ConfigError, path):
        return convert(Source(path).read_tree(), Profile)
