"""Varies one dimension of a request while the others stay, on an idle server and a loaded one."""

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
_MATCHED_PROMPT_TOKENS, _MATCHED_OUTPUT_TOKENS = 1024, 64
_BACKGROUND_OUTPUT_TOKENS = 1024
_REPEATS = 3
_MAX_DOUBT = 0.2


class Point(Struct):
    value: int
    load: int
    """Other answers that ran meanwhile."""
    ttft_ms: float
    tpot_ms: float | None
    last_token_ms: float


class DecodeBound(Struct):
    step_ms: float
    """Whatever the batch: mostly the reading of weights."""
    answer_ms: float
    """For each answer of `context_tokens`."""
    context_tokens: int
    crossover_answers: float | None
    """The batch whose own cost equals `step_ms`."""


class SweepResult(Struct):
    dimension: Dimension
    points: list[Point]
    decode: DecodeBound | None


class Sweep(NamedTuple):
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
    def __init__(self, sweep: Sweep, load: Load, on_point: Callable[[], None]) -> None:
        self._sweep = sweep
        self._probe = Probe(load)
        self._on_point = on_point
        self._prompt_tokens = max(1, round(_MATCHED_PROMPT_TOKENS * sweep.scale))
        self._output_tokens = max(8, round(_MATCHED_OUTPUT_TOKENS * sweep.scale))
        self._background_tokens = max(32, round(_BACKGROUND_OUTPUT_TOKENS * sweep.scale))
        self._steps: list[tuple[tuple[float, ...], float]] = []

    async def run(self) -> SweepResult:
        await self._probe.batch(1, self._prompt_tokens, 2)  # an engine's first request is slow
        points = []
        for load in self._sweep.loads:
            background = [asyncio.create_task(self._keep_busy(n, load)) for n in range(load)]
            try:
                await self._probe.batch(1, 1, self._output_tokens)  # by its end, they are under way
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
        prompt_tokens, output_tokens, width = (sizes | {self._sweep.dimension: value}).values()
        records: list[Record] = []
        for _ in range(_REPEATS):
            records += await self._probe.batch(width, prompt_tokens, output_tokens)
            if gaps_us := [gap for record in records[-width:] for gap in record.gaps_us]:
                tokens = sum((record.output_tokens or 1) - 1 for record in records[-width:])
                # The median passes over the steps in which the other answers' prompts ran.
                step_s = max(1, median(gaps_us)) / 1e6 * len(gaps_us) / max(tokens, len(gaps_us))
                steady = SteadyBatch.among(records[-width:])
                size = steady.size if steady and steady.num_left_waiting else width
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
        """The first answers differ in length, so that they do not all start again at once."""
        await self._probe.batch(
            1, self._prompt_tokens, self._background_tokens * (load + number) // load // 2
        )
        while True:
            await self._probe.batch(1, self._prompt_tokens, self._background_tokens)

    def _decode_bound(self) -> DecodeBound | None:
        """None unless the batch varied enough to tell its cost from that of a step."""
        from tokenlane.lab.fitting import CostFit, Sample  # numpy is slow to import

        if not self._steps:
            return None
        fit = CostFit([Sample(*step) for step in self._steps])
        no_answer, one_more = (1, 0, 0), (0, 1, self._prompt_tokens)
        if max(fit.doubt(no_answer), fit.doubt(one_more)) > _MAX_DOUBT:
            return None
        step_ms, answer_ms = 1000 * fit.predict_s(no_answer), 1000 * fit.predict_s(one_more)
        return DecodeBound(step_ms, answer_ms, self._prompt_tokens, step_ms / answer_ms)
