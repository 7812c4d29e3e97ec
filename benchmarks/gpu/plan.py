"""The sizes of the benchmark on each kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    device: str
    dtype: str
    shape: str
    """The random model's shape."""
    num_engines: int
    cache_mb: int
    """The size of each engine's KV cache."""
    batches: tuple[int, ...]
    decode_steps: int
    prefill_tokens: tuple[int, ...]
    """The lengths of the prompts that time a prefill, all sent at once."""
    prompt_scale: float
    """The factor for the prompts of the lab's workloads."""
    agent_scale: float
    ttft_ms: float
    ttft_ms_per_1k_tokens: float
    tpot_ms: float
    seconds: float
    """The length of each timed stretch of traffic."""
    rounds: int = 3
    load: float = 0.7
    """The rate of chats, as a share of the rate at which the fleet finishes a burst of them."""

    @property
    def config(self) -> dict[str, object]:
        """The part of a proxy's config that sets the latency targets."""
        keys = "ttft_ms", "ttft_ms_per_1k_tokens", "tpot_ms"
        return {"classes": [{"name": "all", **{key: getattr(self, key) for key in keys}}]}


PLANS = {
    "cuda": Plan(
        device="cuda",
        dtype="bfloat16",
        shape="1b",
        num_engines=4,
        cache_mb=4096,
        batches=(1, 32, 256),
        decode_steps=128,
        prefill_tokens=(2048,) * 8,
        prompt_scale=0.5,
        agent_scale=0.25,
        ttft_ms=500,
        ttft_ms_per_1k_tokens=50,
        tpot_ms=25,
        seconds=5,
    ),
    # A decode step takes as long as far fewer prompt tokens here, so prompts shrink most.
    "cpu": Plan(
        device="cpu",
        dtype="float32",
        shape="18m",
        num_engines=2,
        cache_mb=96,
        batches=(1, 8),
        decode_steps=48,
        prefill_tokens=(1024,),
        prompt_scale=0.075,
        agent_scale=0.025,
        ttft_ms=500,
        ttft_ms_per_1k_tokens=500,
        tpot_ms=40,
        seconds=10,
    ),
}
