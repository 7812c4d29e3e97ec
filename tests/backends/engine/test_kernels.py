"""The GPU's attention against the plain one. On a CPU, Triton's interpreter runs the kernels."""

from array import array
from random import Random

import pytest
import torch

from backends.engine.model.attention import GatheringAttention
from backends.engine.model.paged import PagedAttention
from backends.engine.scheduler import Chunk
from tests.support.models import ON_GPU

NUM_BLOCKS = 400
# The numbers of query heads and key heads, their width, and the tokens in a block.
SHAPES = [(8, 2, 64, 64), (2, 2, 128, 16), (6, 2, 24, 5)]
# The error that each type may have, as a share of the output's size.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.02}


def steps(block_tokens, plans):
    """Each plan gives every sequence's number of new tokens. Their blocks are scattered."""
    rng = Random(0)
    free = rng.sample(range(NUM_BLOCKS), NUM_BLOCKS)
    tables, ends = [[] for _ in plans[0]], [0] * len(plans[0])
    for plan in plans:
        chunks = []
        for number, size in enumerate(plan):
            if size:
                start, ends[number] = ends[number], ends[number] + size
                while len(tables[number]) * block_tokens < ends[number]:
                    tables[number].append(free.pop())
                tokens = array("I", [0]) * size
                chunks.append(Chunk(None, start, tokens, tables[number].copy(), True))
        yield chunks


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", each, marks=ON_GPU) for each in TOLERANCES)],
    ids=str,
)
def test_prefills_and_decodes_attend_as_in_plain_torch(monkeypatch, shape, device, dtype):
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton compiles for the GPU")
        pytest.importorskip("triton", "3.7", reason="older interpreters fail with NumPy 2.4")
        # The interpreter takes milliseconds for each program.
        monkeypatch.setattr("backends.engine.model.paged._DECODE_PROGRAMS", 12)
    num_heads, num_kv_heads, width, block_tokens = shape
    plain_cache = torch.zeros(1, NUM_BLOCKS, block_tokens, 2 * num_kv_heads, width)
    # What no step has written must never be read.
    cache = torch.full_like(plain_cache, torch.nan, device=device, dtype=dtype)
    plans = [(70, 0, 0), (166, 1, 3), (1, 0, 0), (1, 1, 1), (3, 1, 1), (1, 20, 1), (9, 0, 1)]
    torch.manual_seed(0)

    def attend(attention, heads):
        attention.store(0, heads[:, num_heads:])
        return attention.attend(0, heads[:, :num_heads]).cpu()

    for chunks in steps(block_tokens, plans):
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        heads = torch.randn(num_tokens, num_heads + 2 * num_kv_heads, width)
        expected = attend(GatheringAttention(chunks, plain_cache), heads)
        attended = attend(PagedAttention(chunks, cache, num_heads), heads.to(cache))
        assert (attended - expected).norm() <= TOLERANCES[dtype] * expected.norm()
