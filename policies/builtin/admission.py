"""Built-in admission policies."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from policies.api.policy import AdmissionPolicy, Context
from policies.api.request import Request
from policies.scheduler.backend import BackendView
from policies.settings import Count, PositiveInt


class Concurrency(AdmissionPolicy):
    """Caps the requests in flight. The excess waits in the queue."""

    limit: Annotated[PositiveInt | None, Meta(description="over all backends")] = None
    per_backend: Annotated[PositiveInt | None, Meta(description="on each backend")] = None
    per_class: Annotated[dict[str, PositiveInt], Meta(description="by class name")] = {}

    def __post_init__(self) -> None:
        if not (self.limit or self.per_backend or self.per_class):
            raise ValueError("set at least one of limit, per_backend and per_class")

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView]:
        if self.limit and context.num_in_flight >= self.limit:
            return ()
        name = request.request_class.name
        if (
            name in self.per_class
            and context.in_flight_by_class.get(name, 0) >= self.per_class[name]
        ):
            return ()
        if self.per_backend:
            return [backend for backend in backends if backend.num_in_flight < self.per_backend]
        return backends


class KvPressure(AdmissionPolicy):
    """Keeps requests off backends whose KV cache is nearly full, where they would pre-empt."""

    max_usage: Annotated[
        float, Meta(gt=0, le=1, description="share of the cache in use, with this request")
    ] = 0.9
    max_engine_waiting: Annotated[Count, Meta(description="requests in the engine's queue")] = 4

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView]:
        return [backend for backend in backends if self._has_room(backend, request)]

    def _has_room(self, backend: BackendView, request: Request) -> bool:
        # An idle backend takes anything, or a prompt as large as the cache would wait for ever.
        if backend.report is None or backend.load == 0:
            return True
        return (
            backend.report.num_waiting <= self.max_engine_waiting
            and (backend.kv_usage_with(request) or 0) <= self.max_usage
        )
