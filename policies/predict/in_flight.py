"""One request on one backend, as far as the proxy can see or predict it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from policies.api.request import Request
from policies.kv_cache.guesses import Guess
from policies.predict.length_distribution import MAX_TOKENS


class Reading(Struct, frozen=True, gc=False):
    """A backend's running totals at one moment."""

    at: float
    answer_seconds: float
    context_token_seconds: float
    prefills: int
    prefill_tokens: float
    attention_pairs: float


class InFlightRequest(Struct, eq=False):
    """A request that a backend is computing, first in prefill and then in decode."""

    request: Request
    prefill_tokens: int
    at_dispatch: Reading
    starts_at: float
    due_at: float
    """When its prefill should start and end."""
    prefill_steps: int
    tpot_target_s: float | None

    token_times: Mapping[int, Sequence[float]] = {}
    """The times of each choice's events. The relay appends to them, so they cost nothing here."""
    events: Sequence[float] | None = None
    """The times of the first choice's events, once it has one."""
    first_token_at: float | None = None
    """When the first token was seen, or else when it was predicted."""
    steps_before: float = 0.0
    guess: Guess | None = None
    is_remote: bool = False
    """Another replica relays it, so its tokens never show here."""

    # Copies of the request's own, which each routing decision reads for many requests.
    max_tokens: int = 0
    priority: int = 0
    has_targets: bool = False

    def __post_init__(self) -> None:
        request = self.request
        self.max_tokens = min(request.max_tokens or MAX_TOKENS, MAX_TOKENS)
        self.priority, self.has_targets = request.priority, request.request_class.has_targets

    @property
    def attention_pairs(self) -> float:
        return attention_pairs(self.prefill_tokens, self.request.prompt_tokens)


def attention_pairs(prefill_tokens: int, prompt_tokens: int) -> float:
    return prefill_tokens * (prompt_tokens - prefill_tokens / 2)
