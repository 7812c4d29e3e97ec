"""Varies one dimension of a request and fixes the others, on an idle and on a loaded server."""

import asyncio
from collections.abc import Callable, Sequence
from statistics import median
from typing import Literal, NamedTuple

from msgspec import Struct

from tokenlane.lab.load import Load
from tokenlane.lab.probe import Probe, SteadyBatch
from tracing.records import Record

Dimension = Literal["prompt", "output", "concurrency"]

_VALUES: dict[Dimension, tuple[int, ...]] = {
    "prompt": (128, 512, 2048, 8192, 16_384),
    "output": (16, 64, 256, 1024),
    "concurrency": (1, 2, 4, 8, 16, 32, 64),
}
_FIXED_PROMPT_TOKENS, _FIXED_OUTPUT_TOKENS = 1024, 64
_BACKGROUND_OUTPUT_TOKENS = 1024
_REPEATS = 3
_MAX_RELATIVE_ERROR = 0.2


class Point(Struct):
    """The median times at one value of the swept dimension."""

    value: int
    load: int
    """The number of background requests that ran meanwhile."""
    ttft_ms: float
    tpot_ms: float | None
    last_token_ms: float


class DecodeBound(Struct):
    """The cost of a decode step: a fixed part, and a part for each sequence."""

    step_ms: float
    """The fixed part, which is mostly the reading of the weights."""
    answer_ms: float
    """The cost of one more sequence, whose prompt has `context_tokens`."""
    context_tokens: int
    crossover_answers: float | None
    """The batch size at which the two parts are equal."""


class SweepResult(Struct):
    dimension: Dimension
    points: list[Point]
    decode: DecodeBound | None


class Sweep(NamedTuple):
    """The settings of a sweep."""

    dimension: Dimension
    given_values: Sequence[int] = ()
    load: int = 8
    scale: float = 1.0

    @property
    def values(self) -> Sequence[int]:
        scale = 1 if self.dimension == "concurrency" else self.scale
        return self.given_values or [
            max(1, round(each * scale)) for each in _VALUES[self.dimension]
        ]

    @property
    def loads(self) -> list[int]:
        return sorted({0, self.load})


class Sweeper:
    """Runs one sweep."""

    def __init__(self, sweep: Sweep, load: Load, on_point: Callable[[], None]) -> None:
        self._sweep = sweep
        self._probe = Probe(load)
        self._on_point = on_point
        self._prompt_tokens = max(1, round(_FIXED_PROMPT_TOKENS * sweep.scale))
        self._output_tokens = max(8, round(_FIXED_OUTPUT_TOKENS * sweep.scale))
        self._background_tokens = max(32, round(_BACKGROUND_OUTPUT_TOKENS * sweep.scale))
        self._steps: list[tuple[tuple[float, ...], float]] = []

    async def run(self) -> SweepResult:
        await self._probe.batch(1, self._prompt_tokens, 2)  # an engine's first request is slow
        points = []
        for load in self._sweep.loads:
            background = [asyncio.create_task(self._keep_busy(n, load)) for n in range(load)]
            try:
                await self._probe.batch(1, 1, self._output_tokens)  # lets the background start
                for value in self._sweep.values:
                    points.append(await self._measure(value, load))
                    self._on_point()
            finally:
                for task in background:
                    task.cancel()
                await asyncio.gather(*background, return_exceptions=True)
        return SweepResult(self._sweep.dimension, points, self._decode_bound())

    async def _measure(self, value: int, load: int) -> Point:
        sizes = {"prompt": self._prompt_tokens, "output": self._output_tokens, "concurrency": 1}
        prompt_tokens, output_tokens, concurrency = (
            sizes | {self._sweep.dimension: value}
        ).values()
        records: list[Record] = []
        for _ in range(_REPEATS):
            records += await self._probe.batch(concurrency, prompt_tokens, output_tokens)
            if gaps_us := [gap for record in records[-concurrency:] for gap in record.gaps_us]:
                tokens = sum((record.output_tokens or 1) - 1 for record in records[-concurrency:])
                # The median ignores the few steps that also ran a prefill.
                step_s = max(1, median(gaps_us)) / 1e6 * len(gaps_us) / max(tokens, len(gaps_us))
                steady = SteadyBatch.among(records[-concurrency:])
                size = steady.size if steady and steady.num_left_waiting else concurrency
                context = size * (prompt_tokens + output_tokens / 2)
                context += load * (self._prompt_tokens + self._background_tokens / 2)
                self._steps.append(((1, size + load, context), step_s))
        tpots_ms = [record.tpot_ms for record in records if record.tpot_ms is not None]
        return Point(
            value,
            load,
            median(record.ttft_ms or record.ended_ms for record in records),
            median(tpots_ms) if tpots_ms else None,
            median(record.last_token_ms or record.ended_ms for record in records),
        )

    async def _keep_busy(self, number: int, load: int) -> None:
        """Keeps one background request running.

        The first answers differ in length, so that later prompts do not all arrive at once.
        """
        await self._probe.batch(
            1, self._prompt_tokens, self._background_tokens * (load + number) // load // 2
        )
        while True:
            await self._probe.batch(1, self._prompt_tokens, self._background_tokens)

    def _decode_bound(self) -> DecodeBound | None:
        """Fits a step's cost. It is None if the batch size varied too little to tell."""
        from tokenlane.lab.fitting import CostFit, Timing  # numpy is slow to import

        if not self._steps:
            return None
        fit = CostFit([Timing(*step) for step in self._steps])
        # An idle sweep of concurrency has only this mean context, so no other can be predicted.
        no_answer, one_more = (1, 0, 0), (0, 1, self._prompt_tokens + self._output_tokens / 2)
        if max(fit.relative_error(no_answer), fit.relative_error(one_more)) > _MAX_RELATIVE_ERROR:
            return None
        step_ms, answer_ms = 1000 * fit.predict_s(no_answer), 1000 * fit.predict_s(one_more)
        return DecodeBound(step_ms, answer_ms, self._prompt_tokens, step_ms / answer_ms)
