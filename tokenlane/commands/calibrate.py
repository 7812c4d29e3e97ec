"""The `calibrate` command."""

import random
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from typer import Option

from backends.address import Address
from proxy.server.serve import raise_open_file_limit
from tokenlane.commands import options
from tokenlane.commands.terminal import reporting
from tokenlane.lab.calibration.measuring import Bounds, Measurements, Measurer
from tokenlane.lab.files import check_writable, write_file
from tokenlane.lab.jobs import LabError
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.probe import Probe

_DEFAULT_BOUNDS = Bounds()
# The rest of a model's context is left for its chat template, its tokenizer and the answer.
_CONTEXT_SHARE = 0.85


def calibrate(
    url: Annotated[str, typer.Argument(help="One OpenAI-compatible server, with no other load.")],
    out: Annotated[Path, Option(metavar="FILE", help="The profile to write.")],
    model: options.Model = None,
    api_key: options.ApiKey = None,
    ignore_eos: options.IgnoreEos = True,
    budget_s: Annotated[
        float, Option(callback=options.positive, help="Rough limit on the time that it takes.")
    ] = _DEFAULT_BOUNDS.budget_s,
    max_concurrency: Annotated[
        int, Option(min=2, help="The most requests that it sends at once.")
    ] = _DEFAULT_BOUNDS.max_concurrency,
    max_prompt_tokens: Annotated[
        int, Option(min=64, help="The longest prompt that it sends.")
    ] = _DEFAULT_BOUNDS.max_prompt_tokens,
) -> None:
    """Measure a server, and write the profile that `simulate` reads."""
    from tokenlane.lab.calibration.profiling import calibration_of  # numpy is slow to import

    with reporting(ValueError):
        address = Address.parse(url)
    target = Target(address, model, api_key, (), ignore_eos, budget_s, random.getrandbits(32))
    load = Load(target, Run())
    with reporting(LabError):
        check_writable(out)
        raise_open_file_limit()
        found = uvloop.run(_measure(load, Bounds(budget_s, max_concurrency, max_prompt_tokens)))
        calibration = calibration_of(found)
    text = calibration.yaml(f"{load.run.model_card['id']}, as `tokenlane calibrate` measured it.")
    typer.echo(text)
    with reporting(LabError):
        write_file(out, text.encode())
    typer.echo(f"Use it with: tokenlane simulate --profile {out}")


async def _measure(load: Load, bounds: Bounds) -> Measurements:
    def show(stage: str, share_done: float) -> None:
        progress.update(bar, description=stage, completed=share_done)
        if not console.is_terminal:
            console.print(f"Measuring: {stage.lower()}")

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], TimeElapsedColumn())
    async with load.connected():
        if isinstance(context_tokens := load.run.model_card.get("max_model_len"), int):
            longest = min(bounds.max_prompt_tokens, int(context_tokens * _CONTEXT_SHARE))
            bounds = bounds._replace(max_prompt_tokens=longest)
        report = await load.read_report()
        with Progress(*columns, console=console, transient=True) as progress:
            bar = progress.add_task("Warming up", total=1)
            cache_tokens = report.kv_capacity_tokens if report else None
            found = await Measurer(Probe(load), bounds, cache_tokens, show).run()
    attempts = [attempt for record in load.run.records.values() for attempt in record.attempts]
    if len({leg.backend for attempt in attempts for leg in attempt.legs}) > 1:
        raise LabError("that is a proxy in front of several backends; calibrate one of them")
    return found
