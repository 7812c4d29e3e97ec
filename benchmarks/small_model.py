"""Saves a Llama of 18M parameters with random weights, for benchmarks on real CPU engines.

Its answers are nonsense, but an engine computes them as it does any other, and ten times as fast.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tokenlane.commands.engine import DEMO_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    config = AutoConfig.from_pretrained(
        DEMO_MODEL,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=16_384,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEMO_MODEL).save_pretrained(folder)


if __name__ == "__main__":
    main()
