"""What has been learnt from traffic, beyond each backend's own state. It outlives any policy."""

from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from policies.api import RateLimiter, Request
from policies.kv_cache.approximate import PrefixIndex
from policies.kv_cache.sessions import Sessions
from policies.predict.busy_share import BusyShare
from policies.predict.cost_model import CostEstimate
from policies.predict.fit import Sums
from policies.predict.lengths import OutputLengths, PromptLengths
from policies.predict.transfer import TransferCost


class SavedEstimates(Struct):
    """The part of the estimates that is slow to learn, as plain values for another process."""

    costs: tuple[Sums, float] | None
    transfer: tuple[float, float]
    prompt_samples: list[tuple[str | None, int, int]]


@dataclass
class Estimates:
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    sessions: Sessions = field(default_factory=Sessions)
    prompt_lengths: PromptLengths = field(default_factory=PromptLengths)
    output_lengths: OutputLengths = field(default_factory=OutputLengths)
    costs: CostEstimate = field(default_factory=CostEstimate)
    transfer_cost: TransferCost = field(default_factory=TransferCost)
    long_prefills: BusyShare = field(default_factory=BusyShare)
    """The mean number of backends that are past the harmless part of a prefill."""
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)

    def describe(self, request: Request) -> Request:
        """The request with its estimated lengths and its session."""
        lengths, model, size = self.prompt_lengths, request.model, request.prompt
        attachment_tokens = lengths.estimate_attachments(model, size) if size.attachments else 0
        prompt_tokens = lengths.estimate(model, size) + attachment_tokens
        if request.tokenized:
            prompt_tokens = request.tokenized.num_tokens or prompt_tokens
        max_wait_s = self.sessions.settings.max_wait_s
        request = replace(
            request,
            prompt_tokens=prompt_tokens,
            attachment_tokens=attachment_tokens,
            expected_output_tokens=self.output_lengths.expect(request),
            may_defer_until=max_wait_s and request.arrived_at + max_wait_s,
        )
        return replace(request, session=self.sessions.identify(request))

    def saved(self) -> SavedEstimates:
        costs = self.costs.costs
        return SavedEstimates(
            (self.costs.fit.sums, costs.step_budget) if costs else None,
            (self.transfer_cost.tokens, self.transfer_cost.seconds),
            self.prompt_lengths.samples(),
        )

    def restore(self, saved: SavedEstimates, now: float) -> None:
        if saved.costs:
            self.costs.restore(*saved.costs)
        self.transfer_cost.learn(*saved.transfer, now)
        for sample in saved.prompt_samples:
            self.prompt_lengths.learn(*sample)
