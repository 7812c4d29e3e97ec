"""The speed and size of a simulated server."""

from functools import cached_property
from itertools import pairwise
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import BatchScheduler, Chunk, Totals
from backends.engine.sequence import Sequence
from backends.simulated.cpu_tier import TieredBlocks
from policies.api.settings import PositiveFloat, PositiveInt, Settings
from policies.predict.step_time import Costs, attention_pairs

_Cost = Annotated[float, Meta(ge=0, le=1e9)]


class Profile(Settings, frozen=True, dict=True):
    """A server's costs and limits. The defaults model Llama-3.1-8B in bfloat16 on one H100."""

    step_ms: Annotated[float, Meta(gt=0, le=1e9)] = 6.0
    prefill_token_us: _Cost = 19.0
    attention_pair_ns: _Cost = 0.8
    answer_us: _Cost = 6.0
    context_token_ns: _Cost = 44.0
    cache_tokens: PositiveInt = 467_280
    block_tokens: PositiveInt = 256
    token_budget: PositiveInt = 8192
    max_running: PositiveInt = 1024
    kv_bytes_per_token: PositiveInt = 131_072
    link_gb_per_s: PositiveFloat = 25.0
    offload_tokens: Annotated[int, Meta(ge=0)] = 0
    reload_token_us: _Cost = 5.0
    request_ms: _Cost = 0.0
    batch_ms: _Cost = 0.0
    mixed_context_token_ns: _Cost = 0.0
    curve_ms: tuple[tuple[PositiveInt, _Cost], ...] = ()

    def __post_init__(self) -> None:
        if self.cache_tokens < 2 * self.block_tokens:
            raise ValueError("cache_tokens must be at least twice block_tokens")
        for (tokens, time_ms), (next_tokens, next_ms) in pairwise([(1, 0.0), *self.curve_ms]):
            if next_tokens <= tokens or next_ms < time_ms:
                raise ValueError("in curve_ms, the tokens must rise from 2, and no time may fall")

    @cached_property
    def costs(self) -> Costs:
        return Costs(
            self.request_ms / 1e3,
            self.step_ms / 1e3,
            self.answer_us / 1e6,
            self.context_token_ns / 1e9,
            self.mixed_context_token_ns / 1e9,
            self.prefill_token_us / 1e6,
            self.attention_pair_ns / 1e9,
            0.0,
            self.token_budget,
            (1, *(tokens for tokens, _ in self.curve_ms)),
            (0.0, *(time_ms / 1e3 for _, time_ms in self.curve_ms)),
        )

    @property
    def max_model_len(self) -> int:
        return self.cache_tokens // self.block_tokens * self.block_tokens

    @property
    def offload_bytes(self) -> int:
        return self.offload_tokens * self.kv_bytes_per_token

    @property
    def summary(self) -> str:
        tier = f" and {self.offload_tokens:,} in CPU memory" if self.offload_tokens else ""
        return (
            f"{self.decode_s(1, 0) * 1e3:.3g} ms a step for one answer,"
            f" {self.costs.token_s * 1e6:.3g} µs a prompt token, {self.max_running} slots,"
            f" {self.cache_tokens:,} tokens of cache{tier}"
        )

    def new_scheduler(self) -> BatchScheduler:
        size, totals = self.block_tokens, Totals()
        blocks = (
            TieredBlocks(self.cache_tokens // size, size, self.offload_tokens // size, totals)
            if self.offload_tokens
            else BlockManager(self.cache_tokens // size, size)
        )
        scheduler = BatchScheduler(blocks, self.token_budget, self.max_running)
        scheduler.totals = totals
        return scheduler

    def intake_s(self, blocks: BlockManager, sequence: Sequence) -> float:
        """How long a new sequence takes to reach the queue, with any reload from the CPU tier."""
        num_tokens = 0
        if isinstance(blocks, TieredBlocks) and not sequence.on_room:
            num_tokens = blocks.tokens_to_reload(sequence)
        return self.request_ms / 1e3 + num_tokens * self.reload_token_us / 1e6

    def transfer_s(self, num_tokens: int) -> float:
        """The time to pull that many tokens' blocks from another server over an idle link."""
        return num_tokens * self.kv_bytes_per_token / (self.link_gb_per_s * 1e9)

    def decode_s(self, num_decoding: int, context_tokens: int) -> float:
        """The time of a step that has no prefill in it."""
        switch_s = (num_decoding > 1) * self.batch_ms / 1e3
        return self.costs.decode_s(num_decoding, context_tokens) + switch_s

    def prefill_s(self, start: int, end: int) -> float:
        """The time to compute those positions of a prompt on an idle server."""
        costs = self.costs
        return costs.prefill_steps(end - start) * costs.step_s + costs.prefill_s(end - start, end)

    def step_s(self, chunks: list[Chunk]) -> float:
        num_decoding = context_tokens = prefill_tokens = 0
        pairs = 0.0
        for chunk in chunks:
            if (size := len(chunk.tokens)) == 1 and chunk.sequence.num_output_tokens:
                num_decoding += 1
                context_tokens += chunk.end
            else:
                prefill_tokens += size
                pairs += attention_pairs(size, chunk.end)
        step_s = self.costs.decode_s(num_decoding, context_tokens)
        if prefill_tokens:
            step_s += self.costs.added_s(prefill_tokens, pairs, num_decoding, context_tokens)
        return step_s + (len(chunks) > 1) * self.batch_ms / 1e3

    def scaled(self, key: str, factor: float) -> "Profile":
        """A copy in which one cost, or the whole curve, takes that many times as long."""
        if key == "curve_ms":
            return replace(self, curve_ms=tuple((n, ms * factor) for n, ms in self.curve_ms))
        return replace(self, **{key: getattr(self, key) * factor})
