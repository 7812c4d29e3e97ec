"""Saves a Llama with random weights and a made-up vocabulary, without using the network.

Its answers are nonsense, but an engine computes them as it does any other.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tokenlane.lab.jobs import WORDS

SHAPES: dict[str, dict[str, Any]] = {
    "18m": {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 49_152,
        "max_position_embeddings": 16_384,
    },
    # The sizes of Llama 3.2 1B.
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
    },
}
_CHAT_TEMPLATE = "{% for m in messages %} {{ m.role }}{{ m.content }}</s>{% endfor %} assistant"
_SPACE = "Ġ"  # as a byte-level vocabulary spells it


def save_random_model(folder: Path, shape: str, device: str = "cpu") -> None:
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **SHAPES[shape])
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # Each word of the lab's prompts is one token, and each token is one word of an answer.
    words = ["system", "user", "assistant", *WORDS.split()]
    names = ["<unk>", "<s>", "</s>", *(_SPACE + word for word in words)]
    names += [f"{_SPACE}w{token}" for token in range(len(names), config.vocab_size)]
    backend = Tokenizer(models.WordLevel({name: at for at, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="18m")
    options = parser.parse_args()
    save_random_model(options.folder, options.shape)


if __name__ == "__main__":
    main()
