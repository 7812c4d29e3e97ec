"""Records made by hand, and reports on them."""

import json

from msgspec.structs import replace

from tests.support.commands import run
from tracing.records import AttemptRecord, LegRecord, Record
from tracing.timeline import Outcome

EXAMPLE = Record(
    id="example",
    arrived_s=0,
    class_name="chat",
    route="/v1/chat/completions",
    streamed=True,
    outcome=Outcome.OK,
    good=True,
    prompt_tokens=1000,
    output_tokens=101,
    ttft_ms=600,
    tpot_ms=40,
    last_token_ms=4600,
    ended_ms=4600,
    engine_ms={"queue": 0, "prefill": 300},
    attempts=[AttemptRecord(0, 200, legs=[LegRecord("a", 200, 4600)])],
    gaps_us=[40_000] * 100,
)
TARGETED = replace(EXAMPLE, ttft_target_ms=1000, tpot_target_ms=50)
NO_TOKEN = replace(
    EXAMPLE, ttft_ms=None, tpot_ms=None, last_token_ms=None, gaps_us=[], output_tokens=0
)
NO_BACKEND = replace(
    NO_TOKEN, outcome=Outcome.NO_BACKEND, good=False, error="no_backend", attempts=[]
)


def on(*backends, failing=()):
    """A try on each. Those in `failing` answer 503."""
    legs = [
        LegRecord(name, 200, 4600, error="backend_503" if name in failing else None)
        for name in backends
    ]
    return [AttemptRecord(0, 200, legs=[leg]) for leg in legs]


def in_turn(records, every_s=10):
    return [replace(each, id=str(n), arrived_s=n * every_s) for n, each in enumerate(records)]


def report(path, *flags):
    result = run("report", path, *flags)
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout) if "--json" in flags else " ".join(result.stdout.split())


def causes_in(verdict):
    return [each["cause"] for each in verdict["causes"]]
