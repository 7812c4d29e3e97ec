"""The real small model, and tiny ones of each family with random weights."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tokenlane.commands.engine import DEMO_MODEL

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
    "eos_token_id": 2,
}


@cache
def real_tokenizer():
    return AutoTokenizer.from_pretrained(DEMO_MODEL)


def save_tiny(folder, family="llama", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | changes))
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # as ones and zeros they would prove nothing
            parameter.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    real_tokenizer().save_pretrained(folder)
    return str(folder)
