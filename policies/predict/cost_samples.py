"""Turns stretches of a backend's time into samples for its cost model.

A stream that runs through a stretch is its witness: it got one token a step, so it tells how much
of the time went on steps and how much on prefill, even if a prompt sat in the engine's queue.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise

from msgspec import Struct

from policies.api.request import Request
from policies.predict.cost_model import CostModel
from policies.predict.step_time import Work

_NUM_WITNESSES, _MAX_ASKED = 3, 64
_MIN_EVENTS = 4
# With more, a sample would measure the proxy and not the backend.
_MAX_LAG_SHARE = 0.1
# Once the fleet has this many samples, a backend gives one of each kind in this time at most.
_ENOUGH_SAMPLES = 32
_SAMPLE_INTERVAL_S = 0.1


class WorkTotals(Struct, frozen=True, gc=False):
    """A backend's running totals at one moment."""

    at: float
    answer_seconds: float
    context_token_seconds: float
    prefills: int
    prefill_tokens: float
    attention_pairs: float
    attachment_tokens: float


class InFlightRequest(Struct, eq=False):
    """A request that a backend is computing, first in prefill and then in decode."""

    request: Request
    prefill_tokens: int
    attention_pairs: float
    at_dispatch: WorkTotals
    starts_at: float
    due_at: float
    """When its prefill should start and end."""
    prefill_steps: int
    tpot_target_s: float | None

    token_times: Mapping[int, Sequence[float]] = {}
    """The times of each choice's events. The relay appends to them, so they cost nothing here."""
    events: Sequence[float] | None = None
    """The times of the first choice's events, once it has one."""
    first_token_at: float | None = None
    """When the first token was seen, or else when it was predicted."""
    steps_before: float = 0.0
    is_remote: bool = False
    """Another replica relays it, so its tokens never show here."""
    attachment_tokens: float = 0.0
    """The part of `prefill_tokens` that goes through an encoder."""
    extra_tokens: int = 0
    """How much longer than the mean its output is expected to be."""


class CostSampler:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._sampled_at = dict.fromkeys(("prefill", "decode", "whole"), float("-inf"))
        self._num_tokens = self._num_events = 1.0
        self.tokens_per_event = 1.0

    def count_events(self, num_tokens: int, num_events: int) -> None:
        self._num_tokens = 0.95 * self._num_tokens + num_tokens
        self._num_events = 0.95 * self._num_events + num_events
        self.tokens_per_event = self._num_tokens / self._num_events

    def stretch(
        self,
        start: WorkTotals,
        end: WorkTotals,
        answers: Iterable[InFlightRequest],
        ends_in_first_token: bool,
    ) -> None:
        prefill_tokens = end.prefill_tokens - start.prefill_tokens
        if not self._is_due(kind := "prefill" if prefill_tokens else "decode", end.at):
            return
        events = _witnessed(answers, start.at, end.at)
        if not prefill_tokens:
            if len(events) > _MIN_EVENTS:  # the first is from before the stretch
                steps = (len(events) - 2) * self.tokens_per_event
                self._learn(kind, self._work(start, end, 0, steps), events[-1] - events[1], end.at)
        elif len(events) > 1:
            work = self._work(start, end, 1, (len(events) - 1) * self.tokens_per_event)
            self._learn(kind, work, end.at - start.at, end.at, self._step_budget(work, events))
        elif ends_in_first_token:
            work = self._work(start, end, 1, 1 + self._full_steps(prefill_tokens))
            self._learn(kind, work, end.at - start.at, end.at)

    def whole_reply(self, sequence: InFlightRequest, end: WorkTotals, num_tokens: float) -> None:
        """Samples a reply that was not streamed, whose usage tells how many steps it took."""
        if self._is_due("whole", end.at):
            work = self._work(
                sequence.at_dispatch, end, 1, num_tokens + self._full_steps(sequence.prefill_tokens)
            )
            self._learn("whole", work, end.at - sequence.at_dispatch.at, end.at)

    def _is_due(self, kind: str, now: float) -> bool:
        is_new = self._model.fleet.fit.num_samples < _ENOUGH_SAMPLES
        return is_new or now - self._sampled_at[kind] >= _SAMPLE_INTERVAL_S

    def _learn(
        self, kind: str, work: Work, duration_s: float, now: float, step_budget: float | None = None
    ) -> None:
        fleet = self._model.fleet
        if duration_s <= 0 or fleet.lag_s(now - duration_s, now) >= _MAX_LAG_SHARE * duration_s:
            return
        self._sampled_at[kind] = now
        try:
            self._model.learn(work, duration_s, now, step_budget)
        except Exception as error:  # the batch state is in mid-update, and must finish it
            fleet.on_error(error)

    def _work(self, start: WorkTotals, end: WorkTotals, requests: int, steps: float) -> Work:
        elapsed_s, tokens = (
            (end.at - start.at) or math.inf,
            end.prefill_tokens - start.prefill_tokens,
        )
        prefill_steps = max(end.prefills - start.prefills, 1 + self._full_steps(tokens))
        return Work(
            requests,
            steps,
            (end.answer_seconds - start.answer_seconds) / elapsed_s,
            (end.context_token_seconds - start.context_token_seconds) / elapsed_s,
            min(steps, prefill_steps) if tokens > 0 else 0,
            tokens,
            end.attention_pairs - start.attention_pairs,
            end.attachment_tokens - start.attachment_tokens,
        )

    def _full_steps(self, prefill_tokens: float) -> float:
        costs = self._model.costs
        return prefill_tokens // costs.step_budget if costs else 0

    def _step_budget(self, work: Work, events: Sequence[float]) -> float | None:
        """The engine's token budget, judged from the number of steps that a long prefill slowed."""
        if (costs := self._model.costs) is None or not work.steps:
            return None
        step_s = costs.decode_s(work.num_decoding, work.context_tokens)
        if work.prefill_tokens * costs.token_s < 4 * step_s:
            return None
        slow_s = 1.5 * step_s * self.tokens_per_event
        num_slow = sum(later - earlier > slow_s for earlier, later in pairwise(events))
        if num_slow > 1:
            return work.prefill_tokens / ((num_slow - 0.5) * self.tokens_per_event)
        return work.prefill_tokens if num_slow and work.prefill_tokens > costs.step_budget else None


def _witnessed(answers: Iterable[InFlightRequest], start: float, end: float) -> Sequence[float]:
    """The busiest witness's events from the last before `start`. A quieter one was held back."""
    witnesses = (
        sequence.events
        for sequence in islice(answers, _MAX_ASKED)
        if sequence.events and sequence.events[0] <= start
    )
    seen = [
        events[bisect_right(events, start) - 1 : bisect_right(events, end)]
        for events in islice(witnesses, _NUM_WITNESSES)
    ]
    return max(seen, key=len, default=())
