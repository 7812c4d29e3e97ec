"""What traffic has taught, beyond each backend's own state. It outlives any policy."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from policies.accounts import Accounts
from policies.costs.model import Estimate
from policies.costs.transfer import TransferCost
from policies.long_prefills import LongPrefills
from policies.output_lengths import OutputLengths
from policies.prefix_index import PrefixIndex
from policies.prompt_lengths import PromptLengths
from policies.survival import Survival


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
