"""The record format: JSON Lines, with a header and then one line for each request.

A record holds lengths and times, never text. Its times are milliseconds from its arrival.
"""

from importlib.metadata import version
from typing import Any

from msgspec import Struct

from tracing.timeline import Outcome

FORMAT = "tokenlane-records"
VERSION = 1


class Header(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    source: str
    """The command that wrote it."""
    tokenlane_version: str
    started_unix_s: float
    """What `arrived_s` counts from; 0 in a simulation."""
    reloaded_unix_s: float | None = None
    """When a reload brought this set-up in, if the process did not start with it."""
    workload: dict[str, Any] = {}
    setup: dict[str, Any] = {}


class LegRecord(Struct, omit_defaults=True, gc=False):
    backend: str
    dispatched_ms: float
    ended_ms: float
    routing_reason: str = ""
    predicted_cached_tokens: int = 0
    predicted_ttft_ms: float | None = None
    error: str | None = None
    stage: str = "whole"
    engine_ms: dict[str, float] = {}
    """The engine's times for a prefill call. Those of the answering call are on the record."""
    rank: int | None = None


class AttemptRecord(Struct, omit_defaults=True, gc=False):
    queued_ms: float
    decided_ms: float
    held_by: str | None = None
    hold_reason: str | None = None
    legs: list[LegRecord] = []


class StallRecord(Struct, gc=False):
    start_ms: float
    gap_ms: float
    cause: str


class BreakRecord(Struct, gc=False):
    """A backend's break in the middle of a stream, after which the answer was resumed."""

    at_ms: float
    backend: str
    cause: str
    gap_index: int


class BackendRecord(Struct, omit_defaults=True):
    """A backend, as the proxy knew it at one moment."""

    name: str
    role: str = "both"
    labels: dict[str, str] = {}
    models: list[str] = []
    profile: dict[str, float] = {}
    """Those keys of a simulated server's profile that had been learnt."""
    preemptions: int | None = None
    """How many requests its engine had pre-empted since it started."""
    curve_ms: list[tuple[int, float]] = []
    """The profile's curve. It stands apart because `profile` holds only numbers."""


class Brief(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A record without its long lists, which take most of the time to read."""

    id: str
    arrived_s: float
    """The time of its arrival, from the start of the run."""
    class_name: str | None
    tenant: str | None = None
    session: str | None = None
    turn: int | None = None
    trace_id: str | None = None
    route: str
    generates: bool = True
    model: str | None = None
    alias: str | None = None
    fingerprint: str | None = None
    hosted: bool = False
    """Whether its last call went to a hosted API."""
    streamed: bool
    outcome: Outcome
    status: int | None = None
    error: str | None = None
    good: bool

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool = False
    """The backend gave no usage, so the counts are the proxy's own."""
    answer_hash: str | None = None
    max_tokens: int | None = None
    num_choices: int = 1
    expected_output_tokens: int | None = None

    upload_ms: float = 0.0
    queue_ms: float | None = None
    room_wait_ms: float = 0.0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    last_token_ms: float | None = None
    ended_ms: float
    transfer_ms: float | None = None
    decode_admission_ms: float | None = None
    tokenize_ms: float | None = None
    client_wait_ms: float = 0.0
    loop_lag_ms: float = 0.0
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    total_target_ms: float | None = None
    engine_ms: dict[str, float] = {}
    attempts: list[AttemptRecord] = []
    num_gaps: int = 0
    median_gap_ms: float | None = None
    stalls: list[StallRecord] = []
    breaks: list[BreakRecord] = []
    not_resumed: str | None = None
    fleet: list[BackendRecord] = []
    """The backends in service when it ended. Only a record now and then has them."""


class Record(Brief, kw_only=True):
    gaps_us: list[int] = []
    prefix_hashes: list[int] = []
    """Hashes of the prompt's pieces. Two prompts share a prefix as far as these are equal."""
    prefix_tokens: list[int] = []


def new_header(
    source: str, workload: dict[str, Any], setup: dict[str, Any], started_unix_s: float = 0.0
) -> Header:
    return Header(
        source=source,
        tokenlane_version=version("tokenlane"),
        started_unix_s=started_unix_s,
        workload=workload,
        setup=setup,
    )
