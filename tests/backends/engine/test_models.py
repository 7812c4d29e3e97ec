"""The engine's greedy tokens against transformers' own `generate`."""

import dataclasses
import json
from array import array
from random import Random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.engine import speculation
from backends.engine.api.requests import GenerateRequest
from backends.engine.blocks import BlockManager
from backends.engine.engine import EngineError
from backends.engine.model import attention, causal, runner
from backends.engine.model.linear import fits_float16
from backends.engine.model.loading import load_engine
from backends.engine.model.transformer import Transformer
from backends.engine.scheduler import BatchScheduler
from backends.engine.sequence import Sampling, Sequence
from backends.engine.settings import EngineSettings
from tests.support.models import (
    DEVICES,
    ON_GPU,
    byte_tokenizer,
    real_model,
    real_tokenizer,
    save_tinier,
    save_tiny,
)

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
    if name == "real":
        source, prompts = real_model(device), [real_tokenizer().encode(text) for text in TEXTS]
    else:
        folder = tmp_path_factory.mktemp(name)
        source = save_tiny(folder, tokenizer=byte_tokenizer(), **TINY_MODELS[name])
        prompts = [Random(size).choices(range(49152), k=size) for size in (38, 6, 15)]
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    outputs = [reference.generate(torch.tensor([p], device=device), **options) for p in prompts]
    settings = EngineSettings(source, device=device, dtype="float32", block_tokens=4, cache_mb=32)
    return SimpleNamespace(
        engine=load_engine(settings),
        prompts=prompts,
        expected=[output.sequences[0].tolist() for output in outputs],
        logprobs=torch.cat(outputs[0].logits).log_softmax(1).cpu(),
    )


def fresh(num_blocks=100, token_budget=256):
    return BatchScheduler(BlockManager(num_blocks, block_tokens=4), token_budget, max_running=8)


async def generate(engine, scheduler, prompts, max_tokens=NUM_TOKENS, **options):
    """Each joins one step after the last, so prefills share steps with decodes."""
    sequences = [Sequence(array("I", prompt), max_tokens, **options) for prompt in prompts]
    arriving, engine = list(sequences), dataclasses.replace(engine, scheduler=scheduler)
    while not all(sequence.finish_reason for sequence in sequences):
        if arriving:
            scheduler.add(arriving.pop(0))
        await engine.step()
    return [sequence.tokens.tolist() for sequence in sequences]


async def test_alone_with_the_same_log_probabilities(model):
    logprobs, options = [], {"sampling": Sampling(top_logprobs=5)}
    [tokens] = await generate(
        model.engine, fresh(), model.prompts[:1], logprobs=logprobs, **options
    )
    assert tokens == model.expected[0]
    for ours, theirs in zip(logprobs, model.logprobs, strict=True):
        values, top_tokens = theirs.topk(5)
        assert [token for token, _ in ours.top] == top_tokens.tolist()
        assert [value for _, value in ours.top] == pytest.approx(values.tolist(), abs=2e-4)
        assert ours.chosen == ours.top[0][1]


async def test_with_speculation_however_good_the_guesses(model, monkeypatch):
    def look_up(tokens):
        """The true continuation, with every fifth token wrong."""
        [whole] = [each for each in model.expected if each[: len(tokens)] == tokens.tolist()]
        return array("I", [t if at % 5 else 7 for at, t in enumerate(whole)][len(tokens) :])

    async def run_step(chunks):
        outputs.extend(tokens := await model.engine.run_step(chunks))
        return tokens

    monkeypatch.setattr(speculation, "look_up", look_up)
    engine = dataclasses.replace(model.engine, speculative_tokens=6, run_step=run_step)
    scheduler, outputs = fresh(), []
    assert await generate(engine, scheduler, model.prompts) == model.expected
    assert max(map(len, outputs)) == 5 and scheduler.blocks.num_free == 100
    # What it cached of the answer holds no wrong guess.
    [again] = await generate(model.engine, scheduler, [model.expected[0][:-2]], max_tokens=2)
    assert again == model.expected[0] and scheduler.totals.cached_tokens > len(model.prompts[0])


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


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], [5, 6, 7, 8]),
        ([1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6, 1, 2, 3, 4], [6, 1, 2, 3]),
        ([1, 2, 3, 5, 0, 1, 2, 3], []),
        ([1], []),
    ],
)
def test_a_guess_is_what_followed_the_latest_match(tokens, draft):
    assert speculation.look_up(array("I", tokens)).tolist() == draft


