"""Sends calibration's requests. Each stage makes them larger until its share of time is spent."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple, TypeVar

from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.probe import Probe, SteadyBatch, event_times_s
from tracing.records import Record

T = TypeVar("T")

SHORT_PROMPT_TOKENS = 16
_OUTPUT_TOKENS = 20
_NUM_PASSES = 3
_NUM_MIXED_STEPS = 8
# Larger batches are used only to find the slots, as the client's own time distorts them.
_MAX_TIMED_BATCH = 256
_MAX_LONG_BATCH = 16
_ODD_BATCHES = (3, 6, 11, 23, 47, 95)
_MAX_CACHE_SHARE = 0.9
_NUM_PREFIXES = 8
_MIN_FILLER_TOKENS = 1025


class Bounds(NamedTuple):
    """The limits on calibration's time and load."""

    budget_s: float = 150.0
    max_concurrency: int = 1280
    max_prompt_tokens: int = 32_768


class Interruption(NamedTuple):
    """A long prompt, and the gaps between another request's tokens while it was computed."""

    prompt_tokens: int
    gaps_s: list[float]


@dataclass
class Measurements:
    """What calibration has measured so far."""

    prompts: dict[int, list[Record]] = field(default_factory=dict)
    """The requests that ran alone, by their prompts' length."""
    batches: dict[tuple[int, int], list[SteadyBatch]] = field(default_factory=dict)
    """The timed batches, by their size and their prompts' length."""
    mixed: list[SteadyBatch] = field(default_factory=list)
    """Batches of long prompts that ran while short prompts kept arriving."""
    interruptions: list[Interruption] = field(default_factory=list)
    template_tokens: int = 0
    """The tokens that the chat template adds to every prompt."""
    peak_running: int = 1
    is_peak_a_limit: bool = False
    block_tokens: int | None = None
    cache_tokens: int | None = None
    is_cache_reported: bool = False
    least_cache_tokens: int = 0
    """The most that the cache was seen to hold, if its limit was not found."""

    def own_tokens(self, record: Record) -> int:
        """The prompt's length without the chat template, whose cost goes into `request_ms`."""
        return max(1, (record.prompt_tokens or 0) - self.template_tokens)


