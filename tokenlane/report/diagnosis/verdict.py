"""The result of a diagnosis, as `report --json` prints it under `verdict`."""

from typing import Literal

from msgspec import Struct

from tokenlane.report.diagnosis.causes import Cause
from tokenlane.report.diagnosis.misses import SlowTo


class Step(Struct):
    """The next step to try against a cause."""

    advice: str
    gain: str
    command: str | None
    changes: list[str]
    """The step as arguments of `--try`."""
    good_pct: float | None
    """The good share in a replay with those changes."""


class Finding(Struct):
    cause: Cause
    summary: str
    misses: int
    """The misses that its removal saves, or with no replay those that the evidence points to."""
    evidence: list[str]
    step: Step


class Trial(Struct):
    changes: list[str]
    good_pct: float
    misses_saved: int
    """The misses that it saves in the replayed sample."""


class Replayed(Struct):
    requests: int
    recorded_good_pct: float
    good_pct: float
    slowdown: float
    """The factor by which the servers' times were multiplied to match the run."""
    trials: list[Trial]


class Verdict(Struct):
    cause: Cause
    """The first of `causes`, or `healthy`."""
    summary: str
    slow_to: SlowTo
    evidence: list[str]
    try_next: str
    misses: list[str]
    """The part of the evidence that says how requests missed."""
    failing: list[str]
    """Sentences on the classes or tenants that are failing, and on whose load it was."""
    causes: list[Finding]
    """The causes, worst first. A healthy run may still have a slow or a refusing backend."""
    basis: Literal["replay", "evidence"]
    basis_in_words: str
    replay: Replayed | None
