"""The real small model, and tiny ones of each family with random weights."""

import asyncio
from functools import cache

import pytest
import torch
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tokenlane.commands.engine import DEMO_MODEL

END_TOKEN = 2
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": 49152,
    "initializer_range": 0.2,  # so that the answer depends on the context, with clear margins
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
}
ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]


def real_model(device):
    """Its name. Machines with a GPU are often offline, so their tests skip without it."""
    is_cached = try_to_load_from_cache(DEMO_MODEL, "model.safetensors")
    if device == "cuda" and is_offline_mode() and not is_cached:
        pytest.skip(f"{DEMO_MODEL} has not been downloaded")
    return DEMO_MODEL


@cache
def real_tokenizer():
    return AutoTokenizer.from_pretrained(DEMO_MODEL)


def byte_tokenizer(**options):
    """It has a token for each byte, and loads far faster than the real one."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(names[:3])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **options)


def save_tiny(folder, family="llama", dtype=torch.bfloat16, tokenizer=None, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | changes))
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # as ones and zeros they would prove nothing
            parameter.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    (tokenizer or real_tokenizer()).save_pretrained(folder)
    return str(folder)


def save_tinier(folder, family="llama", **changes):
    """For a test that needs no real text."""
    return save_tiny(folder, family, **{"tokenizer": byte_tokenizer(), "vocab_size": 768} | changes)


def scripted(engine, text, tokenizer=None):
    """Makes each answer of the engine this text, and then the end."""
    tokens = [*(tokenizer or real_tokenizer()).encode(text, add_special_tokens=False), END_TOKEN]

    async def run_step(chunks):
        await asyncio.sleep(0)
        positions = [chunk.sequence.num_output_tokens for chunk in chunks if chunk.yields_token]
        return [[tokens[position % len(tokens)]] for position in positions]

    engine.run_step = run_step
