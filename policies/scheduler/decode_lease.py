"""The lease of a split request on its decode backend, which is taken before its prefill starts."""

from typing import NamedTuple

from policies.scheduler.lease import Lease, TokenTimes, Transition

# The first step of an answer follows the one that is under way when its blocks arrive.
_STEPS_TO_FIRST_TOKEN = 1.5


class DecodeLease(Lease):
    _handed_over_at: float | None = None

    def hand_over(self) -> None:
        """The prefill is done, and the backend is being asked to pull its blocks."""
        if self._is_released or self._handed_over_at is not None:
            return
        self._handed_over_at = now = self._ledger.clock()
        self._was_prefilling = bool(self.backend.batch.prefilling)
        if not self.request.streamed:  # its arrival will not show
            self._arrive({}, now)
        self._tell("hand_over")

    def mark_first_token(self, token_times: TokenTimes) -> None:
        if self._sequence or self._is_released:
            return
        now, inbound = self._ledger.clock(), self.backend.inbound
        if self._handed_over_at is not None:
            # From when the link came free, or a line of transfers would pass for a slow link.
            taken_s = now - max(self._handed_over_at, inbound.last_arrival_at)
            step_s = self.forecast.step_s if self.forecast else 0
            is_upper_bound = self._was_prefilling or bool(self.backend.batch.prefilling)
            self._learn_transfer(taken_s - _STEPS_TO_FIRST_TOKEN * step_s, is_upper_bound)
        inbound.last_arrival_at = now
        self._arrive(token_times, now)
        self._tell("first_token")
        self._ledger.on_change()

    def note_engine_wait(self, waited_s: float) -> None:
        """For a reply that is not streamed, only the engine can tell how long its blocks took."""
        if not self.request.streamed:
            self._learn_transfer(waited_s, self._was_prefilling)

    def _begin(self, now: float) -> None:
        self._count_inbound(1)

    def _arrive(self, token_times: TokenTimes, now: float) -> None:
        self._count_inbound(-1)
        self._sequence = self.backend.batch.take_over(self.request, token_times, now)
        self._place_prompt()

    def _learn_transfer(self, taken_s: float, is_upper_bound: bool) -> None:
        cost, now, tokens = self.backend.inbound.cost, self._ledger.clock(), self._uncached_tokens
        if not (is_upper_bound and cost.tokens and taken_s > tokens * cost.token_s(now)):
            cost.learn(tokens, max(0.0, taken_s), now)

    def _close(self, how: Transition) -> None:
        if not (self._sequence or self._is_released):
            self._count_inbound(-1)
            self._ledger.knowledge.accounts.correct(self.request, 0)
        super()._close(how)

    def _count_inbound(self, change: int) -> None:
        inbound = self.backend.inbound
        inbound.num_requests += change
        inbound.tokens += change * self._uncached_tokens


class SplitLeases(NamedTuple):
    prefill: Lease
    decode: DecodeLease

    def release(self) -> None:
        self.prefill.release()
        self.decode.release()