class Measurer:
    """Runs the stages of calibration against one server."""

    def __init__(
        self,
        probe: Probe,
        bounds: Bounds,
        cache_tokens: int | None,
        on_progress: Callable[[str, float], None],
    ) -> None:
        """`cache_tokens` is from the server's metrics. `on_progress` takes a stage and a share."""
        self._probe = probe
        self._bounds = bounds
        self._on_progress = on_progress
        self._found = Measurements(cache_tokens=cache_tokens, is_cache_reported=bool(cache_tokens))

    async def run(self) -> Measurements:
        for _ in range(2):  # an engine's first requests are slow
            [record] = await self._probe.batch(1, SHORT_PROMPT_TOKENS, 2)
        self._found.template_tokens = max(0, (record.prompt_tokens or 0) - SHORT_PROMPT_TOKENS)
        stages = [
            ("Prompts", self._time_prompts, 3),
            ("Token budget", self._interrupt_answers, 1.5),
            ("Cache size", self._fill_cache, 0 if self._found.cache_tokens else 2),
            ("Batches and slots", self._time_batches, 3.5),
            ("Long contexts", self._time_contexts, 2),
        ]
        ends_at = self._probe.now() + self._bounds.budget_s
        for number, (name, stage, share) in enumerate(stages):
            if share:
                self._on_progress(name, number / len(stages))
                now, shares_left = self._probe.now(), sum(each[2] for each in stages[number:])
                self._stage_ends_at = now + (ends_at - now) * share / shares_left
                await stage()
        return self._found

    async def _time_prompts(self) -> None:
        longest = int(min(self._bounds.max_prompt_tokens, self._room_tokens))
        # Only a prompt of one token tells a request's fixed cost from the start of the curve.
        async for num_tokens in self._in_passes([1, *_doubling(SHORT_PROMPT_TOKENS, longest)]):
            job = self._probe.new_job(num_tokens, _OUTPUT_TOKENS)
            [record] = records = await self._probe.send([job])
            self._found.prompts.setdefault(num_tokens, []).append(record)
            self._note_batch(num_tokens, records)
            if num_tokens == max(self._found.prompts):
                self._longest_job = job
        await self._find_block_tokens()

    async def _find_block_tokens(self) -> None:
        """Finds the cache's block size, which divides the cached tokens of every prefix."""
        [piece] = self._longest_job.pieces
        counts = set()
        for number in range(_NUM_PREFIXES):
            prefix = Piece(piece.id, max(1, round(piece.num_tokens * 0.93**number)))
            [record] = await self._probe.send([Job(0, (prefix,), 1)])
            if record.cached_tokens is None or (number and not record.cached_tokens):
                break
            counts.add(record.cached_tokens)
        if len(counts - {0}) > 1:
            self._found.block_tokens = math.gcd(*counts)

    async def _interrupt_answers(self) -> None:
        """Sends a long prompt beside a running answer, whose gaps then show the prompt's chunks."""
        alone = self._found.prompts[min(self._found.prompts)][-1]
        lead_s = (alone.ttft_ms or 0) / 1000 + 4 * (alone.tpot_ms or 0) / 1000
        num_tokens = max(self._found.prompts)
        output_tokens = _OUTPUT_TOKENS + num_tokens // 256
        async for _ in self._while_time_lasts(range(_NUM_PASSES + 2), growth=1.5):
            answer = self._probe.new_job(SHORT_PROMPT_TOKENS, output_tokens)
            jobs = [answer, self._probe.new_job(num_tokens, 2, lead_s)]
            running, long = await self._probe.send(jobs)
            times_s, long_times_s = event_times_s(running), event_times_s(long)
            if not (times_s and long_times_s) or times_s[0] > long.arrived_s:
                lead_s *= 2
            elif times_s[-1] <= long_times_s[0]:
                output_tokens = min(3 * output_tokens, self._bounds.max_prompt_tokens)
            else:
                last = min(range(len(times_s)), key=lambda at: abs(times_s[at] - long_times_s[0]))
                gaps = [at for at in range(last) if times_s[at + 1] > long.arrived_s]
                gaps_s = [times_s[at + 1] - times_s[at] for at in gaps]
                self._found.interruptions.append(Interruption(self._found.own_tokens(long), gaps_s))

    async def _time_batches(self) -> None:
        """Times ever larger batches of short requests, until some have to wait for a slot."""
        found = self._found

        def sizes() -> Iterator[int]:
            candidates = range(2, self._bounds.max_concurrency + 1)
            fitting = (size for size in candidates if self._fits(size, SHORT_PROMPT_TOKENS))
            largest = max(fitting, default=2)
            # Kernels are fastest at powers of two, so some other sizes are timed too.
            ladder = sorted({*_doubling(2, largest), *(n for n in _ODD_BATCHES if n < largest)})
            return takewhile(lambda _: not found.is_peak_a_limit, ladder)

        async for size in self._while_time_lasts(sizes(), growth=2.5):
            await self._time_batch(size)
        timed = [size for size, _ in found.batches if size > 1]
        async for size in self._while_time_lasts(timed * (_NUM_PASSES - 1), growth=2):
            await self._time_batch(size)

    async def _time_contexts(self) -> None:
        """Times small batches of long prompts, alone and then while short prompts arrive."""
        found, probe = self._found, self._probe
        num_tokens = max(SHORT_PROMPT_TOKENS + 1, max(found.prompts) // 3)
        steps_each = max((len(each.gaps_s) for each in found.interruptions), default=3) / 3
        sizes = _doubling(2, min(found.peak_running, _MAX_LONG_BATCH))
        fitting = [size for size in sizes if self._fits(size, num_tokens)]
        async for size in self._in_passes(fitting):
            output_tokens = _OUTPUT_TOKENS + math.ceil(size * steps_each)
            jobs = [probe.new_job(num_tokens, output_tokens) for _ in range(size)]
            alone = self._note_batch(num_tokens, records := await probe.send(jobs))
            if not alone or size >= min(found.peak_running, self._bounds.max_concurrency):
                continue
            # The prompts are now cached, so the batch starts at once.
            lead_s = min(each.ended_ms - (each.ttft_ms or 0) for each in records) / 1000
            count = min(_NUM_MIXED_STEPS, self._bounds.max_concurrency - size)
            short = [
                probe.new_job(SHORT_PROMPT_TOKENS, 1, lead_s * n / count) for n in range(count)
            ]
            records = await probe.send([*jobs, *short])
            if (mixed := SteadyBatch.among(records[:size], records[size:])) and mixed.mixed_share:
                found.mixed.append(mixed)

    @property
    def _room_tokens(self) -> float:
        return (self._found.cache_tokens or math.inf) * _MAX_CACHE_SHARE

    def _fits(self, size: int, prompt_tokens: int) -> bool:
        """Whether the cache holds such a batch, with each request rounded up to whole blocks."""
        block = self._found.block_tokens or 1
        each = prompt_tokens + self._found.template_tokens + _OUTPUT_TOKENS
        return size * math.ceil((each + size // 6) / block) * block < self._room_tokens

    async def _time_batch(self, size: int) -> None:
        found, output_tokens = self._found, _OUTPUT_TOKENS + size // 6
        records = await self._probe.batch(size, SHORT_PROMPT_TOKENS, output_tokens)
        batch = self._note_batch(SHORT_PROMPT_TOKENS, records)
        if batch and batch.size >= found.peak_running:
            found.is_peak_a_limit &= batch.size == found.peak_running
            found.is_peak_a_limit |= batch.num_left_waiting > 0
            found.peak_running = batch.size

    def _note_batch(self, prompt_tokens: int, records: list[Record]) -> SteadyBatch | None:
        batch = SteadyBatch.among(records)
        if batch and batch.size <= _MAX_TIMED_BATCH:
            self._found.batches.setdefault((batch.size, prompt_tokens), []).append(batch)
        return batch

    async def _fill_cache(self) -> None:
        """Finds the cache's size. It sends new prompts, then repeats them until one is a miss."""
        sent: list[tuple[Job, Record]] = []
        longest, total_tokens = max(self._found.prompts), 0
        async for wanted_tokens in self._while_time_lasts(_doubling(4096, 2**26), growth=2):
            while total_tokens < wanted_tokens:
                num_tokens = min(longest, max(_MIN_FILLER_TOKENS, wanted_tokens // 32 + 1))
                [cold] = await self._probe.send([job := self._probe.new_job(num_tokens, 1)])
                sent.append((job, cold))
                total_tokens += num_tokens
            sent.reverse()  # newest first; the repeats below leave the last one the newest
            held_tokens = 0
            for job, cold in sent:
                [again] = await self._probe.send([job])
                is_fast = again.ended_ms < cold.ended_ms / 2
                found_tokens = again.cached_tokens
                found_tokens = job.prompt_tokens * is_fast if found_tokens is None else found_tokens
                held_tokens += found_tokens
                if found_tokens < job.prompt_tokens / 2:
                    # If even the newest is a miss, the server has no prefix cache to measure.
                    self._found.cache_tokens = None if job is sent[0][0] else held_tokens
                    return
            self._found.least_cache_tokens = held_tokens

    async def _in_passes(self, sizes: Iterable[int]) -> AsyncIterator[int]:
        """Yields growing sizes for two thirds of the stage's time, and then repeats them."""
        reached = []
        async for size in self._while_time_lasts(sizes, growth=2.2, share=2 / 3):
            reached.append(size)
            yield size
        async for size in self._while_time_lasts(reached * (_NUM_PASSES - 1), growth=2):
            yield size

    async def _while_time_lasts(
        self, items: Iterable[T], growth: float, share: float = 1.0
    ) -> AsyncIterator[T]:
        """Yields items while the next, at `growth` times the last one's duration, would fit."""
        now = self._probe.now()
        ends_at = now + (self._stage_ends_at - now) * share
        for item in items:
            started_at = now
            yield item
            now = self._probe.now()
            if now + growth * (now - started_at) > ends_at:
                return


def _doubling(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first *= 2
    yield last