@pytest.mark.parametrize("device", DEVICES)
async def test_long_prompts(tmp_path, device):
    folder = save_tinier(tmp_path, attention_bias=True, mlp_bias=True)
    prompts = [list(range(100, 400)), list(range(500, 750)), [9, 8, 7]]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [reference.generate(torch.tensor([p]), **options)[0].tolist() for p in prompts]
    settings = EngineSettings(folder, device=device, dtype="float32", token_budget=280, cache_mb=1)
    engine = load_engine(settings)
    assert await generate(engine, engine.scheduler, prompts) == expected


@pytest.mark.parametrize(("num_tokens", "context_tokens"), [(2, 2), (3, 90), (64, 65), (150, 170)])
def test_a_cpu_attends_to_a_chunk_as_a_gpu_does(num_tokens, context_tokens):
    torch.manual_seed(0)
    given = torch.randn(num_tokens, 2, 3, 8), *torch.randn(2, 1, 2, context_tokens, 8)
    torch.testing.assert_close(causal.causal_on_cpu(*given), causal.causal_anywhere(*given))


def test_the_rehearsal_is_as_large_as_any_step(tmp_path):
    steps = []

    class Watched(attention.GatheringAttention):
        def __init__(self, chunks, cache):
            steps.append([(len(chunk.tokens), chunk.end) for chunk in chunks])
            super().__init__(chunks, cache)

    model = Transformer(AutoModelForCausalLM.from_pretrained(save_tinier(tmp_path)))
    runner.Runner(model, 16, Watched).profile_run(token_budget=600, num_rows=3, max_model_len=500)
    assert steps == [[(1, 500), (1, 500), (1, 1), (500, 500), (100, 500)]]


def test_the_models_sampling_defaults_are_read(tmp_path):
    save_tinier(tmp_path)
    chosen = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(chosen | {"do_sample": True}))
    defaults = load_engine(EngineSettings(str(tmp_path), cache_mb=1)).default_sampling
    assert defaults == Sampling(**chosen)
    request = GenerateRequest(prompt="a", top_k=-1, top_p=0.5)
    assert request.sampling(defaults, 9) == Sampling(0.6, 0.5, 0, repetition_penalty=1.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", DEVICES)
async def test_16_bits_give_the_obvious_answer(device, dtype):
    engine = load_engine(
        EngineSettings(real_model(device), device=device, dtype=dtype, cache_mb=32)
    )
    prompt = real_tokenizer().encode("The capital of France is")
    [tokens] = await generate(engine, engine.scheduler, [prompt], max_tokens=1)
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
        load_engine(EngineSettings(save_tinier(tmp_path, **changes), **settings))


def test_a_sliding_window_is_fine_in_a_context_no_longer_than_it(tmp_path):
    folder = save_tinier(tmp_path, "mistral", sliding_window=64)
    assert load_engine(EngineSettings(folder, max_model_len=64, cache_mb=1)).max_model_len == 64


def test_a_folder_without_a_whole_model_is_refused(tmp_path):
    with pytest.raises(EngineError, match="cannot be loaded"):
        load_engine(EngineSettings(str(tmp_path)))
    save_tinier(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('_layers": 2', '_layers": 3'))
    with pytest.raises(EngineError, match="lacks 9 weights"):
        load_engine(EngineSettings(str(tmp_path)))


def test_weights_that_need_32_bits_keep_them():
    assert not fits_float16(torch.tensor([[1.0, 0.1]]))
    assert not fits_float16(torch.tensor([[2.0**17]]))
