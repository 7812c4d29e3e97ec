"""What traffic has taught, beyond each backend's own state. It outlives any policy."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from policies.api import Request
from policies.kv_cache.approximate import PrefixIndex
from policies.kv_cache.sessions import Sessions
from policies.predict.cost_model import Estimate
from policies.predict.fit import Sums
from policies.predict.length_distribution import LengthDistribution
from policies.predict.long_prefills import LongPrefills
from policies.predict.output_lengths import OutputLengths
from policies.predict.prompt_lengths import PromptLengths
from policies.predict.transfer import TransferCost


class Lessons(Struct):
    """The part of the knowledge that is slow to learn, as plain values for another process."""

    costs: tuple[Sums, float] | None
    transfer: tuple[float, float]
    prompt_samples: list[tuple[str | None, int, int]]
    answer_lengths: dict[str, list[float]]


@dataclass
class Knowledge:
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    sessions: Sessions = field(default_factory=Sessions)
    prompt_lengths: PromptLengths = field(default_factory=PromptLengths)
    output_lengths: OutputLengths = field(default_factory=OutputLengths)
    costs: Estimate = field(default_factory=Estimate)
    transfer_cost: TransferCost = field(default_factory=TransferCost)
    length_distributions: defaultdict[str, LengthDistribution] = field(
        default_factory=lambda: defaultdict(LengthDistribution)
    )
    long_prefills: LongPrefills = field(default_factory=LongPrefills)

    def describe(self, request: Request) -> Request:
        """The request with its estimated lengths and its session."""
        prompt_tokens = self.prompt_lengths.estimate(request.model, request.prompt)
        if request.tokenized:
            prompt_tokens = request.tokenized.num_tokens or prompt_tokens
        max_wait_s = self.sessions.settings.max_wait_s
        request = replace(
            request,
            prompt_tokens=prompt_tokens,
            expected_output_tokens=self.output_lengths.expect(request),
            may_defer_until=max_wait_s and request.arrived_at + max_wait_s,
        )
        return replace(request, session=self.sessions.identify(request))

    def lessons(self) -> Lessons:
        costs = self.costs.costs
        return Lessons(
            (self.costs.fit.sums, costs.step_budget) if costs else None,
            (self.transfer_cost.tokens, self.transfer_cost.seconds),
            self.prompt_lengths.samples(),
            {name: each.counts for name, each in self.length_distributions.items()},
        )

    def take_lessons(self, lessons: Lessons, now: float) -> None:
        if lessons.costs:
            self.costs.restore(*lessons.costs)
        self.transfer_cost.learn(*lessons.transfer, now)
        for sample in lessons.prompt_samples:
            self.prompt_lengths.learn(*sample)
        for name, counts in lessons.answer_lengths.items():
            self.length_distributions[name].restore(counts)
