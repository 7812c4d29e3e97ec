"""Times decode and prefill, as shares of what the device can do, beside other engines."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from operator import truediv
from random import Random
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from backends.engine.model.linear import make_linear
from benchmarks.gpu.completions import random_prompts
from benchmarks.gpu.plan import Plan

Generate = Callable[[list[list[int]], int], Awaitable[object]]
"""Generates that many tokens for each of the prompts."""

_PROMPT_TOKENS = 64
# Every prompt of a batch has started by this step.
_LEAD_STEPS = 16


class Ceilings(NamedTuple):
    """The rates that the device reaches in a large copy and a large matrix product."""

    bytes_per_s: float
    flops: float

    @classmethod
    def measure(cls, plan: Plan) -> "Ceilings":
        def seconds(work: Callable[[], torch.Tensor], repeats: int) -> float:
            times = []
            for _ in range(5):
                started_at = time.perf_counter()
                for _ in range(repeats):
                    result = work()
                result.view(-1)[0].item()  # waits for the device
                times.append((time.perf_counter() - started_at) / repeats)
            return min(times)

        side, repeats = (8192, 10) if plan.device == "cuda" else (1024, 1)
        source = torch.randn(16, side, side, device=plan.device, dtype=getattr(torch, plan.dtype))
        copy, multiply = torch.empty_like(source), make_linear(source[1], None)
        return cls(
            2 * source.nbytes / seconds(lambda: copy.copy_(source), repeats),
            2 * side**3 / seconds(lambda: multiply(source[0]), repeats),
        )


class Work(NamedTuple):
    """The least that a step must read and compute."""

    num_bytes: float
    operations: float

    @classmethod
    def of(cls, config: Any, dtype: str, sequences: list[tuple[int, int]]) -> "Work":
        """Each sequence is its number of new tokens, and its context's length with them."""
        num_layers, head = config.num_hidden_layers, config.hidden_size * config.vocab_size
        width = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        queries, keys = width * config.num_attention_heads, width * config.num_key_value_heads
        layer = config.hidden_size * (2 * (queries + keys) + 3 * config.intermediate_size)
        values, products = num_layers * layer + head, 0.0
        for new, context in sequences:
            values += 2 * num_layers * keys * context
            passes = (num_layers - 1) * new + 1  # only the last token needs the last layer
            products += passes * (layer + 2 * queries * (context - (new - 1) / 2)) + head
        return cls(values * getattr(torch, dtype).itemsize, 2 * products)


async def measure_speed(
    plan: Plan, config: Any, ceilings: Ceilings, engines: dict[str, Generate], batch: int | None
) -> dict[str, dict[str, float]]:
    """Times the decode of a batch, or a prefill if it is None. The engines take turns.

    A decode's time is the difference between a long generation and a short one, which leaves out
    the prefill and the request's own cost. No prompt repeats, so no cache helps.
    """
    rng, steps = Random(f"{batch}"), plan.decode_steps
    context = _PROMPT_TOKENS + _LEAD_STEPS + steps // 2
    sequences = [(1, context)] * batch if batch else [(n, n) for n in plan.prefill_tokens]

    async def seconds(generate: Generate, lengths: list[int], max_tokens: int) -> float:
        prompts = random_prompts(rng, lengths, config.vocab_size)
        started_at = time.perf_counter()
        await generate(prompts, max_tokens)
        return time.perf_counter() - started_at

    async def step_s(generate: Generate) -> float:
        if not batch:
            return await seconds(generate, list(plan.prefill_tokens), 1)
        lengths = [_PROMPT_TOKENS] * batch
        long_s = await seconds(generate, lengths, _LEAD_STEPS + steps)
        return (long_s - await seconds(generate, lengths, _LEAD_STEPS)) / steps

    times = defaultdict[str, list[float]](list)
    for _ in range(1 + plan.rounds):  # the first warms up
        for name in rng.sample(list(engines), len(engines)):
            times[name].append(await step_s(engines[name]))
    work, num_tokens = Work.of(config, plan.dtype, sequences), sum(new for new, _ in sequences)
    return {
        name: {
            "tokens_per_s": num_tokens / (typical_s := median(times_s)),
            "slowest_tokens_per_s": num_tokens / max(times_s),
            "fastest_tokens_per_s": num_tokens / min(times_s),
            # Within rounds, since a shared machine's speed drifts.
            "tokenlane_ratio": median(map(truediv, times_s, times["tokenlane"][1:])),
            "bandwidth_pct": 100 * work.num_bytes / typical_s / ceilings.bytes_per_s,
            "arithmetic_pct": 100 * work.operations / typical_s / ceilings.flops,
        }
        for name, (_, *times_s) in times.items()
    }


@contextlib.contextmanager
def continuous_batching(plan: Plan, model_path: str) -> Iterator[Generate]:
    """transformers' own continuous batching, in this process."""
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=plan.dtype).to(plan.device)
    batching = ContinuousBatchingConfig(
        num_blocks=2 * max(plan.batches) + sum(plan.prefill_tokens) // 128,
        max_batch_tokens=max(plan.prefill_tokens),
        use_cuda_graph=plan.device == "cuda",
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        generation_config=greedy, continuous_batching_config=batching, timeout=5
    ) as manager:

        async def generate(prompts: list[list[int]], max_tokens: int) -> None:
            manager.add_requests(prompts, max_new_tokens=max_tokens)
            for _ in prompts:
                result = manager.get_result(timeout=120)
                if not result or len(result.generated_tokens) != max_tokens:
                    raise RuntimeError(f"transformers failed: {result and result.error}")

        yield generate
