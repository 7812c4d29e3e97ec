import asyncio

import pytest
from msgspec.structs import replace

from backends.simulated.profile import Profile
from tests.tokenlane.report.test_report import EXAMPLE
from tokenlane.lab.sweep import Sweep, Sweeper


class Formula:
    """Answers at once, with the gaps that a profile gives for the requests that are open."""

    def __init__(self, profile, is_alone=False):
        self.profile, self.is_alone, self.open = profile, is_alone, {}

    async def ask(self, number, job):
        self.open[number] = job.prompt_tokens + job.output_tokens // 2
        try:
            await asyncio.sleep(0)
            step_s = self.profile.decode_s(len(self.open), sum(self.open.values()))
            await asyncio.sleep(0 if job.output_tokens < 500 or self.is_alone else 3600)
        finally:
            del self.open[number]
        gaps_us = [round(step_s * 1e6)] * (job.output_tokens - 1)
        return replace(EXAMPLE, gaps_us=gaps_us, output_tokens=job.output_tokens)


@pytest.mark.parametrize(
    "sweep", [Sweep("prompt"), Sweep("concurrency"), Sweep("concurrency", load=0)]
)
async def test_the_crossover_is_where_the_batch_costs_as_much_as_the_weights(sweep):
    result = await Sweeper(sweep, Formula(Profile()), lambda: None).run()
    assert result.decode.step_ms == pytest.approx(6, rel=0.03)
    assert result.decode.crossover_answers == pytest.approx(6 / (0.006 + 1024 * 44e-6), rel=0.15)


@pytest.mark.parametrize(
    "sweep", [Sweep("prompt", load=0), Sweep("output", load=0), Sweep("concurrency", [4], load=0)]
)
async def test_no_crossover_is_stated_if_the_batch_never_varied(sweep):
    result = await Sweeper(sweep, Formula(Profile(), is_alone=True), lambda: None).run()
    assert result.points and result.decode is None
