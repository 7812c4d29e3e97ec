"""One request's sequences, read back as text."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

from backends.engine.api.requests import GenerateRequest
from backends.engine.api.stop_strings import StopStrings
from backends.engine.engine import Engine
from backends.engine.sequence import FinishReason, Sequence


class Piece(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    text: str
    finish_reason: FinishReason | None


@dataclass
class _Choice:
    sequence: Sequence
    decode: Callable[[int], str]
    stops: StopStrings
    num_tokens: int = 0
    finish_reason: FinishReason | None = None


class Generation:
    def __init__(
        self, engine: Engine, request: GenerateRequest, prompts: "list[array[int]]", now: float
    ) -> None:
        self.arrived_at = now
        self._engine = engine
        self._tokens: asyncio.Queue[tuple[int, int]] = asyncio.Queue()
        self.choices: list[_Choice] = []
        for prompt in prompts:
            for number in range(request.n):
                sequence = Sequence(
                    prompt[:],
                    request.answer_limit(len(prompt), engine.max_model_len),
                    request.sampling,
                    Random(None if request.seed is None else f"{request.seed} {number}"),
                    frozenset() if request.ignore_eos else engine.tokenizer.end_tokens,
                    request.cache_salt,
                    on_token=partial(self._on_token, len(self.choices)),
                )
                decode = engine.tokenizer.decoder(prompt)
                self.choices.append(_Choice(sequence, decode, StopStrings(request.stop_strings)))
        # A prompt counts once, however many choices share it.
        self._first_of_each_prompt = [choice.sequence for choice in self.choices[:: request.n]]
        self.first = self.choices[0].sequence
        """The one whose prompt goes to another engine or comes from one."""
        self.cached_at_prefill: int | None = None
        """What another engine had cached of the prompt, which vLLM reports in place of its own."""

    def start(self) -> None:
        """Submits the choices that a transfer has not."""
        for choice in self.choices:
            if choice.sequence.started_at is None:
                self._engine.submit(choice.sequence)

    def abort(self) -> None:
        for choice in self.choices:
            self._engine.abort(choice.sequence)

    async def pieces(self) -> AsyncIterator[Piece]:
        num_open = len(self.choices)
        while num_open:
            index, token = await self._tokens.get()
            choice = self.choices[index]
            if choice.finish_reason is None:  # the engine may have run on past a stop string
                text = self._read(choice, token)
                num_open -= choice.finish_reason is not None
                yield Piece(index, text, choice.finish_reason)

    @property
    def prompt_tokens(self) -> int:
        return sum(sequence.num_prompt_tokens for sequence in self._first_of_each_prompt)

    @property
    def cached_tokens(self) -> int:
        if self.cached_at_prefill is not None:
            return min(self.cached_at_prefill, self.prompt_tokens)
        return sum(sequence.num_cached for sequence in self._first_of_each_prompt)

    @property
    def output_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    @property
    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and end of those that the first choice ended. A transfer is within `queue`."""
        first = self.first
        phases = {
            "queue": (self.arrived_at, first.started_at),
            "kv_transfer": (first.receiving_since, first.started_at),
            "prefill": (first.started_at, first.first_token_at),
            "decode": (first.first_token_at, first.last_token_at),
        }
        return {
            name: (start, end)
            for name, (start, end) in phases.items()
            if start is not None and end is not None
        }

    def _on_token(self, index: int, token: int) -> None:
        self._tokens.put_nowait((index, token))

    def _read(self, choice: _Choice, token: int) -> str:
        sequence = choice.sequence
        choice.num_tokens += 1
        text = "" if token in sequence.end_tokens else choice.stops.release(choice.decode(token))
        if choice.stops.is_reached:
            choice.finish_reason = "stop"
            self._engine.abort(sequence)
        elif sequence.finish_reason and choice.num_tokens == sequence.num_output_tokens:
            choice.finish_reason = sequence.finish_reason
            text += choice.stops.held
        return text
