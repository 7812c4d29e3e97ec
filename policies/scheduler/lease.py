"""A lease counts one request on one backend, from the choice to the last byte."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from policies.api.backend import Forecast
from policies.api.request import Request
from policies.kv_cache.guesses import Guess
from policies.predict.in_flight import InFlightRequest
from policies.scheduler.backend import Backend

Ending = Literal["finish", "fail", "release"]
Transition = Literal["on_start", "on_hand_over", "on_arrival", "on_first_token", "on_end"]
TokenTimes = Mapping[int, Sequence[float]]


class Usage(NamedTuple):
    """What a backend said about a request that it served whole."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    transfer_s: float | None = None


@dataclass(slots=True)
class InFlight:
    """The requests in flight over all backends. A disaggregated request counts once."""

    total: int = 0
    by_class: Counter[str] = field(default_factory=Counter)
    by_tenant: Counter[str | None] = field(default_factory=Counter)
    remote_by_class: Counter[str] = field(default_factory=Counter)
    """Those of `by_class` that are other replicas'."""


class LeaseObserver:
    """Is told of each transition of every lease, after the counters have changed."""

    def on_start(self, lease: "Lease", now: float) -> None:
        """The backend has been chosen."""

    def on_hand_over(self, lease: "Lease", now: float) -> None:
        """A decode backend is being asked to pull the KV blocks of a finished prefill."""

    def on_arrival(self, lease: "Lease", now: float) -> None:
        """The backend has the prompt: at the start, or for a decode after the transfer."""

    def on_first_token(self, lease: "Lease", now: float) -> None:
        """The first token has been seen."""

    def on_end(self, lease: "Lease", now: float) -> None:
        """The lease has been given back. `lease.ending` says how."""


class Ledger:
    """The scheduler state and callbacks that all leases share."""

    def __init__(
        self,
        in_flight: InFlight,
        clock: Callable[[], float],
        on_error: Callable[[Exception], None],
        on_change: Callable[[], None],
        is_remote: bool = False,
    ) -> None:
        self.in_flight = in_flight
        self.clock = clock
        self.on_error = on_error
        self.on_change = on_change
        self.is_remote = is_remote
        """Whether its leases mirror those of other replicas."""
        self._listeners: dict[Transition, list[Callable[[Lease, float], None]]] = {
            transition: [] for transition in get_args(Transition)
        }

    def observe(self, observer: LeaseObserver) -> None:
        for transition, listeners in self._listeners.items():
            if getattr(type(observer), transition) is not getattr(LeaseObserver, transition):
                listeners.append(getattr(observer, transition))

    def tell(self, transition: Transition, lease: "Lease") -> None:
        """Tells each observer. One that fails costs neither the request nor the others' turn."""
        now = self.clock()
        for listener in self._listeners[transition]:
            try:
                listener(lease, now)
            except Exception as error:
                self.on_error(error)


class Lease:
    """One request's claim on one backend. A disaggregated request has one for each stage."""

    def __init__(
        self,
        request: Request,
        backend: Backend,
        reason: str,
        forecast: Forecast | None,
        ledger: Ledger,
    ) -> None:
        self.request = request
        self.backend = backend
        self.reason = reason
        self.forecast = forecast
        self.is_remote = ledger.is_remote
        self.cached_tokens = forecast.cached_tokens if forecast else backend.cached_tokens(request)
        """How much of the prompt was predicted to be cached."""
        self.uncached_tokens = request.prompt_tokens - self.cached_tokens
        self.handed_over_at: float | None = None
        self.has_arrived = False
        self.token_times: TokenTimes | None = None
        """Set at the first token. The relay goes on appending to it."""
        self.ending: Ending | None = None
        self.usage = Usage()
        self.sequence: InFlightRequest | None = None
        """Its entry in the backend's batch state, which an observer makes."""
        self.guess: Guess | None = None
        """The prediction of its cached tokens, which an observer makes and checks."""
        self._ledger = ledger
        self._num_reports: int | None = None

        self._count(1)
        backend.peak_in_flight = max(backend.peak_in_flight, backend.num_in_flight)
        self._ledger.tell("on_start", self)
        if request.stage != "decode":
            self._arrive()

    @property
    def is_decoding(self) -> bool:
        """Whether its prefill is done, as seen or else as predicted."""
        return self.sequence is not None and self.sequence.first_token_at is not None

    def hand_over(self) -> None:
        """Marks the moment when a decode backend is asked to pull the blocks."""
        if self.ending or self.has_arrived or self.handed_over_at is not None:
            return
        self.handed_over_at = self._ledger.clock()
        self._ledger.tell("on_hand_over", self)
        if not self.request.streamed:  # the end of its transfer will not show
            self._arrive()

    def mark_first_token(self, token_times: TokenTimes) -> None:
        if self.ending or self.token_times is not None:
            return
        self.token_times = token_times
        if not self.has_arrived:
            self._arrive()
        self._ledger.tell("on_first_token", self)
        self._ledger.on_change()

    def finish(self, usage: Usage = Usage()) -> None:  # noqa: B008
        """Ends the lease of a request that was served whole."""
        self._end("finish", usage)

    def fail(self) -> None:
        """Ends the lease of a request that the backend refused or broke off."""
        self._end("fail", self.usage)

    def release(self) -> None:
        """Ends the lease for any other reason. Only the first ending counts."""
        self._end("release", self.usage)

    def _arrive(self) -> None:
        self._count_inbound(-1)
        self.has_arrived, self._num_reports = True, self.backend.num_reports
        self.backend.unreported_tokens += self.uncached_tokens
        self._ledger.tell("on_arrival", self)

    def _end(self, ending: Ending, usage: Usage) -> None:
        if self.ending:
            return
        self.ending, self.usage = ending, usage
        if self.backend.num_reports == self._num_reports:
            self.backend.unreported_tokens -= self.uncached_tokens
        self._count(-1)
        self._ledger.tell("on_end", self)
        self._ledger.on_change()

    def _count(self, change: int) -> None:
        self.backend.num_in_flight += change
        self.backend.num_remote += change * self.is_remote
        self._count_inbound(change)
        if self.request.stage != "prefill":
            in_flight, name = self._ledger.in_flight, self.request.request_class.name
            in_flight.total += change
            in_flight.by_class[name] += change
            in_flight.by_tenant[tenant_name := self.request.tenant.name] += change
            if not in_flight.by_tenant[tenant_name]:  # a gateway may name any number of tenants
                del in_flight.by_tenant[tenant_name]
            if self.is_remote:
                in_flight.remote_by_class[name] += change

    def _count_inbound(self, change: int) -> None:
        if self.request.stage == "decode" and not self.has_arrived:
            self.backend.inbound.num_requests += change
            self.backend.inbound.tokens += change * self.uncached_tokens


class SplitLeases(NamedTuple):
    """The two leases of a disaggregated request, which are taken together."""

    prefill: Lease
    decode: Lease

    def release(self) -> None:
        self.prefill.release()
        self.decode.release()
