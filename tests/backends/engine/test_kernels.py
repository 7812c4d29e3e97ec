"""The GPU's forward pass against the plain one. On a CPU, Triton's interpreter runs the kernels."""

from array import array
from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.engine.model.gpu.transformer import KernelTransformer
from backends.engine.model.torch_transformer import TorchTransformer
from backends.engine.model.transformer import Transformer
from backends.engine.scheduler import Chunk
from tests.support.models import ON_GPU, save_tinier

NUM_BLOCKS = 400
MODELS = {
    "biases": ({"attention_bias": True, "mlp_bias": True}, 64),
    "head_norms": ({"family": "qwen3", "head_dim": 128}, 16),
    "odd_sizes": ({"hidden_size": 144, "num_attention_heads": 6, "vocab_size": 777}, 5),
}
INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU")
# The error that each type may have, as a share of the logits' size.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.12}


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
                tokens = array("I", rng.choices(range(768), k=size))
                chunks.append(Chunk(None, start, tokens, tables[number].copy(), True))
        yield chunks


def pair(folder, block_tokens, device, dtype):
    """The kernels' model, and the plain one in float32 on a CPU."""
    models = [
        kind(AutoModelForCausalLM.from_pretrained(folder, dtype=d).to(on), block_tokens)
        for kind, on, d in (
            (KernelTransformer, device, dtype),
            (TorchTransformer, "cpu", torch.float32),
        )
    ]
    for model in models:  # a CPU can capture no graphs
        (Transformer if model.cache.is_cpu else KernelTransformer).allocate(model, NUM_BLOCKS, 8)
    models[0].cache.fill_(torch.nan)  # what no step has written must never be read
    return models


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=INTERPRETED),
        *(pytest.param("cuda", dtype, marks=ON_GPU) for dtype in TOLERANCES),
    ],
    ids=str,
)
@torch.inference_mode()
def test_prefills_decodes_and_drafts_give_the_plain_logits(
    tmp_path, monkeypatch, name, device, dtype
):
    if device == "cpu":  # the interpreter takes milliseconds for each program
        monkeypatch.setattr("backends.engine.model.gpu.attention._DECODE_PROGRAMS", 6)
    changes, block_tokens = MODELS[name]
    ours, plain = pair(save_tinier(tmp_path, **changes), block_tokens, device, dtype)
    plans = [(70, 0, 0), (66, 1, 3), (1, 0, 0), (1, 1, 1), (3, 1, 1), (1, 20, 1), (9, 0, 1)]
    for number, chunks in enumerate(steps(block_tokens, plans)):
        num_rows = [min(len(chunk.tokens), 3) if number else 0 for chunk in chunks]
        logits, expected = ours.logits(chunks, num_rows), plain.logits(chunks, num_rows)
        assert logits.shape == expected.shape
        assert (logits.cpu() - expected).norm() <= TOLERANCES[dtype] * expected.norm()
    # Keys lie as the plain model's do, and padding has written nothing.
    is_written = ~ours.cache.isnan().cpu()
    assert torch.equal(is_written.any(-1), plain.cache.any(-1))
    error = ours.cache.cpu().nan_to_num() - plain.cache
    assert error.norm() <= TOLERANCES[dtype] * plain.cache.norm()
