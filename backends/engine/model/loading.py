"""Builds an engine around a Hugging Face model, or says why it cannot be served correctly."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from subprocess import CalledProcessError
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from backends.engine.blocks import BlockManager
from backends.engine.engine import Engine, EngineError
from backends.engine.model.attention import GatheringAttention
from backends.engine.model.runner import MakeAttention, Runner
from backends.engine.model.store import TensorStore, model_digest
from backends.engine.model.tokenizer import ModelTokenizer
from backends.engine.model.transformer import Transformer
from backends.engine.scheduler import BatchScheduler
from backends.engine.sequence import Sampling
from backends.engine.settings import EngineSettings

log = logging.getLogger("tokenlane.engine")

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_CPU_CACHE_MB = 1024
_TOKEN_BUDGETS = {"cpu": 256, "cuda": 4096}
_BLOCK_TOKENS = {"cpu": 16, "cuda": 64}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def load_engine(settings: EngineSettings) -> Engine:
    device = _pick_device(settings)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours all differ
    try:
        config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
        max_model_len = _check_servable(config, settings.max_model_len)
        tokenizer = AutoTokenizer.from_pretrained(settings.model, trust_remote_code=False)
        model = _load_model(settings, device)
        digest = model_digest(model)  # before `Transformer` takes the weights
        transformer = Transformer(model.to(device).requires_grad_(False))
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        raise EngineError(f"cannot be loaded: {str(error).splitlines()[0]}") from None

    torch.cuda.empty_cache()  # frees the weights as they were before fusing
    token_budget = settings.token_budget or _TOKEN_BUDGETS[device]
    block_tokens = settings.block_tokens or _BLOCK_TOKENS[device]
    runner = Runner(transformer, block_tokens, _best_attention(device, config.num_attention_heads))
    thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
    try:
        # On a GPU, the memory that the largest step needs then no longer counts as free.
        num_rows = min(token_budget, settings.max_running * (1 + settings.speculative_tokens))
        sizes = (token_budget, num_rows, max_model_len) if device == "cuda" else (2, 1, 2)
        thread.submit(runner.profile_run, *sizes).result()
    except torch.OutOfMemoryError:
        raise EngineError(
            "its largest step does not fit in memory; "
            "lower --token-budget, --max-running or --max-model-len"
        ) from None
    num_blocks = int(_cache_bytes(settings, device) // runner.block_bytes)
    cache_tokens = num_blocks * block_tokens
    if cache_tokens < (settings.max_model_len or 1):
        raise EngineError(
            f"a KV cache of {cache_tokens} tokens cannot hold one request; "
            "raise --cache-mb or lower --max-model-len"
        )
    runner.allocate(num_blocks)
    log.info("running on %s in %s, with a cache of %d tokens", device, model.dtype, cache_tokens)
    return Engine(
        model_name=settings.served_name or settings.model,
        max_model_len=min(max_model_len, cache_tokens),
        tokenizer=ModelTokenizer(tokenizer, model),
        scheduler=BatchScheduler(
            BlockManager(num_blocks, block_tokens), token_budget, settings.max_running
        ),
        run_step=lambda chunks: asyncio.wrap_future(thread.submit(runner.run, chunks)),
        store=TensorStore(runner.cache, digest, thread),
        default_sampling=_default_sampling(model),
        speculative_tokens=settings.speculative_tokens,
    )


def _best_attention(device: str, num_heads: int) -> MakeAttention:
    if device != "cuda" or torch.cuda.get_device_capability() < (8, 0):
        return GatheringAttention
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # this builds Triton's C module
    except (ImportError, RuntimeError, CalledProcessError) as error:
        log.warning("attention is slower without Triton, a C compiler and Python.h: %s", error)
        return GatheringAttention
    from backends.engine.model.paged import PagedAttention

    return partial(PagedAttention, num_heads=num_heads)


def _default_sampling(model: Any) -> Sampling:
    """The sampling settings of the model's generation_config.json, over OpenAI's defaults."""
    given = model.generation_config.to_diff_dict()
    chosen = {name: given[name] for name in _SAMPLING_DEFAULTS if given.get(name) is not None}
    return Sampling(temperature=1.0)._replace(**chosen)


def _pick_device(settings: EngineSettings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise EngineError("--device cuda was asked for, but torch finds no GPU")
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"


def _check_servable(config: Any, max_model_len: int | None) -> int:
    """Returns the context length to serve, or raises EngineError if the model is unsupported."""
    if config.model_type not in FAMILIES:
        raise EngineError(f"it is a {config.model_type} model, not one of {', '.join(FAMILIES)}")
    if getattr(config, "quantization_config", None):
        raise EngineError("its weights are quantised, which this engine does not support")
    if (rope_type := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise EngineError(
            f"its `{rope_type}` rotary embedding changes with a sequence's length, "
            "so cached keys would be wrong"
        )
    length: int = max_model_len or config.max_position_embeddings
    if length > config.max_position_embeddings:
        raise EngineError(f"--max-model-len is over its {config.max_position_embeddings} positions")
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if window and window < length and "sliding_attention" in layer_types:
        raise EngineError(
            f"it attends through a sliding window of {window} tokens, which this engine does not; "
            f"with --max-model-len {window} the window makes no difference"
        )
    return length


def _load_model(settings: EngineSettings, device: str) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        settings.model,
        dtype=_best_dtype(device) if settings.dtype == "auto" else settings.dtype,
        output_loading_info=True,
    )
    model, found = loaded
    if missing := found["missing_keys"]:  # transformers would fill them with noise
        raise EngineError(f"its checkpoint lacks {len(missing)} weights, such as {min(missing)}")
    return model


def _best_dtype(device: str) -> str:
    if device == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def _cache_bytes(settings: EngineSettings, device: str) -> float:
    if settings.cache_mb or device == "cpu":
        return (settings.cache_mb or _CPU_CACHE_MB) * 2**20
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes * settings.gpu_memory_share
