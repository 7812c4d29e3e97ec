"""A backend as policies see it: its load, its cache, and predictions for a request."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from policies.api.request import Request

Role = Literal["both", "prefill", "decode"]

_SMALL_FLEET = 12
_SHORTLIST, _NUM_CLEAREST = 8, 4


class EngineReport(Struct, frozen=True):
    """A server's own account of its load, from all of its clients."""

    num_running: int
    num_waiting: int
    kv_usage: float | None = None
    kv_capacity_tokens: int | None = None
    caches_prefixes: bool = True
    output_tokens: int | None = None
    """The tokens that it has generated since it started."""
    offload_bytes: int | None = None
    """The size of its cache tier in CPU memory."""
    block_tokens: int | None = None
    """The size of a block of its cache. Only whole blocks are found there."""
    offload_tokens: int | None = None
    """The size of its cache tier in CPU memory, if it gives that in tokens."""
    preemptions: int | None = None
    """The requests that it has pre-empted since it started."""


class Forecast(Struct, frozen=True, gc=False):
    """How a request would fare on a backend if it were sent now."""

    cached_tokens: int
    wait_s: float
    """The wait for the prefills ahead of it, and for room in the cache."""
    prefill_s: float
    """The time that its prompt adds to the steps that compute it."""
    prefill_steps: int
    ttft_s: float
    """The time from now to its first token."""
    step_s: float
    """The time of a decode step with this request in the batch."""
    own_step_s: float
    """This request's share of that step."""
    idle_step_s: float
    """The time of a decode step with only this request in the batch."""
    prefill_token_s: float
    """The backend's time for one prompt token, by which unlike backends can be compared."""
    fill: float = 0.0
    """The share of its slots or of its cache in use with this request, once answers have grown."""
    transfer_s: float = 0.0
    """The time to pull KV blocks from a prefill backend or the CPU tier. `ttft_s` includes it."""


class Interference(NamedTuple):
    """How many running requests a prefill is expected to push past their TPOT targets.

    A request of a higher priority counts four times, and one of a lower priority a quarter.
    """

    total: float = 0.0
    to_set_targets: float = 0.0
    """The same, without the classes that have only the default targets."""


class BackendView(Protocol):
    """What a policy may read of one backend."""

    @property
    def name(self) -> str: ...

    @property
    def rank(self) -> int | None:
        """Its data-parallel rank, if its server has several. They all have the server's name."""

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def role(self) -> Role: ...

    @property
    def report(self) -> EngineReport | None: ...

    @property
    def num_in_flight(self) -> int:
        """The requests that the proxy and its replicas have there, from choice to last byte."""

    @property
    def load(self) -> int:
        """The choices of its requests, plus the requests that its metrics show from others."""

    @property
    def pending_prefill_tokens(self) -> int:
        """The uncached prompt tokens that it has been sent and has not computed yet."""

    @property
    def requests(self) -> Iterator[Request]:
        """The requests that it is computing for the proxy and its replicas."""

    @property
    def is_idle_and_typical(self) -> bool:
        """Whether it has no requests, and is about as fast as the rest of the fleet."""

    def is_full_for(self, request: Request) -> bool:
        """Whether it has more than its slots or its cache hold. For a batch, growth counts too."""

    @property
    def num_slots(self) -> int | None:
        """The most requests that it runs at once, or None until it has shown a limit."""

    @property
    def cache_tokens(self) -> int | None:
        """The size of its cache, or of its CPU tier if it has one. None if that is unknown."""

    def room_left_after(self, request: Request, now: float) -> float:
        """The tokens that its cache could still take with this request, and evict no live session.

        It is negative if the request itself would evict one, and infinite if it has none.
        """

    def cached_tokens(self, request: Request) -> int:
        """How much of the prompt it need not compute, because it is in one of its caches."""

    def has_more_cached(self, request: Request, num_tokens: int) -> bool:
        """Whether over `num_tokens` of the prompt are cached. It is quicker than counting them."""

    def num_sharing(self, request: Request) -> int:
        """How many of `requests` start with the part of this prompt that is cached there."""

    def kv_usage_with(self, request: Request) -> float | None:
        """The share of its KV cache in use once it has this request too, or None if unknown."""

    def forecast(self, request: Request, now: float) -> Forecast | None:
        """How the request would fare there, or None until the cost model has been learnt."""

    def interference(self, request: Request, forecast: Forecast, now: float) -> Interference:
        """What the request's prefill would do to the requests that are running there."""

    def interference_up_to(
        self, enough: float, request: Request, forecast: Forecast, now: float
    ) -> Interference:
        """The same, but the count stops once its total is over `enough`, which saves time."""

    def risk(self, request: Request, forecast: Forecast, prefill_s: float) -> float:
        """The chance that the request misses its TPOT target if such a prefill follows its own."""


_B = TypeVar("_B", bound=BackendView)


def shortlist(request: Request, backends: Sequence[_B]) -> Sequence[_B]:
    """The backends worth a forecast: in a large fleet, the warmest and the least busy."""
    if len(backends) <= _SMALL_FLEET:
        return backends
    by_load = sorted(backends, key=attrgetter("load"))
    warmer, deepest = [], 0
    for backend in by_load:
        if backend.has_more_cached(request, deepest):
            warmer.append(backend)
            deepest = backend.cached_tokens(request)
    clearest = sorted(by_load, key=attrgetter("pending_prefill_tokens"))[:_NUM_CLEAREST]
    return list(dict.fromkeys([*warmer[-2:], *clearest, *by_load[:_SHORTLIST]]))[:_SHORTLIST]


def tpot_risk(step_s: float, tpot_budget_s: float) -> float:
    """The chance that an answer misses its TPOT target, which rises steeply as steps near it."""
    return min(1, step_s / tpot_budget_s) ** 8
