"""What is known about one backend, and the read-only view of it that policies get."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct

from policies.prefix_index import ShadowCache
from policies.request import Request


class EngineReport(Struct, frozen=True):
    """A server's own account of its load, from all of its clients."""

    num_running: int
    num_waiting: int
    kv_usage: float | None = None
    kv_capacity_tokens: int | None = None
    caches_prefixes: bool = True


class Backend:
    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.labels = labels or {}
        self.models: frozenset[str] | None = None
        """None when any model may be sent to it."""
        self.is_up = False
        self.ejected_until = 0.0
        self.shadow = ShadowCache()
        self.view = BackendView(self)

        # Only leases change these.
        self.num_in_flight = 0
        self.pending_prefill_tokens = 0
        self.unreported_tokens = 0
        self.peak_in_flight = 0

        self.report: EngineReport | None = None
        self.num_reports = 0
        self.num_foreign = 0

    def serves(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def has_labels(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()

    def take_report(self, report: EngineReport | None) -> None:
        """None means that the server gave no figures, which leaves the proxy's own counts."""
        self.report = report
        self.num_reports += 1
        # Against our peak, so that a request of ours that just ended is not taken for another's.
        num_reported = report.num_running + report.num_waiting if report else 0
        self.num_foreign = max(0, num_reported - self.peak_in_flight)
        self.peak_in_flight = self.num_in_flight
        self.unreported_tokens = 0
        if report:
            self.shadow.capacity_tokens = report.kv_capacity_tokens if report.caches_prefixes else 0


class BackendView:
    __slots__ = ("_backend",)

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._backend.labels)

    @property
    def num_in_flight(self) -> int:
        """Requests that this proxy has there, from choice to last byte."""
        return self._backend.num_in_flight

    @property
    def load(self) -> int:
        """`num_in_flight`, plus the requests that its metrics show from other clients."""
        return self._backend.num_in_flight + self._backend.num_foreign

    @property
    def pending_prefill_tokens(self) -> int:
        """Uncached prompt tokens of the requests there that have shown no first token yet."""
        return self._backend.pending_prefill_tokens

    @property
    def report(self) -> EngineReport | None:
        return self._backend.report

    def cached_tokens(self, request: Request) -> int:
        return self._backend.shadow.cached_tokens(request)

    def kv_usage_with(self, request: Request) -> float | None:
        """The share of its KV cache in use once it has this request too, or None if unknown."""
        report = self._backend.report
        if report is None or report.kv_usage is None:
            return None
        if not report.kv_capacity_tokens:
            return report.kv_usage
        added_tokens = request.prompt_tokens - self.cached_tokens(request)
        added_tokens += self._backend.unreported_tokens
        return report.kv_usage + added_tokens / report.kv_capacity_tokens
