"""Picking tokens from logits."""

from array import array
from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends.engine.model.sampling import Sampler
from backends.engine.sequence import Sampling, Sequence
from tests.support.models import DEVICES

VOCAB_SIZE = 8


def sample(logits, sequences, masks):
    return Sampler().sample(logits, sequences, masks)


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=0.5), [0.029, 0.725, 0.065, 0.181]),
        (Sampling(temperature=1, top_k=2), [0, 0.667, 0, 0.333]),
        (Sampling(temperature=1, top_p=0.8), [0, 0.556, 0.167, 0.278]),
        (Sampling(temperature=1, top_p=0.6, top_k=2), [0, 1, 0, 0]),
        (Sampling(temperature=1, min_p=0.4), [0, 0.667, 0, 0.333]),
        (Sampling(temperature=1, top_k=9), [0.1, 0.5, 0.15, 0.25]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(sampling, shares):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().repeat(2000, 1)
    counts = Counter(sample(logits, [Sequence(array("I"), 1, sampling, Random(0))] * 2000, {}))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert {token for token in range(4) if shares[token]} == set(counts)


def answering(sampling, prompt=(), answer=(), seed=0):
    sequence = Sequence(array("I", prompt), 99, sampling, Random(seed), frozenset({0}))
    sequence.tokens.extend(answer)
    return sequence


@pytest.mark.parametrize(
    ("sampling", "prompt", "answer", "expected"),
    [
        (Sampling(presence_penalty=1.5), [0], [], 0),
        (Sampling(presence_penalty=1.5), [], [0], 1),
        (Sampling(presence_penalty=0.6), [], [0, 0], 0),
        (Sampling(frequency_penalty=0.6), [], [0], 0),
        (Sampling(frequency_penalty=0.6), [], [0, 0], 1),
        (Sampling(frequency_penalty=-2), [], [2, 2, 2], 2),
        (Sampling(repetition_penalty=1.4), [0, 0], [0], 0),
        (Sampling(repetition_penalty=1.6), [0], [], 1),
        (Sampling(repetition_penalty=2, logit_bias=((0, -9), (1, -9))), [2], [], 3),
        (Sampling(logit_bias=((3, 5.0),)), [], [], 3),
        (Sampling(min_tokens=2), [], [1], 1),
        (Sampling(min_tokens=2), [], [1, 1], 0),
    ],
)
def test_penalties_and_biases_move_the_greedy_token(sampling, prompt, answer, expected):
    logits = torch.tensor([3.0, 2.0, -1.0, -1.5]).repeat(2, 1)
    sequences = [answering(Sampling()), answering(sampling, prompt, answer)]
    assert sample(logits, sequences, {}) == [0, expected]


_samplings = st.builds(
    lambda **options: Sampling(**options),
    temperature=st.sampled_from([0, 1e-5, 0.7, 2]),
    top_p=st.sampled_from([1e-9, 0.5, 1]),
    top_k=st.integers(0, 3),
    min_p=st.sampled_from([0, 0.2, 1]),
    frequency_penalty=st.sampled_from([0, 2]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    min_tokens=st.sampled_from([0, 9]),
)


def test_logits_that_overflowed_still_give_tokens():
    logits = torch.tensor([[torch.inf, torch.nan, 0], [torch.nan] * 3], dtype=torch.float16)
    assert max(sample(logits, [answering(Sampling(1, top_p=0.5))] * 2, {})) < 3


@given(st.lists(st.tuples(_samplings, st.integers(1, 255)), min_size=1, max_size=5))
def test_a_row_gets_the_same_allowed_token_in_any_batch(rows):
    logits = torch.randn(len(rows), VOCAB_SIZE, generator=torch.Generator().manual_seed(0))

    def tokens_of(numbers):
        sequences = [answering(rows[n][0], [1], [2, 3], seed=n) for n in numbers]
        masks = {row: bytes([rows[n][1]]) for row, n in enumerate(numbers)}
        return sample(logits[numbers], sequences, masks)

    together = tokens_of(list(range(len(rows))))
    assert together == [tokens_of([number])[0] for number in range(len(rows))]
    assert all(mask >> token & 1 for token, (_, mask) in zip(together, rows, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_penalties_follow_sequences_that_join_leave_and_return(device):
    rng, sampler, vocab_size = Random(0), Sampler(), 40
    sequences = [
        answering(
            Sampling(
                repetition_penalty=rng.choice([0.8, 1, 1.5]),
                presence_penalty=rng.choice([0, 0.7]),
                frequency_penalty=rng.choice([0, 0.3]),
            ),
            rng.choices(range(vocab_size), k=9),
        )
        for _ in range(8)
    ]

    def penalised(sequence, token, logit):
        sampling, times = sequence.sampling, sequence.tokens[9:].count(token)
        if token in sequence.tokens:
            logit *= sampling.repetition_penalty ** (-1 if logit > 0 else 1)
        return logit - sampling.presence_penalty * (times > 0) - sampling.frequency_penalty * times

    batch = sequences
    for _ in range(100):
        if rng.random() < 0.4:
            batch = rng.sample(sequences, rng.randint(1, 8))
        logits = [[rng.gauss(0, 2) for _ in range(vocab_size)] for _ in batch]
        tokens = sampler.sample(torch.tensor(logits, device=device), batch, {})
        for sequence, row, token in zip(batch, logits, tokens, strict=True):
            scores = [penalised(sequence, *each) for each in enumerate(row)]
            assert scores[token] == max(scores)
            sequence.tokens.append(token)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cut_among_few_tokens_or_many_is_where_a_full_sort_puts_it(device):
    rng, vocab_size = Random(0), 5000
    samplings = [
        Sampling(rng.choice([0.2, 1, 2]), rng.choice([0.3, 0.9, 1]), rng.choice([0, 5, 1500]))
        for _ in range(60)
    ]
    logits = torch.randn(60, vocab_size, generator=torch.Generator().manual_seed(0))
    expected = []
    for seed, (row, sampling) in enumerate(zip(logits.double(), samplings, strict=True)):
        values, order = (row / sampling.temperature).topk(sampling.top_k or vocab_size)
        shares = values.softmax(0)
        kept = order[shares.cumsum(0) - shares < sampling.top_p].sort().values
        cumulative = (row[kept] / sampling.temperature).softmax(0).cumsum(0)
        expected.append(kept[(cumulative < 1 - Random(seed).random()).sum()].item())

    def tokens_of(rows):
        sequences = [answering(samplings[row], seed=row) for row in rows]
        return sample(logits[rows].to(device), sequences, {})

    assert tokens_of(list(range(60))) == expected
    assert [tokens_of([row])[0] for row in range(60)] == expected
