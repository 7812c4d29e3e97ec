"""A second cache in host memory, like vLLM's native offloading.

Every prompt is written through to it. Blocks that the GPU has evicted are reloaded from it while
other requests keep running.
"""

from collections import OrderedDict
from itertools import takewhile

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import Totals
from backends.engine.sequence import Sequence


class TieredBlocks(BlockManager):
    def __init__(
        self, num_blocks: int, block_tokens: int, num_cpu_blocks: int, totals: Totals
    ) -> None:
        super().__init__(num_blocks, block_tokens)
        self._num_cpu_blocks = num_cpu_blocks
        self._on_cpu: OrderedDict[bytes, None] = OrderedDict()  # next to be overwritten first
        self._totals = totals

    def tokens_to_reload(self, sequence: Sequence) -> int:
        on_gpu = len(self._find_prefix(sequence, len(sequence.tokens) - 1)) * self.block_tokens
        return max(0, self._tokens_on_cpu(sequence) - on_gpu)

    def start(self, sequence: Sequence, num_tokens: int) -> bool:
        """Starts a sequence. The caller has already waited for its reload from the CPU tier."""
        if not super().start(sequence, num_tokens):
            return False
        if sequence.started_at is None and not sequence.on_room:
            self._totals.wanted_tokens += sequence.num_prompt_tokens - sequence.num_computed
            num_reloaded = max(0, self._tokens_on_cpu(sequence) - sequence.num_computed)
            self.advance(sequence, num_reloaded)
            # The scheduler counts all computed tokens as local hits, but vLLM counts reloads apart.
            self._totals.cached_tokens -= num_reloaded
            self._totals.received_tokens += num_reloaded
        self._write_through(sequence)
        return True

    def _tokens_on_cpu(self, sequence: Sequence) -> int:
        found = takewhile(self._on_cpu.__contains__, self._hashes(sequence))
        return len(list(found)) * self.block_tokens

    def _write_through(self, sequence: Sequence) -> None:
        for digest in reversed(self._hashes(sequence)):  # so that the tail leaves before the head
            self._on_cpu[digest] = None
            self._on_cpu.move_to_end(digest)
        while len(self._on_cpu) > self._num_cpu_blocks:
            self._on_cpu.popitem(last=False)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        num_blocks = (len(sequence.tokens) - 1) // self.block_tokens
        return [self._hash(sequence, index) for index in range(num_blocks)]
