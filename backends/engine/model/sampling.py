"""Picks the next tokens from a step's logits, for the whole batch at once.

The adjustments come in vLLM's order. No code here synchronises with the GPU per sequence.
"""

from collections.abc import Sequence as Rows

import numpy as np
import torch
from torch import Tensor

from backends.engine.sequence import Sequence, TokenLogprobs

# Finite, so that a grammar which allows nothing but the end still gets it.
_BANNED = -1e9


def sample(logits: Tensor, sequences: list[Sequence], masks: dict[int, bytes]) -> list[int]:
    """Picks a token for each row, and appends log-probabilities to the sequences that want them.

    `masks` has, for each constrained row, a bit for each token that its grammar allows.
    """
    if logits.dtype == torch.float16:  # an overflow must spoil one answer, not end the engine
        logits = logits.nan_to_num()
    logits = logits.float()
    reporting = [row for row, each in enumerate(sequences) if each.logprobs is not None]
    logprobs = logits[reporting].log_softmax(1) if reporting else None  # before any adjustment
    _adjust(logits, sequences)
    if masks:
        _constrain(logits, masks)
    tokens = logits.max(dim=1).indices
    if drawing := [row for row, each in enumerate(sequences) if not each.sampling.is_greedy]:
        tokens[drawing] = _draw(logits[drawing], [sequences[row] for row in drawing])
    if logprobs is not None:
        _report(logprobs, tokens[reporting], [sequences[row] for row in reporting])
    return tokens.tolist()


def _adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    """Applies `logit_bias`, `min_tokens` and the three penalties."""
    biases, repetitions, counts = _Entries(logits), _Entries(logits), _Entries(logits)
    for row, sequence in enumerate(sequences):
        sampling = sequence.sampling
        if sampling.logit_bias:
            biases.add(row, *zip(*sampling.logit_bias, strict=True))
        if sequence.num_output_tokens < sampling.min_tokens:
            biases.add(row, list(sequence.end_tokens), _BANNED)
        if sampling.repetition_penalty != 1:
            repetitions.add(row, sequence.tokens, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            generated, times = np.unique(
                sequence.tokens[sequence.num_prompt_tokens :], return_counts=True
            )
            counts.add(
                row, generated, -sampling.presence_penalty - sampling.frequency_penalty * times
            )
    flat = logits.view(-1)
    if biases:
        flat.index_add_(0, *biases.tensors())
    if repetitions:
        places, penalty = repetitions.tensors()
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if counts:
        flat.index_add_(0, *counts.tensors())


class _Entries:
    """Values for some of the logits, gathered on the host so that they move in one piece."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._places: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, row: int, tokens: Rows[int] | np.ndarray, values: object) -> None:
        self._places.append(np.array(tokens, np.int64) + row * self._logits.shape[1])
        self._values.append(np.broadcast_to(np.array(values, np.float32), len(tokens)))

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The places in the flattened logits, and their values."""
        places, values = (
            torch.from_numpy(np.concatenate(parts)).to(self._logits.device)
            for parts in (self._places, self._values)
        )
        return places, values


def _constrain(logits: Tensor, masks: dict[int, bytes]) -> None:
    packed = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
    is_allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
    rows = list(masks)
    logits[rows] = logits[rows].where(torch.from_numpy(is_allowed).to(logits.device) > 0, -np.inf)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Draws a token for each row from its own generator, so the batch cannot change the draw."""
    vocab_size = logits.shape[1]
    options = [
        (s.temperature, s.min_p, min(s.top_k or vocab_size, vocab_size), s.top_p, each.rng.random())
        for each in sequences
        for s in [each.sampling]
    ]
    columns = torch.tensor(options, dtype=torch.float64, device=logits.device).T[:, :, None]
    temperature, min_p, top_k, top_p, uniform = columns.contiguous()
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature.float()).exp_()
    weights.masked_fill_(weights < min_p.float(), 0)
    if cut := [row for row, s in enumerate(sequences) if s.sampling.top_k or s.sampling.top_p < 1]:
        weights[cut] = _keep_top(weights[cut], top_k[cut].long(), top_p[cut])
    # In float64, so that rounding cannot give a share to a token whose weight is 0.
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - uniform))[:, 0]


def _keep_top(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    if weights.is_cpu:  # numpy sorts many times faster there
        ordered = torch.from_numpy(np.sort(weights.numpy())).flip(1)
    else:
        ordered = weights.sort(descending=True).values
    cumulative = ordered.cumsum(1, dtype=torch.float64)
    last_kept = torch.searchsorted(cumulative, cumulative.gather(1, top_k - 1) * top_p)
    return weights.masked_fill_(weights < ordered.gather(1, last_kept), 0)


def _report(logprobs: Tensor, tokens: Tensor, sequences: list[Sequence]) -> None:
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    top = logprobs.topk(max(sequence.sampling.top_logprobs for sequence in sequences))
    rows = zip(sequences, chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    for sequence, logprob, top_tokens, top_values in rows:
        assert sequence.logprobs is not None
        likeliest = list(zip(top_tokens, top_values, strict=True))[: sequence.sampling.top_logprobs]
        sequence.logprobs.append(TokenLogprobs(logprob, likeliest))
