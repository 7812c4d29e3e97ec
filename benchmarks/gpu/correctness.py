"""Checks an engine's greedy output against transformers, and runs the tests that need a GPU."""

import asyncio
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu.completions import complete, random_prompts
from benchmarks.gpu.plan import Plan

_OUTPUT_TOKENS = 24
_TESTS = Path(__file__).parents[2] / "tests/backends/engine"
# Only these are collected, since the others import SDKs that an offline machine may lack.
_TEST_FILES = "test_kernels.py", "test_models.py", "test_sampling.py", "test_transfer.py"


async def check_greedy(plan: Plan, model: str, url: str) -> dict[str, object]:
    """Has transformers score the engine's answers in float32.

    In 16 bits, two right programs can break a near tie differently. So the engine passes if it
    strays no more than twice as far as transformers itself does in the engine's type.
    """
    load = AutoModelForCausalLM.from_pretrained
    exact, rounded = (load(model, dtype=each).to(plan.device) for each in ("float32", plan.dtype))
    lengths = [5, 100, 700, min(5000, sum(plan.prefill_tokens))]
    prompts = random_prompts(Random(0), lengths * 2, exact.config.vocab_size)
    batches = [[prompt] for prompt in prompts[: len(lengths)]] + [prompts[len(lengths) :]]
    fields = {"logprobs": 0, "return_token_ids": True}
    choices = [c for each in batches for c in await complete(url, each, _OUTPUT_TOKENS, **fields)]
    answers = [choice["token_ids"] for choice in choices]
    expected, theirs = (_logprobs(each, prompts, answers) for each in (exact, rounded))
    tokens = torch.tensor(answers).view(-1, 1)
    ours = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices]).view(-1, 1)
    right = expected.gather(1, tokens)
    error = float((ours - right).abs().max())
    their_error = float((theirs.gather(1, tokens) - right).abs().max())
    shortfalls = expected.amax(1, keepdim=True) - right
    allowed = max(2 * their_error, 2e-4)
    return {
        "tokens": len(tokens),
        "same_as_float32": int((shortfalls == 0).sum()),
        "transformers_same_as_float32": int((theirs.argmax(1) == expected.argmax(1)).sum()),
        "logprob_error": error,
        "transformers_logprob_error": their_error,
        "passed": max(error, float(shortfalls.max())) <= allowed,
    }


@torch.inference_mode()
def _logprobs(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> Tensor:
    """The model's log-probabilities before each token of the answers."""
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer[:-1]], device=model.device)
        rows.append(model(tokens, logits_to_keep=len(answer)).logits[0].float().log_softmax(1))
    return torch.cat(rows).cpu()


async def run_gpu_tests(plan: Plan) -> dict[str, object]:
    """On a CPU they all skip, which still shows that they can be collected."""
    files = [str(_TESTS / name) for name in _TEST_FILES]
    workers = f"--numprocesses={6 if plan.device == 'cuda' else 0}"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", workers, *files),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    if process.returncode:
        print(output, file=sys.stderr)
    return {"summary": output.splitlines()[-1], "passed": process.returncode == 0}
