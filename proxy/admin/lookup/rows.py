"""A search for requests, and the row that each one gets in the list."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tracing.judge import grade_of, overdue_target
from tracing.recent import SeenRequest

_COPIED = (
    *("session", "turn", "error", "tenant", "model", "class_name", "queue_ms", "ttft_ms"),
    *("tpot_ms", "prompt_tokens", "cached_tokens", "output_tokens", "tokens_estimated"),
)
_RESULT_GROUPS = {
    "running": ("running", "overdue"),
    "missed": ("overdue", "slow", "refused", "failed"),
}


class Row(Struct, kw_only=True):
    id: str
    arrived_unix_ms: int
    """The arrival time. It tells requests apart, as a client may use an id twice."""
    trace_id: str | None
    session: str | None
    turn: int | None
    result: str
    """A `Grade`, or `running`, or `overdue` if it is running past a target."""
    error: str | None
    tenant: str | None
    model: str | None
    class_name: str | None = field(name="class")
    backends: list[str]
    rank: int | None = None
    """The data-parallel rank on the last backend."""
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    tokens_estimated: bool
    queue_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float


def result_of(seen: SeenRequest) -> str:
    if seen.is_running:
        return "overdue" if overdue_target(seen.record) else "running"
    return grade_of(seen.record)


def row_of(seen: SeenRequest) -> Row:
    record = seen.record
    legs = [leg for attempt in record.attempts for leg in attempt.legs]
    return Row(
        id=record.id,
        arrived_unix_ms=seen.arrived_unix_ms,
        trace_id=f"{seen.trace_id:032x}" if seen.trace_id else record.trace_id,
        result=result_of(seen),
        backends=[leg.backend for leg in legs],
        rank=legs[-1].rank if legs else None,
        total_ms=record.ended_ms,
        **{name: getattr(record, name) for name in _COPIED},
    )


class Query(Struct, frozen=True, forbid_unknown_fields=True):
    q: Annotated[str, Meta(max_length=512)] | None = None
    """A request id, a trace id or a session."""
    result: (
        Literal["running", "overdue", "missed", "good", "slow", "refused", "failed", "client"]
        | None
    ) = None
    class_name: str | None = field(default=None, name="class")
    tenant: str | None = None
    model: str | None = None
    backend: str | None = None
    sort: Literal["arrived_unix_ms", "total_ms", "queue_ms", "ttft_ms", "tpot_ms"] = (
        "arrived_unix_ms"
    )
    """The figure to sort by, with the highest first."""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50

    def admits(self, seen: SeenRequest) -> bool:
        record, results = seen.record, _RESULT_GROUPS.get(self.result or "", (self.result,))
        backends = (leg.backend for attempt in record.attempts for leg in attempt.legs)
        # No filter hides the request whose exact id was searched for.
        return self.q == record.id or (
            (not self.class_name or self.class_name == record.class_name)
            and (not self.tenant or self.tenant == record.tenant)
            and (not self.model or self.model == record.model)
            and (not self.backend or self.backend in backends)
            and (not self.result or result_of(seen) in results)
        )
