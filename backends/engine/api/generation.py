"""The sequences of one request, from their start to their last token."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from random import Random

from backends.engine.api.choice import OutputChoice, OutputPiece
from backends.engine.api.preparation import Prepared
from backends.engine.engine import Engine
from backends.engine.sequence import Sequence


class Generation:
    def __init__(self, engine: Engine, prepared: Prepared, now: float) -> None:
        request, sampling, prompts, new_grammar, new_parser = prepared
        self.request = request
        self.arrived_at = now
        self._engine = engine
        self._tokens: asyncio.Queue[tuple[int, int]] = asyncio.Queue()
        tokenizer = engine.tokenizer
        eos_tokens = () if request.ignore_eos else tokenizer.end_tokens
        self.choices: list[OutputChoice] = []
        for prompt in prompts:
            for number in range(request.n):
                index, parser = len(self.choices), new_parser() if new_parser else None
                sequence = Sequence(
                    prompt[:],
                    request.output_limit(len(prompt), engine.max_model_len),
                    sampling,
                    Random(None if request.seed is None else f"{request.seed} {number}"),
                    frozenset([*eos_tokens, *request.stop_token_ids]),
                    request.cache_salt,
                    on_token=partial(self._on_token, index),
                    grammar=new_grammar() if new_grammar else None,
                    logprobs=[] if request.wants_logprobs else None,
                )
                self.choices.append(
                    OutputChoice(index, sequence, tokenizer, request.stop_strings, parser)
                )
        # A prompt counts once, however many choices share it.
        self._first_of_each_prompt = [choice.sequence for choice in self.choices[:: request.n]]
        self.first = self.choices[0].sequence
        """The first sequence, which is the one whose prompt a KV transfer moves."""
        self.cached_at_prefill: int | None = None
        """The prefill engine's cached tokens, which vLLM reports in place of the decoder's."""

    def start(self) -> None:
        """Submits the sequences that a KV transfer has not started already."""
        for choice in self.choices:
            if choice.sequence.started_at is None:
                self._engine.submit(choice.sequence)

    def abort(self) -> None:
        for choice in self.choices:
            self._engine.abort(choice.sequence)

    async def pieces(self) -> AsyncIterator[OutputPiece]:
        """Yields each token of any choice. A choice has its `finish_reason` at its last piece."""
        num_open = len(self.choices)
        while num_open:
            index, token = await self._tokens.get()
            choice = self.choices[index]
            if not choice.finish_reason:  # the engine may have run on past a stop string
                piece = choice.read(token)
                if choice.finish_reason:
                    num_open -= 1
                    self._engine.abort(choice.sequence)
                yield piece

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
    def reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)

    @property
    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and end of each finished phase of the first choice.

        `queue` spans a transfer.
        """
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
