"""The state of one sequence while it is being generated."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple, Protocol

FinishReason = Literal["stop", "length", "abort"]

MAX_TOP_LOGPROBS = 20
# Below this, sampling is greedy in effect, and the division could overflow.
_MIN_TEMPERATURE = 1e-5


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """The number of likeliest tokens to sample from, or 0 for all."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    top_logprobs: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


class TokenLogprobs(NamedTuple):
    """The log-probability of a chosen token, and the likeliest tokens with theirs."""

    chosen: float
    top: list[tuple[int, float]]


class Grammar(Protocol):
    """One sequence's place in a grammar that limits which tokens may come next."""

    error: str | None
    """The error that stopped it, if any. It then allows only an end token."""

    def next_mask(self) -> Future[bytes]:
        """A bit for each token, set if it is allowed."""

    def advance(self, token: int) -> None: ...


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and one output for it, with its KV blocks."""

    tokens: "array[int]"
    """The prompt, followed by the output so far."""
    max_tokens: int
    sampling: Sampling = Sampling()
    rng: Random = field(default_factory=Random)
    end_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""
    on_token: Callable[[int], None] = lambda token: None
    keeps_blocks: bool = False
    """Whether its blocks stay leased after it ends, for another engine to read."""
    on_room: Callable[[], None] | None = None
    """Is set if another engine computed the prompt, and is called once there are blocks for it.

    The call comes from within `plan_step`, so it must not call `end_receiving` itself.
    """
    grammar: Grammar | None = None
    logprobs: list[TokenLogprobs] | None = None
    """Gets an entry for each output token, unless it is None."""

    num_prompt_tokens: int = field(init=False)
    num_computed: int = 0
    """Tokens whose keys and values are in the cache, or will be when this step ends."""
    num_cached: int = 0
    """Prompt tokens found in the cache when it first started."""
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    receiving_since: float | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def to_receive(self) -> range:
        """The prompt positions to receive. The last is computed here, as its logits are needed."""
        return range(self.num_computed, self.num_prompt_tokens - 1)

    @property
    def can_speculate(self) -> bool:
        """Whether each token follows from its logits alone, so that one step can check several."""
        sampling = self.sampling
        return (
            sampling.is_greedy
            and not sampling.has_penalties
            and self.num_output_tokens >= sampling.min_tokens
            and self.grammar is None
            and self.logprobs is None
        )

    def append(self, token: int, now: float) -> None:
        self.tokens.append(token)
        if self.first_token_at is None:
            self.first_token_at = now
        self.last_token_at = now
        if token in self.end_tokens:
            self.finish_reason = "stop"
        elif self.num_output_tokens >= self.max_tokens:
            self.finish_reason = "length"
        self.on_token(token)
