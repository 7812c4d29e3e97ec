"""A lease counts one request on one backend, from the choice to the last byte."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from policies.api.backend import Forecast
from policies.api.request import Request
from policies.kv_cache.approximate import Pin
from policies.kv_cache.hits import ExpectedHit
from policies.kv_cache.sessions import LatestTurn
from policies.predict.cost_samples import InFlightRequest
from policies.scheduler.backend import Backend

Ending = Literal["finish", "fail", "release"]
Transition = Literal["on_start", "on_hand_over", "on_arrival", "on_first_token", "on_end"]
TokenTimes = Mapping[int, Sequence[float]]


class ReportedUsage(NamedTuple):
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
        self.use([])

    def use(self, observers: Sequence[LeaseObserver]) -> None:
        self._listeners: dict[Transition, list[Callable[[Lease, float], None]]] = {
            transition: [
                getattr(each, transition)
                for each in observers
                if getattr(type(each), transition) is not getattr(LeaseObserver, transition)
            ]
            for transition in get_args(Transition)
        }

    def forecast(self, request: Request, backend: Backend) -> Forecast | None:
        try:
            return backend.forecast(request, self.clock())
        except Exception as error:
            self.on_error(error)
            return None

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

    forecast: Forecast | None = None
    cached_tokens = uncached_tokens = 0
    """How much of the prompt was predicted to be cached, and the rest."""
    has_begun = has_arrived = False
    handed_over_at: float | None = None
    token_times: TokenTimes | None = None
    """Set at the first token. The relay goes on appending to it."""
    ending: Ending | None = None
    usage = ReportedUsage()
    # The observers keep these.
    sequence: InFlightRequest | None = None
    turn: LatestTurn | None = None
    pins: Sequence[Pin | None] = ()
    expected_hit: ExpectedHit | None = None
    met_a_prefill = False
    """Whether its decode backend was busy with a prompt when it was handed over."""
    _num_reports: int | None = None

    def __init__(self, request: Request, backend: Backend, reason: str, ledger: Ledger) -> None:
        self.request = request
        self.backend = backend
        self.reason = reason
        self.is_remote = ledger.is_remote
        self._ledger = ledger
        self._count(1)

    def begin(self) -> None:
        """Does what the choice did not need, before anything else happens to the lease."""
        if self.has_begun:
            return
        request, backend, self.has_begun = self.request, self.backend, True
        forecast = self.forecast = self._ledger.forecast(request, backend)
        self.cached_tokens = forecast.cached_tokens if forecast else backend.cached_tokens(request)
        self.uncached_tokens = request.prompt_tokens - self.cached_tokens
        backend.peak_sequences = max(backend.peak_sequences, backend.num_sequences)
        self._ledger.tell("on_start", self)
        if request.stage == "decode":
            self._count_inbound(1)
        else:
            self._arrive()

    @property
    def is_decoding(self) -> bool:
        """Whether its prefill is done, as seen or else as predicted."""
        return self.sequence is not None and self.sequence.first_token_at is not None

    def hand_over(self) -> None:
        """Marks the moment when a decode backend is asked to pull the blocks."""
        self.begin()
        if self.ending or self.has_arrived or self.handed_over_at is not None:
            return
        self.handed_over_at = self._ledger.clock()
        self._ledger.tell("on_hand_over", self)
        if not self.request.streamed:  # the end of its transfer will not show
            self._arrive()

    def mark_first_token(self, token_times: TokenTimes) -> None:
        if self.ending or self.token_times is not None:
            return
        if not self.has_begun:
            self.begin()
        self.token_times = token_times
        if not self.has_arrived:
            self._arrive()
        self._ledger.tell("on_first_token", self)
        self._ledger.on_change()

    def finish(self, usage: ReportedUsage = ReportedUsage()) -> None:  # noqa: B008
        """Ends the lease of a request that was served whole."""
        self._end("finish", usage)

    def fail(self) -> None:
        """Ends the lease of a request that the backend refused or broke off."""
        self._end("fail", self.usage)

    def release(self) -> None:
        """Ends the lease for any other reason. Only the first ending counts."""
        self._end("release", self.usage)

    def _arrive(self) -> None:
        if self.request.stage == "decode":
            self._count_inbound(-1)
        self.has_arrived, self._num_reports = True, self.backend.num_reports
        self.backend.unreported_tokens += self.uncached_tokens
        self._ledger.tell("on_arrival", self)

    def _end(self, ending: Ending, usage: ReportedUsage) -> None:
        if self.ending:
            return
        if not self.has_begun:
            self.begin()
        self.ending, self.usage = ending, usage
        if not self.has_arrived:
            self._count_inbound(-1)
        if self.backend.num_reports == self._num_reports:
            self.backend.unreported_tokens -= self.uncached_tokens
        self._count(-1)
        self._ledger.tell("on_end", self)
        self._ledger.on_change()

    def _count(self, change: int) -> None:
        self.backend.num_in_flight += change
        self.backend.num_sequences += change * self.request.num_choices
        self.backend.load += change * self.request.num_choices
        self.backend.num_remote += change * self.is_remote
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
        self.backend.inbound.num_requests += change
        self.backend.inbound.tokens += change * self.uncached_tokens


class SplitLeases(NamedTuple):
    """The two leases of a disaggregated request, which are taken together."""

    prefill: Lease
    decode: Lease

    def release(self) -> None:
        self.prefill.release()
        self.decode.release()
