"""What all requests draw on together: memory for their bodies, and retries."""

from dataclasses import dataclass

from proxy.config.schema import Limits


@dataclass(slots=True)
class Budgets:
    buffered_bytes: int = 0
    retries_owed: float = 0.0

    def note_request(self, limits: Limits) -> None:
        self.retries_owed = max(0.0, self.retries_owed - limits.retry_share)

    def has_retry(self, limits: Limits) -> bool:
        """So that a fleet that fails from load does not get three times as much."""
        return self.retries_owed + 1 <= limits.retry_burst


@dataclass(slots=True)
class Buffer:
    """One request's share of the memory."""

    budgets: Budgets
    size_bytes: int = 0

    def grow(self, size_bytes: int, max_total_mb: float) -> bool:
        self.size_bytes += size_bytes
        self.budgets.buffered_bytes += size_bytes
        return self.budgets.buffered_bytes <= max_total_mb * 2**20

    def release(self) -> None:
        self.budgets.buffered_bytes -= self.size_bytes
        self.size_bytes = 0
