"""The `kv_pressure` admission policy."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from policies.api import (
    AdmissionPolicy,
    BackendView,
    Context,
    Request,
)
from policies.api.settings import Count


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

    def flow_key(self, request: Request) -> None:
        return None

    def _has_room(self, backend: BackendView, request: Request) -> bool:
        # An idle backend takes anything, or a prompt as large as the cache would wait for ever.
        if backend.report is None or backend.load == 0:
            return True
        return (
            backend.report.num_waiting <= self.max_engine_waiting
            and (backend.kv_usage_with(request) or 0) <= self.max_usage
        )
