"""A backend's second cache in host memory, from which it reloads what has left the GPU."""

from collections import deque

from policies.kv_cache.approximate import ApproximateCache

# No model in common use needs less. Misses then show how much the tier really holds.
_LEAST_BYTES_PER_TOKEN = 16_384
# Until it has been measured, a reload is taken to cost this share of a prefill.
_USUAL_RELOAD_SHARE = 0.2
_NUM_SAMPLES = 15


class CpuTier:
    def __init__(self) -> None:
        self.cache = ApproximateCache()
        self.cache.capacity.upper_bound = 0
        self.reload_token_s: float | None = None
        """The time to reload a token, once that has been measured."""
        self._samples: deque[float] = deque(maxlen=_NUM_SAMPLES)

    def set_size(self, size_bytes: int | None) -> None:
        capacity = self.cache.capacity
        if (upper_bound := (size_bytes or 0) // _LEAST_BYTES_PER_TOKEN) != capacity.upper_bound:
            capacity.upper_bound = upper_bound
            capacity.forget()

    def reload_s(self, num_tokens: int, prefill_token_s: float) -> float:
        if (token_s := self.reload_token_s) is None:
            token_s = _USUAL_RELOAD_SHARE * prefill_token_s
        return num_tokens * token_s

    def learn_reload(self, num_tokens: int, taken_s: float) -> None:
        """Learns the reload time from the lower quartile, as waits for the GPU only add to it."""
        self._samples.append(max(0.0, taken_s) / num_tokens)
        self.reload_token_s = sorted(self._samples)[len(self._samples) // 4]
