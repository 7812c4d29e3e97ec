"""A lease owns every counter of one request on one backend, from choice to last byte."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from policies.api.request import Request
from policies.predict.in_flight import InFlightRequest
from policies.scheduler.backend import Backend
from policies.scheduler.knowledge import Knowledge

Transition = Literal["start", "hand_over", "first_token", "finish", "fail", "release"]
ENDINGS: tuple[Transition, ...] = ("finish", "fail", "release")
TokenTimes = Mapping[int, Sequence[float]]


class Ledger(NamedTuple):
    """Where leases keep their counts, and whom they tell."""

    knowledge: Knowledge
    clock: Callable[[], float]
    on_change: Callable[[], None]
    on_transition: Callable[["Lease", Transition], None] | None = None
    is_remote: bool = False
    """Its leases mirror those of another replica."""


class Lease:
    """Of a whole request, or of the prefill of a split one."""

    def __init__(self, request: Request, backend: Backend, reason: str, ledger: Ledger) -> None:
        self.request = request
        self.backend = backend
        self.reason = reason
        self.forecast = forecast = backend.view.forecast(request, now := ledger.clock())
        self.cached_tokens = forecast.cached_tokens if forecast else backend.cached_tokens(request)
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        """Both as the backend counted them, if it served the request whole."""
        self._ledger = ledger
        self._uncached_tokens = request.prompt_tokens - self.cached_tokens
        self._sequence: InFlightRequest | None = None
        self._num_reports: int | None = None
        self._is_prefilling = self._is_released = False

        self._count(1)
        backend.peak_in_flight = max(backend.peak_in_flight, backend.num_in_flight)
        if request.stage != "prefill":
            ledger.knowledge.accounts.charge(request)
        self._begin(now)
        self._tell("start")

    @property
    def is_answering(self) -> bool:
        return self._sequence is not None and self._sequence.first_token_at is not None

    def mark_first_token(self, token_times: TokenTimes) -> None:
        """`token_times` goes on growing as the answer streams."""
        if self._is_prefilling and self._sequence:
            self._sequence.token_times = token_times
            self.backend.batch.first_token(self._sequence, now := self._ledger.clock())
            if precise := self.backend.precise:
                precise.note_computed(self.request, now)
            self._end_prefill()
            self._tell("first_token")
            self._ledger.on_change()

    def finish(self, prompt_tokens: int | None, output_tokens: int | None) -> None:
        """Releases a request that was served whole, and learns from the counts that are known."""
        if self._is_released:
            return
        request, knowledge = self.request, self._ledger.knowledge
        if request.stage != "prefill":
            self.prompt_tokens, self.output_tokens = prompt_tokens, output_tokens
            self._learn_lengths(prompt_tokens, output_tokens)
        # An engine holds a request's blocks while it runs, so they start to age only now.
        knowledge.prefix_index.store(self.backend.approximate, request, self.output_tokens or 0)
        if precise := self.backend.precise:
            precise.note_computed(request, self._ledger.clock())
        self._close("finish")

    def fail(self) -> None:
        """Releases a request that the backend refused or broke off."""
        if self._is_prefilling:
            knowledge = self._ledger.knowledge
            knowledge.prefix_index.retract(
                self.backend.approximate, self.request, self._cached_blocks
            )
            if self.request.stage != "prefill":
                knowledge.accounts.correct(self.request, 0)
        self._close("fail")

    def release(self) -> None:
        """Gives every counter back. Only the first ending counts."""
        self._close("release")

    def _begin(self, now: float) -> None:
        request, backend, forecast = self.request, self.backend, self.forecast
        self._cached_blocks = backend.approximate.cached_blocks(request)
        self._sequence = backend.batch.start(request, self.cached_tokens, forecast, now)
        self._is_prefilling = True
        backend.pending_prefill_tokens += self._uncached_tokens
        if forecast:
            backend.prefill_share.add(forecast.prefill_s, now)
            if request.stage == "prefill":
                backend.split_share.add(forecast.prefill_s, now)
            else:
                self._ledger.knowledge.long_prefills.note(
                    forecast.prefill_s, request.tpot_budget_s, now
                )
        # At once, so that a burst with one prefix follows its first request.
        self._place_prompt()

    def _place_prompt(self) -> None:
        backend = self.backend
        if self._sequence:
            self._sequence.is_remote = self._ledger.is_remote
        backend.unreported_tokens += self._uncached_tokens
        self._num_reports = backend.num_reports
        self._ledger.knowledge.prefix_index.store(backend.approximate, self.request)
        if backend.precise and not self._ledger.is_remote:
            self.reason += f"; {backend.precise.expect(self.request)}"

    def _learn_lengths(self, prompt_tokens: int | None, output_tokens: int | None) -> None:
        request, knowledge = self.request, self._ledger.knowledge
        if prompt_tokens and request.prompt.key_bytes and not request.prompt.other_tokens:
            knowledge.prompt_lengths.learn(request.model, request.prompt.text_bytes, prompt_tokens)
        if output_tokens:
            knowledge.output_lengths.learn(request, each := output_tokens // request.num_choices)
            knowledge.length_distributions[request.request_class.name].learn(each)
        used_tokens = (prompt_tokens or request.prompt_tokens) + (output_tokens or 0)
        knowledge.accounts.correct(request, used_tokens)

    def _close(self, how: Transition) -> None:
        if self._is_released:
            return
        self._is_released, backend = True, self.backend
        if self._is_prefilling:
            self._end_prefill()
        if self._sequence:
            backend.batch.end(self._sequence, self.output_tokens, self._ledger.clock())
        if backend.num_reports == self._num_reports:
            backend.unreported_tokens -= self._uncached_tokens
        if precise := backend.precise:
            precise.withdraw(self.request)
        self._count(-1)
        self._tell(how)
        self._ledger.on_change()

    def _count(self, change: int) -> None:
        """A split request is on two backends, yet it is one request."""
        self.backend.num_in_flight += change
        self.backend.num_remote += change * self._ledger.is_remote
        if self.request.stage != "prefill":
            knowledge = self._ledger.knowledge
            knowledge.num_in_flight += change
            knowledge.in_flight_by_class[name := self.request.request_class.name] += change
            if self._ledger.is_remote:
                knowledge.remote_by_class[name] += change

    def _end_prefill(self) -> None:
        self._is_prefilling = False
        self.backend.pending_prefill_tokens -= self._uncached_tokens

    def _tell(self, transition: Transition) -> None:
        if self._ledger.on_transition:
            self._ledger.on_transition(self, transition)
