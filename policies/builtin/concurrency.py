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
from policies.api.settings import PositiveInt


class Concurrency(AdmissionPolicy):
    """Caps the requests in flight. The excess waits in the queue."""

    limit: Annotated[PositiveInt | None, Meta(description="over all backends")] = None
    per_backend: Annotated[PositiveInt | None, Meta(description="on each backend")] = None
    per_class: Annotated[dict[str, PositiveInt], Meta(description="by class name")] = {}
    per_tenant: Annotated[dict[str, PositiveInt], Meta(description="by tenant name")] = {}

    def __post_init__(self) -> None:
        if not (self.limit or self.per_backend or self.per_class or self.per_tenant):
            raise ValueError("set at least one of limit, per_backend, per_class and per_tenant")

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
        tenant_limit = self.per_tenant.get(request.tenant.name or "")
        if tenant_limit and context.in_flight_by_tenant.get(request.tenant.name, 0) >= tenant_limit:
            return ()
        if self.per_backend:
            return [backend for backend in backends if backend.num_in_flight < self.per_backend]
        return backends

    def flow_key(self, request: Request) -> str | None:
        """Gives a tenant with its own limit its own flow, so that it delays no other."""
        return request.tenant.name if request.tenant.name in self.per_tenant else None
