"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from backends.simulated.profile import Profile
from proxy.config_reader import ConfigError, convert, parse_yaml
from proxy.setup import Source
from tokenlane.commands.terminal import reporting
from tokenlane.lab.synthetic import SYNTHETIC


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be above 0")
    return value


WorkloadName = Annotated[
    str,
    Option(
        "--workload",
        metavar="NAME|FILE",
        help=f"{', '.join(SYNTHETIC)}, a trace, or a file of records.",
    ),
]
Requests = Annotated[
    int | None, Option(min=1, help="How many.", show_default="1000, or the whole trace")
]
Rate = Annotated[
    float | None,
    Option(callback=positive, help="Requests a second.", show_default="2, or the trace's own"),
]
Scale = Annotated[float, Option(callback=positive, help="Multiplies every length.")]
Unstreamed = Annotated[float, Option(min=0, max=1, help="Share of requests that are not streamed.")]
Seed = Annotated[int, Option(help="For all that is random in the workload.")]
Records = Annotated[
    Path | None, Option("--records", metavar="FILE", help="Write one record for each request.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write one page, with plots.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]


def read_profile(path: Path) -> Profile:
    with reporting(ConfigError, path):
        return convert(parse_yaml(Source(path).read()), Profile)
