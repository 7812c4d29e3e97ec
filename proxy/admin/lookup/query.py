"""The filters and the order of a search for requests."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tracing.records import Brief
from tracing.timeline import Timeline

_RESULT_GROUPS = {
    "running": ("running", "overdue"),
    "missed": ("overdue", "slow", "refused", "failed"),
}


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

    def admits(self, request: Timeline | Brief) -> bool:
        """Whether it is of the class, tenant, model and backend that are asked for."""
        return (
            (not self.class_name or self.class_name == request.class_name)
            and (not self.tenant or self.tenant == request.tenant)
            and (not self.model or self.model == request.model)
            and (not self.backend or self.backend in backends_of(request))
        )

    def admits_result(self, result: str) -> bool:
        return not self.result or result in _RESULT_GROUPS.get(self.result, (self.result,))


def backends_of(request: Timeline | Brief) -> list[str]:
    """Every backend that was called for it, in order."""
    if isinstance(request, Timeline):
        return [call.backend for attempt in request.attempts for call in attempt.calls]
    return [leg.backend for attempt in request.attempts for leg in attempt.legs]
