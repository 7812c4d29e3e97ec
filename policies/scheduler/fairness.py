"""The service that each flow has had, by which a fair queue orders them."""

from cachetools import LRUCache

from policies.api.request import Request
from policies.scheduler.lease import Lease, LeaseObserver

_MAX_FLOWS = 50_000
# Enough that a light flow's few requests in a row need not take turns with a flood.
_MAX_CREDIT_TOKENS = 16_384


class Accounts(LeaseObserver):
    """Charges a request's expected tokens at dispatch, and corrects that at its end."""

    def __init__(self) -> None:
        self._service: LRUCache[tuple[str | None, int], float] = LRUCache(_MAX_FLOWS)
        self._latest_service = 0.0

    def service(self, request: Request) -> float:
        """The flow's tokens over its weight. Only the difference between flows means anything."""
        return self._service.get((request.tenant.name, request.flow), 0.0)

    def note_arrival(self, request: Request) -> None:
        """Limits the credit for time away, or a flow could come back and shut the others out."""
        floor = self._latest_service - _MAX_CREDIT_TOKENS
        if self.service(request) < floor:
            self._set(request, floor)

    def on_start(self, lease: Lease, now: float) -> None:
        if (request := lease.request).stage != "prefill" and not request.is_resumption:
            self._latest_service = max(self._latest_service, self.service(request))
            self._charge(request, request.expected_tokens)

    def on_end(self, lease: Lease, now: float) -> None:
        request, usage = lease.request, lease.usage
        if request.stage == "prefill":
            return
        if lease.ending == "finish":
            used = (usage.prompt_tokens or request.prompt_tokens) + (usage.output_tokens or 0)
            self._charge(request, used - request.expected_tokens)
        elif request.is_resumption:  # the first lease's charge stands for the whole answer
            return
        elif not lease.has_arrived or (lease.ending == "fail" and lease.token_times is None):
            self._charge(request, -request.expected_tokens)

    def _charge(self, request: Request, tokens: int) -> None:
        self._set(request, self.service(request) + tokens / request.tenant.weight)

    def _set(self, request: Request, service: float) -> None:
        self._service[request.tenant.name, request.flow] = service
