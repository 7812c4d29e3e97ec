"""Sends chosen requests to one server, and infers its step times from the tokens' times."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, count
from typing import NamedTuple

from tokenlane.lab.jobs import Job, LabError, Piece
from tokenlane.lab.load import Load
from tracing.records import Record

_MIN_STEPS = 6


class Probe:
    """A client for measurements, in which any failed request is an error."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._numbers = count()

    def now(self) -> float:
        return time.monotonic()

    def new_job(self, prompt_tokens: int, output_tokens: int, at_s: float = 0.0) -> Job:
        """Makes a job whose prompt shares no prefix with any other."""
        return Job(at_s, (Piece.unique(next(self._numbers), prompt_tokens),), output_tokens)

    async def send(self, jobs: Sequence[Job]) -> list[Record]:
        """Sends each job `at_s` seconds from now. The first failure cancels the others."""
        tasks = [asyncio.create_task(self._ask(job)) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def batch(self, size: int, prompt_tokens: int, output_tokens: int) -> list[Record]:
        return await self.send([self.new_job(prompt_tokens, output_tokens) for _ in range(size)])

    async def _ask(self, job: Job) -> Record:
        if job.at_s:
            await asyncio.sleep(job.at_s)
        if (record := await self._load.ask(next(self._numbers), job)).error:
            size = f"{job.prompt_tokens} + {job.output_tokens} tokens"
            raise LabError(f"a request of {size} failed: {self._load.run.first_error}")
        return record


def event_times_s(record: Record) -> list[float]:
    """The times of a stream's events, on the run's clock. It is empty if no text came."""
    if record.ttft_ms is None:
        return []
    first_s = record.arrived_s + record.ttft_ms / 1000
    return list(accumulate((gap / 1e6 for gap in record.gaps_us), initial=first_s))


class SteadyBatch(NamedTuple):
    """Requests that decoded together, from the last one's first token to the first one's end."""

    size: int
    context_tokens: float
    step_s: float
    num_left_waiting: int
    """The requests that were sent before that stretch, and did not start during it."""
    mixed_share: float
    """The share of its steps that also computed one of the short prompts sent beside it."""

    @classmethod
    def among(
        cls, records: Sequence[Record], beside: Sequence[Record] = ()
    ) -> "SteadyBatch | None":
        """Finds that stretch in the records, or gives None if it was too short to time."""
        streams = [(record, times) for record in records if (times := event_times_s(record))]
        if not streams:
            return None
        first_ended, token_times = min(streams, key=lambda stream: stream[1][-1])
        # A request that takes the first one's slot may seem to start just before that one ends.
        end_s = token_times[max(0, len(token_times) - 2)]
        running = [(record, times) for record, times in streams if times[0] < end_s]
        start_s = max((times[0] for _, times in running), default=end_s)
        seen = token_times[bisect_left(token_times, start_s) + 1 : -1]
        if len(seen) <= _MIN_STEPS or seen[0] == seen[-1]:
            return None
        tokens_per_event = max(1, (first_ended.output_tokens or 0) / len(token_times))
        middle_s = seen[len(seen) // 2]
        context_tokens = sum(
            (record.prompt_tokens or 0) + bisect_left(times, middle_s) * tokens_per_event
            for record, times in running
        )
        step_s = (seen[-1] - seen[0]) / (len(seen) - 1) / tokens_per_event
        num_waiting = sum(r.arrived_s < start_s and times[0] >= end_s for r, times in streams)
        # Those answers end with their first token, which comes with a step of the batch.
        after_s, until_s = seen[0] + step_s / 2, seen[-1] + step_s / 2
        num_mixed = sum(after_s < at <= until_s for each in beside for at in event_times_s(each))
        mixed_share = min(1, num_mixed / (len(seen) - 1))
        return cls(len(running), context_tokens, step_s, num_waiting, mixed_share)
