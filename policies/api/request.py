"""A request as policies see it: sizes and hashes, not its text."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from policies.api.classes import DEFAULT_TPOT_MS, UNMATCHED, RequestClass, Targets
from policies.api.prompt import BLOCK_OFFSETS, Prompt, Tokenized

Stage = Literal["whole", "prefill", "decode"]

SHORT_PROMPT_TOKENS = 1024
"""A prompt of up to this length is cheap to compute on several backends."""


class Tenant(NamedTuple):
    name: str | None = None
    priority: int = 0
    weight: float = 1.0


NOBODY = Tenant()


class Session(NamedTuple):
    """The conversation that a request belongs to."""

    id: str
    """A hash of the name that the client gave it, or else an id of the proxy's making."""
    turn: int
    is_named: bool = False
    kept_tokens: int = 0
    """How much of the prompt was in the turn that this one continues. It is 0 if there is none."""
    pause_s: float | None = None
    """The time between the end of that turn and the arrival of this one."""


class Request(Struct, frozen=True, kw_only=True):
    id: str = ""
    """Its `x-request-id`. A client may choose that, so it need not be unique."""
    route: str
    arrived_at: float
    prompt: Prompt
    model: str | None = None
    alias: str | None = None
    """The public name that the client asked for, if `model` is one of that name's."""
    fallbacks: tuple[str, ...] = ()
    """The models that are left to try after this one."""
    streamed: bool = False
    max_tokens: int | None = None
    """The cap on each choice; 0 on routes that generate nothing."""
    num_choices: int = 1
    headers: Mapping[str, str] = {}
    fields: Mapping[str, Any] = {}
    """The values of those `body_fields` that policies ask for and the body has."""
    tenant: Tenant = NOBODY
    notes: dict[str, Any] = {}
    """Where a policy keeps what it knows of this request, from one call to the next."""
    reply_headers: dict[str, str] = {}
    """Headers that `on_arrival` adds to the reply."""
    may_split: bool = False
    """Whether its prefill and decode could run on different backends."""
    skips_cache: bool = False
    """Whether the engine computes all of its prompt, as it does to give `prompt_logprobs`."""
    is_resumption: bool = False
    """Whether it is the rest of an answer that broke off. Then it is neither held nor refused."""
    tokenized: Tokenized | None = None
    """Its token ids, which are fetched only if a backend has `kv_events`."""

    # The scheduler fills these in before any policy sees the request.
    prompt_tokens: int = 0
    attachment_tokens: int = 0
    """The part of `prompt_tokens` that is images and the like, which an encoder must read."""
    expected_output_tokens: int = 0
    request_class: RequestClass = UNMATCHED
    targets: Targets = Targets(None, None, None)
    session: Session | None = None
    may_defer_until: float = 0.0
    """The moment until which a routing policy may make it wait for cache room."""
    may_wait_for_room: bool = True
    """Whether it may wait for a full fleet, or past its target. It may do so only once."""
    flow: int = 0
    """A hash of the queue policy's flow key."""
    stage: Stage = "whole"
    """A routing policy is asked once for each stage of a disaggregated request."""

    @property
    def priority(self) -> int:
        return self.request_class.priority + self.tenant.priority

    @property
    def is_batch(self) -> bool:
        """Whether only its end matters: it is not streamed, and has no target or a long total."""
        is_patient = not self.request_class.has_targets or (self.targets.total_ms or 0) >= 60_000
        return is_patient and not self.streamed

    @property
    def expected_tokens(self) -> int:
        return self.prompt_tokens + self.expected_output_tokens * self.num_choices

    @property
    def context_tokens(self) -> int:
        """The context length that it needs. That limits each sequence of a batch, not their sum."""
        return round(self.prompt_tokens * self.prompt.longest_share) + (self.max_tokens or 0)

    @property
    def own_tokens(self) -> int:
        """The prompt's tokens without the tools and the system prompt, which sessions share."""
        shared_share = self.prompt.system_bytes / (self.prompt.key_bytes or 1)
        return round(self.prompt_tokens * (1 - shared_share))

    @property
    def tpot_allowance_s(self) -> float | None:
        """Its TPOT target, or what a target for the total leaves to each expected token."""
        ttft_ms, tpot_ms, total_ms = self.targets
        if total_ms:
            share_ms = max(total_ms - (ttft_ms or 0), total_ms / 2) / (
                self.expected_output_tokens or 1
            )
            tpot_ms = min(tpot_ms or share_ms, share_ms)
        return tpot_ms and tpot_ms / 1000

    @property
    def tpot_budget_s(self) -> float:
        """The time that each token may take: its allowance, or else the default TPOT target."""
        return self.tpot_allowance_s or DEFAULT_TPOT_MS / 1000

    def tokens_in_blocks(self, num_blocks: int) -> int:
        """The number of tokens in the prompt's first blocks."""
        return (
            num_blocks and self.prompt_tokens * BLOCK_OFFSETS[num_blocks] // self.prompt.key_bytes
        )
