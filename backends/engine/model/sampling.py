"""Picks each sequence's next token from its logits."""

import torch
from torch import Tensor

from backends.engine.sequence import Sequence

# Below this, sampling is greedy in effect, and the division could overflow.
_MIN_TEMPERATURE = 1e-5


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    tokens = logits.max(dim=-1).indices
    for row, sequence in enumerate(sequences):
        if sequence.sampling.temperature >= _MIN_TEMPERATURE:
            tokens[row] = _draw(logits[row].float(), sequence)
    return tokens.tolist()


def _draw(logits: Tensor, sequence: Sequence) -> Tensor:
    """Uses one number of the sequence's own generator, so the batch cannot change the draw."""
    temperature, top_p, top_k = sequence.sampling
    candidates = None
    if top_k or top_p < 1:
        logits, candidates = logits.topk(min(top_k or len(logits), len(logits)))
    cumulative = (logits / temperature).softmax(dim=0).cumsum(dim=0)
    last_kept = torch.searchsorted(cumulative, cumulative[-1] * top_p)
    index = torch.searchsorted(cumulative, cumulative[last_kept] * (1 - sequence.rng.random()))
    return index if candidates is None else candidates[index]
