"""The engine's greedy tokens against transformers' own `generate`."""

import dataclasses
from array import array
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.engine.blocks import BlockManager
from backends.engine.engine import EngineError
from backends.engine.model.linear import fits_float16
from backends.engine.model.loading import load_engine
from backends.engine.model.sampling import sample
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sampling, Sequence
from backends.engine.settings import EngineSettings
from tests.support.models import real_tokenizer, save_tiny
from tokenlane.commands.engine import DEMO_MODEL

NUM_TOKENS = 14
TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote down the "
    "name of every ship that passed. One night in November, during the worst storm in years, he",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain than it does at sea level, because",
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY_MODELS = {
    "llama": {"family": "llama", "rope_parameters": LLAMA3_ROPE, "dtype": torch.float32},
    "mistral": {"family": "mistral", "sliding_window": 512},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "head_dim": 32},
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
ON_GPU = [pytest.mark.gpu, needs_gpu]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, device), id=f"{name}-{device}", marks=marks)
        for device, marks in (("cpu", []), ("cuda", ON_GPU))
        for name in ("real", *TINY_MODELS)
    ],
)
def model(request, tmp_path_factory):
    name, device = request.param
    folder = tmp_path_factory.mktemp(name)
    source = DEMO_MODEL if name == "real" else save_tiny(folder, **TINY_MODELS[name])
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    prompts = [real_tokenizer().encode(text) for text in TEXTS]
    options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [
        reference.generate(torch.tensor([prompt], device=device), **options)[0].tolist()
        for prompt in prompts
    ]
    settings = EngineSettings(source, device=device, dtype="float32", block_tokens=4, cache_mb=32)
    return SimpleNamespace(engine=load_engine(settings), prompts=prompts, expected=expected)


def fresh(num_blocks=100, token_budget=256):
    return Scheduler(BlockManager(num_blocks, block_tokens=4), token_budget, max_running=8)


async def generate(engine, scheduler, prompts):
    """Each joins one step after the last, so prefills share steps with decodes."""
    sequences = [Sequence(array("I", prompt), NUM_TOKENS) for prompt in prompts]
    arriving, engine = list(sequences), dataclasses.replace(engine, scheduler=scheduler)
    while not all(sequence.finish_reason for sequence in sequences):
        if arriving:
            scheduler.add(arriving.pop(0))
        await engine.step()
    return [sequence.tokens.tolist() for sequence in sequences]


async def test_alone(model):
    assert await generate(model.engine, fresh(), model.prompts[:1]) == model.expected[:1]


async def test_in_a_mixed_batch(model):
    assert await generate(model.engine, fresh(), model.prompts) == model.expected


async def test_chunked(model):
    assert await generate(model.engine, fresh(token_budget=7), model.prompts) == model.expected


async def test_from_a_warm_prefix(model):
    scheduler, prompt = fresh(), model.prompts[0]
    await generate(model.engine, scheduler, [[*prompt[:21], 5, 6, 7]])
    assert await generate(model.engine, scheduler, [prompt]) == model.expected[:1]
    assert scheduler.totals.cached_tokens == 20


async def test_after_preemption(model):
    scheduler = fresh(num_blocks=sum(map(len, model.prompts)) // 4 + 4)
    assert await generate(model.engine, scheduler, model.prompts) == model.expected
    assert scheduler.totals.preemptions > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
async def test_bfloat16_gives_the_obvious_answer(device):
    engine = load_engine(EngineSettings(DEMO_MODEL, device=device, dtype="bfloat16"))
    prompt = real_tokenizer().encode("The capital of France is")
    [tokens] = await generate(engine, engine.scheduler, [prompt])
    assert real_tokenizer().decode(tokens[len(prompt)]) == " Paris"


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"family": "mistral", "sliding_window": 64}, {}, "window of 64 .* --max-model-len 64"),
        (
            {"family": "qwen2", "use_sliding_window": True, "sliding_window": 64}
            | {"max_window_layers": 1},
            {},
            "window of 64",
        ),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "`dynamic` rotary"),
        ({"family": "gemma"}, {}, "a gemma model, not one of llama"),
        ({}, {"max_model_len": 513}, "over its 512 positions"),
        ({}, {"max_model_len": 512, "cache_mb": 0.1}, "raise --cache-mb"),
    ],
)
def test_what_cannot_be_served_correctly_is_refused(tmp_path, changes, settings, reason):
    with pytest.raises(EngineError, match=reason):
        load_engine(EngineSettings(save_tiny(tmp_path, **changes), **settings))


def test_a_sliding_window_is_fine_in_a_context_no_longer_than_it(tmp_path):
    folder = save_tiny(tmp_path, "mistral", sliding_window=64)
    assert load_engine(EngineSettings(folder, max_model_len=64, cache_mb=1)).max_model_len == 64


def test_a_folder_without_a_whole_model_is_refused(tmp_path):
    with pytest.raises(EngineError, match="cannot be loaded"):
        load_engine(EngineSettings(str(tmp_path)))
    save_tiny(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('_layers": 2', '_layers": 3'))
    with pytest.raises(EngineError, match="lacks 9 weights"):
        load_engine(EngineSettings(str(tmp_path)))


def test_weights_that_need_32_bits_keep_them():
    assert not fits_float16(torch.tensor([[1.0, 0.1]]))
    assert not fits_float16(torch.tensor([[2.0**17]]))


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=0.5), [0.029, 0.725, 0.065, 0.181]),
        (Sampling(temperature=1, top_k=2), [0, 0.667, 0, 0.333]),
        (Sampling(temperature=1, top_p=0.8), [0, 0.556, 0.167, 0.278]),
        (Sampling(temperature=1, top_p=0.6, top_k=2), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(sampling, shares):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().repeat(2000, 1)
    counts = Counter(sample(logits, [Sequence(array("I"), 1, sampling, Random(0))] * 2000, {}))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert {token for token in range(4) if shares[token]} == set(counts)
