"""Estimates how much time each kind of improvement would save a typical request."""

from msgspec import Struct
from msgspec.structs import replace

_TPOT_GAIN = 0.75


class Typical(Struct, frozen=True):
    queue_ms: float
    prefill_ms: float
    transport_ms: float
    output_tokens: float
    tpot_ms: float

    @property
    def ttft_ms(self) -> float:
        return self.queue_ms + self.prefill_ms + self.transport_ms

    @property
    def total_ms(self) -> float:
        return self.ttft_ms + (self.output_tokens - 1) * self.tpot_ms


class Projection(Struct):
    change: str
    ttft_ms: float
    total_ms: float
    saved_ms: float


def projections(typical: Typical) -> list[Projection]:
    """The times after each change. The arithmetic ignores that a faster fleet also queues less."""
    lower_tpot_ms = typical.tpot_ms * _TPOT_GAIN
    changes = {
        "as it is": typical,
        "no queue": replace(typical, queue_ms=0),
        "half the prefill": replace(typical, prefill_ms=typical.prefill_ms / 2),
        f"TPOT {lower_tpot_ms:.3g} ms": replace(typical, tpot_ms=lower_tpot_ms),
    }
    return [
        Projection(change, after.ttft_ms, after.total_ms, typical.total_ms - after.total_ms)
        for change, after in changes.items()
    ]
