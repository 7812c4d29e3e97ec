"""Runs one step: a forward pass, and then sampling."""

from array import array
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import accumulate, islice

import torch
from torch import Tensor

from backends.engine.model.attention import MAX_GROUP_TOKENS, Attention
from backends.engine.model.sampling import Sampler
from backends.engine.model.transformer import Transformer
from backends.engine.scheduler import Chunk
from backends.engine.sequence import MAX_TOP_LOGPROBS, Sampling, Sequence
from backends.engine.speculation import accept, draft_of

# How long a step waits for a grammar's mask, while other sequences are ready.
_MASK_WAIT_S = 0.002

MakeAttention = Callable[[list[Chunk], Tensor], Attention]


class Runner:
    def __init__(self, model: Transformer, block_tokens: int, attention: MakeAttention) -> None:
        self._model = model
        self._attention = attention
        self._sampler = Sampler()
        shape = (model.num_layers, 1, block_tokens, 2 * model.num_kv_heads, model.head_width)
        self.cache = model.embedding.new_zeros(shape)
        self.block_bytes = self.cache.nbytes

    def allocate(self, num_blocks: int) -> None:
        """Allocates the KV cache. It is zeroed, since a mask does not hide a NaN in padding."""
        num_layers, _, *block_shape = self.cache.shape
        self.cache = self.cache.new_zeros((num_layers, num_blocks, *block_shape))

    @torch.inference_mode()
    def profile_run(self, token_budget: int, num_rows: int, max_model_len: int) -> None:
        """Runs the step that needs the most memory, on block 0, before anything is cached.

        Its prompt ends at the context's limit, its decodes make the largest copies of the cache,
        and every row is sampled in the costliest way.
        """
        sampling = Sampling(1.0, top_p=0.9, repetition_penalty=2, top_logprobs=MAX_TOP_LOGPROBS)

        def chunk(num_tokens: int, end: int) -> Chunk:
            sequence = Sequence(array("I", [0]) * end, 1, sampling, logprobs=[])
            return Chunk(sequence, end - num_tokens, sequence.tokens[:num_tokens], [0] * end, True)

        group_tokens = MAX_GROUP_TOKENS[self.cache.device.type]
        num_long = min(num_rows, max(1, group_tokens // max_model_len))
        chunks = [chunk(1, max_model_len if row < num_long else 1) for row in range(num_rows)]
        for first in range(0, token_budget, max_model_len):
            chunks.append(chunk(min(token_budget - first, max_model_len), max_model_len))
        allow_all = b"\xff" * (len(self._model.embedding) // 8 + 1)
        logits = self._forward(chunks, [1] * len(chunks))
        masks = dict.fromkeys(range(len(chunks)), allow_all)
        Sampler().sample(logits, [chunk.sequence for chunk in chunks], masks)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        """The new tokens of each chunk that yields any."""
        yielding = [chunk.sequence for chunk in chunks if chunk.yields_token]
        drafts = {chunk.sequence: draft_of(chunk) for chunk in chunks if chunk.yields_token}
        masks = {each: each.grammar.next_mask() for each in yielding if each.grammar}
        num_rows = [len(drafts[c.sequence]) + 1 if c.yields_token else 0 for c in chunks]
        logits = self._forward(chunks, num_rows)
        if not yielding:
            return []
        by_row = [each for each in yielding for _ in range(len(drafts[each]) + 1)]
        if late := _without_mask(masks, may_wait_long=len(masks) == len(chunks)):
            logits = logits[[row for row, each in enumerate(by_row) if each not in late]]
            by_row = [each for each in by_row if each not in late]
        ready = {row: masks[each].result() for row, each in enumerate(by_row) if each in masks}
        chosen = self._sampler.sample(logits, by_row, ready) if by_row else []
        for sequence, token in zip(by_row, chosen, strict=True):
            if sequence.grammar:
                sequence.grammar.advance(token)
        unread = iter(chosen)
        return [
            [] if each in late else accept(draft, list(islice(unread, len(draft) + 1)))
            for each, draft in drafts.items()
        ]

    def _forward(self, chunks: list[Chunk], num_rows: list[int]) -> Tensor:
        """The logits that follow the last `num_rows` tokens of each chunk."""
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        rows = [row for end, n in zip(ends, num_rows, strict=True) for row in range(end - n, end)]
        inputs = torch.tensor(tokens + positions + rows, device=self.cache.device)
        token_ids, position_ids, row_ids = inputs.split_with_sizes([len(tokens)] * 2 + [len(rows)])
        attention = self._attention(chunks, self.cache)
        return self._model.logits(token_ids, position_ids, attention, row_ids)


def _without_mask(masks: dict[Sequence, Future[bytes]], may_wait_long: bool) -> set[Sequence]:
    """The sequences that skip this step, because their masks are still being computed."""
    if not masks:
        return set()
    if may_wait_long:
        wait(masks.values(), timeout=0.1, return_when=FIRST_COMPLETED)
    wait(masks.values(), timeout=_MASK_WAIT_S)
    return {sequence for sequence, mask in masks.items() if not mask.done()}
