"""A lease owns every counter of one request on one backend, from choice to last byte."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from policies.accounts import Accounts
from policies.backend import Backend
from policies.costs.model import Estimate
from policies.long_prefills import LongPrefills
from policies.output_lengths import OutputLengths
from policies.prefix_index import PrefixIndex
from policies.prompt_lengths import PromptLengths
from policies.request import Request
from policies.survival import Survival


@dataclass
class Knowledge:
    """What traffic has taught, beyond each backend's own state. It outlives any policy."""

    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    prompt_lengths: PromptLengths = field(default_factory=PromptLengths)
    output_lengths: OutputLengths = field(default_factory=OutputLengths)
    costs: Estimate = field(default_factory=Estimate)
    survival: defaultdict[str, Survival] = field(default_factory=lambda: defaultdict(Survival))
    long_prefills: LongPrefills = field(default_factory=LongPrefills)
    accounts: Accounts = field(default_factory=Accounts)
    num_in_flight: int = 0
    in_flight_by_class: Counter[str] = field(default_factory=Counter)


class Lease:
    def __init__(
        self,
        request: Request,
        backend: Backend,
        reason: str,
        knowledge: Knowledge,
        clock: Callable[[], float],
        on_change: Callable[[], None],
    ) -> None:
        self.request = request
        self.backend = backend
        self.reason = reason
        self.forecast = forecast = backend.view.forecast(request, now := clock())
        self.cached_tokens = forecast.cached_tokens if forecast else backend.cached_tokens(request)
        self._cached_blocks = backend.shadow.cached_blocks(request)
        self._stay = backend.activity.start(request, self.cached_tokens, forecast, now)
        self._output_tokens: int | None = None
        self._clock = clock
        self._uncached_tokens = request.prompt_tokens - self.cached_tokens
        self._num_reports = backend.num_reports
        self._knowledge = knowledge
        self._on_change = on_change
        self._is_prefilling = True
        self._is_released = False

        backend.num_in_flight += 1
        backend.peak_in_flight = max(backend.peak_in_flight, backend.num_in_flight)
        backend.pending_prefill_tokens += self._uncached_tokens
        backend.unreported_tokens += self._uncached_tokens
        knowledge.num_in_flight += 1
        knowledge.in_flight_by_class[request.request_class.name] += 1
        knowledge.accounts.charge(request)
        if forecast:
            knowledge.long_prefills.note(forecast.prefill_s, request.pace_s, now)
        # Stored at once, so that a burst with one prefix follows its first request.
        knowledge.prefix_index.store(backend.shadow, request)
        if backend.exact:
            self.reason += f"; {backend.exact.expect(request)}"

    def mark_first_token(self, token_times: Mapping[int, Sequence[float]]) -> None:
        """`token_times` goes on growing as the answer streams."""
        if self._is_prefilling:
            self._stay.token_times = token_times
            self.backend.activity.first_token(self._stay, self._clock())
            if exact := self.backend.exact:
                exact.note_computed(self.request, self._clock())
            self._end_prefill()
            self._on_change()

    def finish(self, prompt_tokens: int | None, output_tokens: int | None) -> None:
        """Releases a request that was served whole, and learns from the counts that are known."""
        if self._is_released:
            return
        request, knowledge = self.request, self._knowledge
        if prompt_tokens and request.prompt.key_bytes and not request.prompt.other_tokens:
            knowledge.prompt_lengths.learn(request.model, request.prompt.text_bytes, prompt_tokens)
        if output_tokens:
            knowledge.output_lengths.learn(request, each := output_tokens // request.num_choices)
            knowledge.survival[request.request_class.name].learn(each)
        self._output_tokens = output_tokens
        used_tokens = (prompt_tokens or request.prompt_tokens) + (output_tokens or 0)
        knowledge.accounts.correct(request, used_tokens)
        # An engine holds a request's blocks while it runs, so they start to age only now.
        knowledge.prefix_index.store(self.backend.shadow, request, output_tokens or 0)
        if exact := self.backend.exact:
            exact.note_computed(request, self._clock())
        self.release()

    def fail(self) -> None:
        """Releases a request that the backend refused or broke off."""
        if self._is_prefilling:
            index = self._knowledge.prefix_index
            index.retract(self.backend.shadow, self.request, self._cached_blocks)
            self._knowledge.accounts.correct(self.request, 0)
        self.release()

    def release(self) -> None:
        """Gives every counter back. Only the first call counts."""
        if self._is_released:
            return
        self._is_released = True
        if self._is_prefilling:
            self._end_prefill()
        self.backend.activity.end(self._stay, self._output_tokens, self._clock())
        self.backend.num_in_flight -= 1
        if self.backend.num_reports == self._num_reports:
            self.backend.unreported_tokens -= self._uncached_tokens
        if exact := self.backend.exact:
            exact.withdraw(self.request)
        self._knowledge.num_in_flight -= 1
        self._knowledge.in_flight_by_class[self.request.request_class.name] -= 1
        self._on_change()

    def _end_prefill(self) -> None:
        self._is_prefilling = False
        self.backend.pending_prefill_tokens -= self._uncached_tokens
