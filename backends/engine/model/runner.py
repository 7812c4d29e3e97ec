"""One forward pass for each step."""

from array import array
from itertools import accumulate
from typing import Any

import torch

from backends.engine.model.attention import PagedStep
from backends.engine.model.sampling import sample
from backends.engine.scheduler import Chunk
from backends.engine.sequence import Sequence


class Runner:
    def __init__(self, model: Any, block_tokens: int) -> None:
        config, embedding = model.config, model.get_input_embeddings().weight
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        shape = (config.num_hidden_layers, 2, config.num_key_value_heads, 1, block_tokens, width)
        self._model = model
        self.cache = embedding.new_zeros(shape)
        self.block_bytes = self.cache.nbytes

    def allocate(self, num_blocks: int) -> None:
        """Zeroed, since a mask does not hide a NaN in padding."""
        shape = self.cache.shape
        self.cache = self.cache.new_zeros((*shape[:3], num_blocks, *shape[4:]))

    def rehearse(self, num_tokens: int, num_answers: int) -> None:
        """Runs a step of this size on block 0, before anything is cached."""
        sequence = Sequence(token := array("I", [0]), max_tokens=1)
        prefill = Chunk(sequence, 0, token * num_tokens, [0] * num_tokens, yields_token=True)
        self.run([*[Chunk(sequence, 0, token, [0], yields_token=True)] * num_answers, prefill])

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[int]:
        """A token for each chunk that yields one."""
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        inputs = torch.tensor([[tokens], [positions]], device=self.cache.device)
        hidden = self._model.model(
            input_ids=inputs[0],
            position_ids=inputs[1],
            use_cache=False,
            paged_step=PagedStep(chunks, self.cache),
        ).last_hidden_state[0]
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.yields_token]
        if not rows:
            return []
        logits = self._model.lm_head(hidden[rows])
        return sample(logits, [chunk.sequence for chunk in chunks if chunk.yields_token])
