"""The engine's loop, which runs steps while there is work. All state changes on the event loop."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from backends.engine.chat.conversation import Conversation
from backends.engine.chat.formats import ChatFormat
from backends.engine.scheduler import BatchScheduler, Chunk
from backends.engine.sequence import Grammar, Sampling, Sequence
from backends.engine.speculation import add_drafts
from backends.engine.transfer import KvStore


class EngineError(Exception):
    """An error that keeps an engine from starting."""


class Tokenizer(Protocol):
    vocab_size: int
    end_tokens: frozenset[int]
    chat_format: ChatFormat

    def encode(self, text: str, add_special_tokens: bool = True) -> "array[int]": ...

    def render_chat(self, conversation: Conversation) -> str:
        """Raises ValueError if the model's template refuses the messages."""

    def decoder(self, prompt: "array[int]") -> Callable[[int], str]:
        """Turns each next token into the whole characters that it completes."""

    def decode(self, tokens: list[int]) -> str:
        """The text of the tokens, including special ones."""

    def token_bytes(self, token: int) -> bytes: ...

    def compile_grammar(self, lark: str) -> Callable[[], Grammar]:
        """Compiles a grammar into a factory of matchers. Raises ValueError if it is unusable."""


@dataclass
class Engine:
    """A scheduler and the model that runs its steps, whether real or simulated."""

    model_name: str
    max_model_len: int
    tokenizer: Tokenizer
    scheduler: BatchScheduler
    run_step: Callable[[list[Chunk]], Awaitable[list[list[int]]]]
    """Runs the model, and returns the new tokens of each chunk that yields any.

    That is one token, or more if draft tokens were accepted, or none if a grammar was not ready.
    """
    store: KvStore
    default_sampling: Sampling = Sampling(temperature=1.0)
    speculative_tokens: int = 0
    offload_bytes: int = 0
    """The size of a second cache tier in host memory, which only a simulated engine has."""
    _has_work: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._has_work.set()

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.abort(sequence)
        self._has_work.set()

    def end_lease(self, sequence: Sequence) -> None:
        self.scheduler.end_lease(sequence)
        self._has_work.set()

    def end_receiving(self, sequence: Sequence) -> None:
        self.scheduler.end_receiving(sequence, time.monotonic())
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            while await self.step():
                pass
            self._has_work.clear()

    async def step(self) -> bool:
        """Runs one step, or returns False if there is nothing to run."""
        scheduler = self.scheduler
        if not (chunks := scheduler.plan_step(time.monotonic())):
            return False
        if limit := self.speculative_tokens:
            chunks = add_drafts(chunks, scheduler.blocks, limit, scheduler.token_budget)
        outputs = await self.run_step(chunks)
        now, yielding = time.monotonic(), (chunk for chunk in chunks if chunk.yields_token)
        for chunk, tokens in zip(yielding, outputs, strict=True):
            self._deliver(chunk, tokens, now)
        return True

    def _deliver(self, chunk: Chunk, tokens: list[int], now: float) -> None:
        sequence = chunk.sequence
        if not tokens and not sequence.finish_reason:
            sequence.num_computed -= 1  # so the next step computes its logits again
        for number, token in enumerate(tokens):
            if sequence.finish_reason:
                break
            if number:  # the token before was an accepted draft, which this step has cached
                self.scheduler.blocks.advance(sequence, 1)
            self.scheduler.end_step([chunk], [token], now)
