"""The options of `tokenlane engine`."""

from dataclasses import dataclass
from typing import Literal

from backends.address import Address

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class EngineSettings:
    """The model and its limits. A setting that is None is chosen to suit the model and device."""

    model: str
    served_name: str | None = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    token_budget: int | None = None
    max_running: int = 256
    block_tokens: int | None = None
    cache_mb: float | None = None
    gpu_memory_share: float = 0.85
    speculative_tokens: int = 0


@dataclass(frozen=True)
class KvSettings:
    """The settings for KV events and transfers. A port of 0 is any free one."""

    events: bool = False
    events_port: int = 0
    replay_port: int = 0
    peers: tuple[Address, ...] = ()
    lease_s: float = 30.0
