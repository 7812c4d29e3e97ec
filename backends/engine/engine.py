"""Runs steps for as long as there is work. All state changes on the event loop."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from backends.engine.scheduler import Chunk, Scheduler
from backends.engine.sequence import Sequence
from backends.engine.transfer import KvStore


class EngineError(Exception):
    """Why an engine cannot start."""


class Tokenizer(Protocol):
    vocab_size: int
    end_tokens: frozenset[int]

    def encode(self, text: str) -> "array[int]": ...

    def encode_chat(
        self, messages: list[dict[str, str]], template_options: Mapping[str, object]
    ) -> "array[int]":
        """Raises ValueError if the model's template refuses the messages."""

    def decoder(self, prompt: "array[int]") -> Callable[[int], str]:
        """Turns each next token into the whole characters that it completes."""


@dataclass
class Engine:
    model_name: str
    max_model_len: int
    tokenizer: Tokenizer
    scheduler: Scheduler
    run_step: Callable[[list[Chunk]], Awaitable[list[int]]]
    store: KvStore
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
            while chunks := self.scheduler.plan_step(time.monotonic()):
                tokens = await self.run_step(chunks)
                self.scheduler.end_step(chunks, tokens, time.monotonic())
            self._has_work.clear()
