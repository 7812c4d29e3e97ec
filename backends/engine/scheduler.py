"""Fills each step's token budget: a token for every running answer, then chunks of prompts."""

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
    output_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, blocks: BlockManager, token_budget: int, max_running: int) -> None:
        self.blocks = blocks
        self.token_budget = token_budget
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. Only the last can be partway through its prompt, so decodes lead."""
        self.totals = Totals()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish_reason is not None:
            return
        sequence.finish_reason = "abort"
        if sequence.blocks:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def plan_step(self, now: float) -> list[Chunk]:
        """Empty only when there is no work."""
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
        answering = [chunk.sequence for chunk in chunks if chunk.yields_token]
        for sequence, token in zip(answering, tokens, strict=True):
            if sequence.finish_reason != "abort":
                self.totals.output_tokens += 1
                sequence.append(token, now)
                if sequence.finish_reason:
                    self._stop(sequence)

    def _start_next(self, now: float) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        sequence = self.waiting[0]
        # Room for the whole prompt, so that no prefill is thrown away for want of room to finish.
        if not self.blocks.start(sequence, len(sequence.tokens)):
            return False
        self.running.append(self.waiting.popleft())
        if sequence.started_at is None:
            sequence.started_at, sequence.num_cached = now, sequence.num_computed
            self.totals.prompt_tokens += sequence.num_prompt_tokens
            self.totals.cached_tokens += sequence.num_cached
        return True

    def _take_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed
        tokens = sequence.tokens[start : start + budget]
        # Shared at once: each layer writes all of a step's keys before it reads any.
        self.blocks.advance(sequence, len(tokens))
        is_last = sequence.num_computed == len(sequence.tokens)
        return Chunk(sequence, start, tokens, sequence.blocks.copy(), yields_token=is_last)

    def _preempt(self, sequence: Sequence) -> None:
        """It starts again first, from whatever of it is still cached by then."""
        self._stop(sequence)
        self.waiting.appendleft(sequence)
        self.totals.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.blocks.release(sequence)
