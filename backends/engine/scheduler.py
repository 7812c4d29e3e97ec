"""Fills each step's token budget: a token for every sequence in decode, then chunks of prompts."""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from backends.engine.blocks import BlockManager
from backends.engine.sequence import Sequence


class Chunk(NamedTuple):
    """One sequence's part of a step. It is a copy, so an abort cannot disturb the model."""

    sequence: Sequence
    start: int
    tokens: "array[int]"
    blocks: list[int]
    yields_token: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_prompt_tokens: int = 0
    wanted_tokens: int = 0
    """The tokens that were not cached here, of prompts that another engine computed."""
    received_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0


class BatchScheduler:
    """Continuous batching with chunked prefill. It preempts the newest sequence for blocks."""

    def __init__(self, blocks: BlockManager, token_budget: int, max_running: int) -> None:
        self.blocks = blocks
        self.token_budget = token_budget
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """The running sequences, oldest first. Only the last can be partway through its prompt."""
        self.receiving: set[Sequence] = set()
        """The sequences that hold blocks for a prompt on its way from another engine."""
        self.leased: set[Sequence] = set()
        """The sequences that have ended, and hold their blocks for another engine to read."""
        self.totals = Totals()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish_reason is not None:
            return
        sequence.finish_reason = "abort"
        if sequence in self.receiving:
            self.receiving.remove(sequence)
            self.blocks.release(sequence)
        elif sequence.blocks:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def end_lease(self, sequence: Sequence) -> None:
        """Frees the blocks of a sequence with `keeps_blocks`, if it still has them."""
        if sequence in self.leased:
            self.leased.remove(sequence)
            self.blocks.release(sequence)

    def end_receiving(self, sequence: Sequence, now: float) -> None:
        """Lets a sequence run from the next step on, now that its blocks have been received."""
        self.receiving.remove(sequence)
        sequence.started_at, num_received = now, len(sequence.to_receive)
        self.totals.received_tokens += num_received
        self.blocks.advance(sequence, num_received)
        last = self.running[-1] if self.running else None
        is_last_partway = last is not None and last.num_computed < len(last.tokens) - 1
        self.running.insert(len(self.running) - is_last_partway, sequence)

    def plan_step(self, now: float) -> list[Chunk]:
        """The next step's chunks. It is empty until a sequence is added, received or freed."""
        chunks: list[Chunk] = []
        budget = self.token_budget
        while budget and (len(chunks) < len(self.running) or self._start_next(now)):
            sequence = self.running[len(chunks)]
            if self.blocks.grow(sequence, len(sequence.tokens)):
                chunks.append(self._take_chunk(sequence, budget))
                budget -= len(chunks[-1].tokens)
            else:
                self._preempt(self.running[-1])
        return chunks

    def end_step(self, chunks: Iterable[Chunk], tokens: Iterable[int], now: float) -> None:
        """Takes a token for each chunk that yields one."""
        yielding = [chunk.sequence for chunk in chunks if chunk.yields_token]
        for sequence, token in zip(yielding, tokens, strict=True):
            if sequence.finish_reason != "abort":
                self.totals.output_tokens += 1
                sequence.append(token, now)
                if sequence.finish_reason and sequence.keeps_blocks:
                    self.running.remove(sequence)
                    self.leased.add(sequence)
                elif sequence.finish_reason:
                    self._stop(sequence)

    def _start_next(self, now: float) -> bool:
        """Starts the next waiting sequence that can run here, and returns whether there was one."""
        while self.waiting and len(self.running) + len(self.receiving) < self.max_running:
            sequence = self.waiting[0]
            # Reserve room for the whole prompt, so that no prefill is preempted halfway.
            if not self.blocks.start(sequence, len(sequence.tokens)):
                return False
            self.waiting.popleft()
            if sequence.started_at is None:
                sequence.num_cached = sequence.num_computed
                self.totals.prompt_tokens += sequence.num_prompt_tokens
                self.totals.cached_tokens += sequence.num_cached
                if sequence.on_room:
                    self.receiving.add(sequence)
                    self.totals.wanted_tokens += len(sequence.to_receive)
                    sequence.receiving_since = now
                    sequence.on_room()
                    continue
                sequence.started_at = now
            self.running.append(sequence)
            return True
        return False

    def _take_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed
        tokens = sequence.tokens[start : start + budget]
        if start < sequence.num_prompt_tokens:
            num_left = sequence.num_prompt_tokens - start
            self.totals.computed_prompt_tokens += min(len(tokens), num_left)
        # Others may share these blocks at once, as a layer writes all of a step's keys before it
        # reads any.
        self.blocks.advance(sequence, len(tokens))
        is_last = sequence.num_computed == len(sequence.tokens)
        return Chunk(sequence, start, tokens, sequence.blocks.copy(), yields_token=is_last)

    def _preempt(self, sequence: Sequence) -> None:
        """Puts a sequence at the head of the queue. It restarts from whatever is still cached."""
        self._stop(sequence)
        self.waiting.appendleft(sequence)
        self.totals.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence)
