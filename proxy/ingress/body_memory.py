"""The memory that the bodies of all requests take together."""

from dataclasses import dataclass


@dataclass(slots=True)
class BodyMemory:
    size_bytes: int = 0


@dataclass(slots=True)
class Buffer:
    """One request's share of that memory."""

    memory: BodyMemory
    size_bytes: int = 0

    def grow(self, size_bytes: int, max_total_mb: float) -> bool:
        """Counts more bytes, and returns whether the total is still within the limit."""
        self.size_bytes += size_bytes
        self.memory.size_bytes += size_bytes
        return self.memory.size_bytes <= max_total_mb * 2**20

    def release(self) -> None:
        self.memory.size_bytes -= self.size_bytes
        self.size_bytes = 0
