"""Copies keys and values out of the paged cache and into it."""

import asyncio
import json
from concurrent.futures import Executor
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

# Raise it when the order of a token's cached values changes.
_LAYOUT = 2
_SAMPLES_PER_WEIGHT = 4096
_NOT_OF_THE_MODEL = {"_name_or_path", "transformers_version", "dtype"}


class TensorStore:
    """Copies the KV of single tokens, since the rest of a block may hold another request's."""

    def __init__(self, cache: Tensor, model_digest: str, step_thread: Executor) -> None:
        """`cache` is [layer, block, token in block, head, feature]."""
        self._by_slot = cache.flatten(1, 2)
        self._block_tokens = cache.shape[2]
        self._step_thread = step_thread
        self.format = (
            f"layout {_LAYOUT} of model {model_digest} in {cache.dtype}, "
            f"blocks of {self._block_tokens}"
        )
        self.bytes_per_token = self._by_slot[:, 0].nbytes

    async def read(self, blocks: list[int], positions: range) -> bytes:
        # Not on the step thread, where it would wait for the next prompt's prefill. On a GPU,
        # both threads use the default stream, which keeps their work in order.
        return await asyncio.to_thread(self._read, blocks, positions)

    async def write(self, blocks: list[int], positions: range, data: bytes) -> None:
        # Between steps: the one under way may still write these blocks for a client that left.
        await asyncio.wrap_future(self._step_thread.submit(self._write, blocks, positions, data))

    def _read(self, blocks: list[int], positions: range) -> bytes:
        return _as_bytes(self._by_slot.index_select(1, self._slots(blocks, positions)))

    def _write(self, blocks: list[int], positions: range, data: bytes) -> None:
        cache = self._by_slot
        values = torch.frombuffer(bytearray(data), dtype=cache.dtype).to(cache.device)
        shape = (cache.shape[0], len(positions), *cache.shape[2:])
        cache.index_copy_(1, self._slots(blocks, positions), values.view(shape))

    def _slots(self, blocks: list[int], positions: range) -> Tensor:
        size = self._block_tokens
        slots = [blocks[at // size] * size + at % size for at in positions]
        return torch.tensor(slots, device=self._by_slot.device)


def model_digest(model: Any) -> str:
    """A hash of the config and a sample of every weight, which tells a fine-tune from its base."""
    config = {k: v for k, v in model.config.to_dict().items() if k not in _NOT_OF_THE_MODEL}
    digest = blake2b(json.dumps(config, sort_keys=True, default=str).encode(), digest_size=8)
    for weight in model.parameters():
        stride = weight.numel() // _SAMPLES_PER_WEIGHT | 1  # odd, to visit every column
        digest.update(_as_bytes(weight.detach().flatten()[::stride]))
    return digest.hexdigest()


def _as_bytes(values: Tensor) -> bytes:
    return values.contiguous().cpu().view(torch.uint8).numpy().tobytes()
