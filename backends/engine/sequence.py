"""One answer while it is being generated."""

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
    """0 keeps every token."""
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


class TokenLogprobs(NamedTuple):
    """The log-probability of a chosen token, and the likeliest tokens with theirs."""

    chosen: float
    top: list[tuple[int, float]]


class Grammar(Protocol):
    """One answer's place in a grammar that limits which tokens may come next."""

    error: str | None
    """Why it could not go on. It then allows only the end of the answer."""

    def next_mask(self) -> Future[bytes]:
        """A bit for each token, set if it is allowed."""

    def advance(self, token: int) -> None: ...


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: "array[int]"
    """The prompt, then the answer so far."""
    max_tokens: int
    sampling: Sampling = Sampling()
    rng: Random = field(default_factory=Random)
    end_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""
    on_token: Callable[[int], None] = lambda token: None
    keeps_blocks: bool = False
    """When it ends, its blocks stay leased for another engine to read."""
    on_room: Callable[[], None] | None = None
    """Set if another engine has computed the prompt. Called from within `plan_step`, once there
    are blocks to receive it in; call `end_receiving` later, not from it."""
    grammar: Grammar | None = None
    logprobs: list[TokenLogprobs] | None = None
    """If it is a list, the model adds an entry for each token of the answer."""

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
        """The positions it lacks, less the last: the first token comes from that one's logits."""
        return range(self.num_computed, self.num_prompt_tokens - 1)

    @property
    def can_speculate(self) -> bool:
        """Whether each token follows from its logits alone, so that one step can check several."""
        sampling = self.sampling
        return (
            sampling.is_greedy
            and not (sampling.presence_penalty or sampling.frequency_penalty)
            and sampling.repetition_penalty == 1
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
