"""Picks the next tokens from a step's logits, for the whole batch at once.

The adjustments come in vLLM's order. No code here synchronises with the GPU per sequence.
"""

import numpy as np
import torch
from torch import Tensor

from backends.engine.sequence import Sequence, TokenLogprobs

# Finite, so that a grammar which allows nothing but the end still gets it.
_BANNED = -1e9
# A trained model nearly always puts most of the probability on fewer tokens than this.
_TOP_P_CANDIDATES = 1024


class Sampler:
    def __init__(self) -> None:
        self._history = _TokenHistory()

    def sample(
        self, logits: Tensor, sequences: list[Sequence], masks: dict[int, bytes]
    ) -> list[int]:
        """Picks a token for each row, and appends log-probabilities where they are wanted.

        `masks` has, for each constrained row, a bit for each token that its grammar allows.
        """
        if logits.dtype == torch.float16:  # an overflow must spoil one answer, not end the engine
            logits = logits.nan_to_num()
        logits = logits.float()
        reporting = [row for row, each in enumerate(sequences) if each.logprobs is not None]
        logprobs = logits[reporting].log_softmax(1) if reporting else None  # before any adjustment
        _add_biases(logits, sequences)
        self._penalise(logits, sequences)
        if masks:
            _constrain(logits, masks)
        tokens = logits.max(dim=1).indices
        if drawing := [row for row, each in enumerate(sequences) if not each.sampling.is_greedy]:
            tokens[drawing] = _draw(logits[drawing], [sequences[row] for row in drawing])
        if logprobs is not None:
            _report(logprobs, tokens[reporting], [sequences[row] for row in reporting])
        return tokens.tolist()

    def _penalise(self, logits: Tensor, sequences: list[Sequence]) -> None:
        rows = [row for row, each in enumerate(sequences) if each.sampling.has_penalties]
        if not rows:
            self._history.clear()
            return
        penalised = [sequences[row] for row in rows]
        is_seen, output_counts = self._history.update(penalised, logits)
        options = [
            (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
            for each in (sequence.sampling for sequence in penalised)
        ]
        repetition, presence, frequency = logits.new_tensor(options).T[:, :, None]
        values = logits[rows]
        values *= torch.where(values > 0, 1 / repetition, repetition).where(is_seen, 1)
        values.addcmul_(output_counts, -frequency).addcmul_(output_counts.sign(), -presence)
        logits[rows] = values


class _TokenHistory:
    """The tokens of the last step's penalised sequences, as tables of [sequence, token].

    The tables stay on the device, so a step uploads only the tokens that are new.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lengths: dict[Sequence, int] = {}
        self._tables: tuple[Tensor, ...] = ()

    def update(self, sequences: list[Sequence], logits: Tensor) -> tuple[Tensor, ...]:
        """Whether each token is in a sequence at all, and how often it is in the output."""
        if sequences != list(self._lengths):
            self._rearrange(sequences, logits)
        vocab_size = logits.shape[1]
        seen: list[int] = []
        generated: list[int] = []
        for row, (sequence, length) in enumerate(self._lengths.items()):
            places = [row * vocab_size + token for token in sequence.tokens[length:]]
            seen += places
            generated += places[max(0, sequence.num_prompt_tokens - length) :]
            self._lengths[sequence] = len(sequence.tokens)
        uploaded = torch.tensor(seen + generated, dtype=torch.int64, device=logits.device)
        is_seen, output_counts = (table.view(-1) for table in self._tables)
        is_seen.index_fill_(0, uploaded[: len(seen)], True)
        output_counts.index_add_(0, uploaded[len(seen) :], logits.new_ones(len(generated)))
        return self._tables

    def _rearrange(self, sequences: list[Sequence], logits: Tensor) -> None:
        shape = len(sequences), logits.shape[1]
        tables = logits.new_zeros(shape, dtype=torch.bool), logits.new_zeros(shape)
        old_rows = {sequence: row for row, sequence in enumerate(self._lengths)}
        if kept := {row: old_rows[each] for row, each in enumerate(sequences) if each in old_rows}:
            for new, old in zip(tables, self._tables, strict=True):
                new[list(kept)] = old[list(kept.values())]
        self._lengths = {sequence: self._lengths.get(sequence, 0) for sequence in sequences}
        self._tables = tables


def _add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    """Applies `logit_bias` and `min_tokens`."""
    places, values = [], []
    for row, sequence in enumerate(sequences):
        biases = sequence.sampling.logit_bias
        if sequence.num_output_tokens < sequence.sampling.min_tokens:
            biases += tuple((token, _BANNED) for token in sequence.end_tokens)
        for token, bias in biases:
            places.append(row * logits.shape[1] + token)
            values.append(bias)
    if places:
        indices = torch.tensor(places, device=logits.device)
        logits.view(-1).index_add_(0, indices, logits.new_tensor(values))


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
        limits = [sequences[row].sampling.top_k or _TOP_P_CANDIDATES for row in cut]
        uncut = weights[cut]
        least = _least_kept(uncut, top_k[cut].long(), top_p[cut], max(limits))
        weights[cut] = uncut.masked_fill_(uncut < least, 0)
    # In float64, so that rounding cannot give a share to a token whose weight is 0.
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - uniform))[:, 0]


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, num_candidates: int) -> Tensor:
    """The smallest weight in each row that `top_k` and then `top_p` keep.

    Only the largest weights are sorted. A row whose cut lies beyond them is sorted whole.
    """
    num_candidates = min(num_candidates, weights.shape[1])
    if weights.is_cpu:  # numpy is many times faster there
        largest = np.partition(weights.numpy(), -num_candidates)[:, -num_candidates:]
        ordered = torch.from_numpy(np.sort(largest)).flip(1)
    else:
        ordered = weights.topk(num_candidates).values
    cumulative = ordered.cumsum(1, dtype=torch.float64)
    total = cumulative.gather(1, top_k.clamp(max=num_candidates) - 1)
    if num_candidates == weights.shape[1]:
        return ordered.gather(1, torch.searchsorted(cumulative, total * top_p))
    total = total.where(top_k <= num_candidates, weights.sum(1, True, dtype=torch.float64))
    last_kept = torch.searchsorted(cumulative, total * top_p)
    least = ordered.gather(1, last_kept.clamp(max=num_candidates - 1))
    if len(beyond := (last_kept == num_candidates).nonzero()[:, 0]):
        least[beyond] = _least_kept(weights[beyond], top_k[beyond], top_p[beyond], weights.shape[1])
    return least


def _report(logprobs: Tensor, tokens: Tensor, sequences: list[Sequence]) -> None:
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    top = logprobs.topk(max(sequence.sampling.top_logprobs for sequence in sequences))
    rows = zip(sequences, chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    for sequence, logprob, top_tokens, top_values in rows:
        assert sequence.logprobs is not None
        likeliest = list(zip(top_tokens, top_values, strict=True))[: sequence.sampling.top_logprobs]
        sequence.logprobs.append(TokenLogprobs(logprob, likeliest))
