"""One request on one backend, as far as the proxy can see or predict it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from policies.api.request import Request


class Reading(NamedTuple):
    """A backend's running totals at one moment."""

    at: float
    answer_seconds: float
    context_token_seconds: float
    prefills: int
    prefill_tokens: float
    attention_pairs: float


class Forecast(Struct, frozen=True, gc=False):
    """How a request would fare on a backend if it were sent now."""

    cached_tokens: int
    wait_s: float
    """For the prefills ahead of it, and for room in the cache."""
    prefill_s: float
    """What its prompt adds to the steps that compute it."""
    prefill_steps: int
    ttft_s: float
    """From now."""
    step_s: float
    """A decode step, with this answer in the batch."""
    own_step_s: float
    """This answer's share of that."""
    idle_step_s: float
    prefill_token_s: float
    """For comparing the speeds of unlike backends."""
    transfer_s: float = 0.0
    """For the decode of a split request, to pull its blocks. `ttft_s` includes it."""


@dataclass(slots=True, eq=False)
class InFlightRequest:
    request: Request
    prefill_tokens: int
    at_dispatch: Reading
    starts_at: float
    due_at: float
    """When its prefill should start and end."""
    prefill_steps: int
    tpot_target_s: float | None

    token_times: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """The relay's own record of each choice's events, so following a stream costs nothing."""
    events: Sequence[float] | None = None
    """The first choice's, once it has one."""
    first_token_at: float | None = None
    """As seen, or else as predicted."""
    steps_before: float = 0.0
    is_remote: bool = False
    """Another replica relays it, so its tokens never show here."""

    @property
    def attention_pairs(self) -> float:
        return attention_pairs(self.prefill_tokens, self.request.prompt_tokens)


def attention_pairs(prefill_tokens: int, prompt_tokens: int) -> float:
    return prefill_tokens * (prompt_tokens - prefill_tokens / 2)
