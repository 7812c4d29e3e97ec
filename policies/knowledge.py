"""What traffic has taught, beyond each backend's own state. It outlives any policy."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from policies.accounts import Accounts
from policies.costs.fit import Sums
from policies.costs.model import Estimate
from policies.costs.transfer import TransferCost
from policies.long_prefills import LongPrefills
from policies.output_lengths import OutputLengths
from policies.prefix_index import PrefixIndex
from policies.prompt_lengths import PromptLengths
from policies.survival import Survival


class Lessons(Struct):
    """The part that is slow to learn, as plain values for another process."""

    costs: tuple[Sums, float] | None
    transfer: tuple[float, float]
    prompt_samples: list[tuple[str | None, int, int]]
    answer_lengths: dict[str, list[float]]


@dataclass
class Knowledge:
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    prompt_lengths: PromptLengths = field(default_factory=PromptLengths)
    output_lengths: OutputLengths = field(default_factory=OutputLengths)
    costs: Estimate = field(default_factory=Estimate)
    transfer_cost: TransferCost = field(default_factory=TransferCost)
    survival: defaultdict[str, Survival] = field(default_factory=lambda: defaultdict(Survival))
    long_prefills: LongPrefills = field(default_factory=LongPrefills)
    accounts: Accounts = field(default_factory=Accounts)
    num_in_flight: int = 0
    in_flight_by_class: Counter[str] = field(default_factory=Counter)
    remote_by_class: Counter[str] = field(default_factory=Counter)
    """Of those, the requests of other replicas."""

    def lessons(self) -> Lessons:
        costs = self.costs.costs
        return Lessons(
            costs and (self.costs.fit.sums, costs.step_budget),
            (self.transfer_cost.tokens, self.transfer_cost.seconds),
            self.prompt_lengths.samples(),
            {name: survival.counts for name, survival in self.survival.items()},
        )

    def take_lessons(self, lessons: Lessons, now: float) -> None:
        if lessons.costs:
            self.costs.restore(*lessons.costs)
        self.transfer_cost.learn(*lessons.transfer, now)
        for sample in lessons.prompt_samples:
            self.prompt_lengths.learn(*sample)
        for name, counts in lessons.answer_lengths.items():
            self.survival[name].counts = counts
            self.survival[name].renew()
