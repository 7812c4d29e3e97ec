"""The `concurrency` admission policy."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from policies.api import (
    AdmissionPolicy,
    BackendView,
    Context,
    Request,
)
from policies.settings import PositiveInt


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

    def flow_key(self, request: Request) -> None:
        return None
