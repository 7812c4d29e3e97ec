"""What one backend is computing: the requests in prefill, and those in decode.

What the proxy cannot see, such as the progress of a reply that is not streamed, it predicts.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from policies.api.backend import Forecast
from policies.api.request import Request
from policies.predict.answer_growth import AnswerGrowth
from policies.predict.cost_model import CostEstimate, CostModel
from policies.predict.cost_samples import CostSampler, InFlightRequest, WorkTotals
from policies.predict.step_time import Costs, attention_pairs

# A line of prompts that never empties is cut into samples of this many.
_PREFILLS_PER_SAMPLE = 4
# A first token this many times later than predicted is taken to be hidden, not still to come.
_OVERDUE = 4
_MAX_STRIDE = 8
_NO_CAP = 1 << 20
_NUM_STREAMS = 4
# In a smaller batch, requests come and go too much for the engine's count to time its steps.
_MIN_COUNTED_BATCH = 8
# Until there is a cost model, a prefill whose end cannot be seen is taken to run at this speed.
_NOMINAL_TOKEN_S = 50e-6
# An engine with room starts a request within this time, once the step under way has ended.
_START_S = 0.1


class BatchState:
    def __init__(self, fleet: CostEstimate) -> None:
        self.learn_afresh(fleet)
        self.prefilling: OrderedDict[InFlightRequest, None] = OrderedDict()
        self._first: InFlightRequest | None = None
        """The prefill that the engine is working on, which is the only one with exact times."""
        self.queued_s = 0.0
        """The time that the prefills behind it will take."""
        self.decoding: dict[InFlightRequest, None] = {}
        self.num_foreign = 0
        """The requests of other clients, which are taken to be in decode."""
        self.prefill_tokens = 0
        """The uncached prompt tokens of the requests in prefill."""
        self.steps = 0.0
        """The predicted number of steps so far, from which unseen output is counted."""
        self.tightest_tpot_s = math.inf
        """A lower bound on the TPOT targets of its requests."""

        self._recent_streams: deque[Sequence[float]] = deque(maxlen=_NUM_STREAMS)
        self._num_decoding = self._num_starting = 0
        """The sequences in decode, and in prefill. A request has one for each choice."""
        self._context_tokens = self._waiting_tokens = 0.0
        self._at = self._answer_seconds = self._context_token_seconds = self._alive_at = 0.0
        self._prefills, self._prefill_tokens, self._attention_pairs = 0, 0.0, 0.0
        self._attachment_tokens = 0.0
        self._stretch_start: WorkTotals | None = None
        self._growth = AnswerGrowth()
        self._made_tokens, self._allowed_tokens = 0.0, 0
        """The output of its requests so far, and the most that `max_tokens` allows them."""
        self._extra_tokens = 0
        self._counted: tuple[int, float] | None = None
        """The engine's count of output tokens at its last report, and `_answer_seconds` then."""
        self._counted_step_s: float | None = None

    def learn_afresh(self, fleet: CostEstimate) -> None:
        self.model = CostModel(fleet)
        self.sampler = CostSampler(self.model)

    @property
    def sequences(self) -> Iterator[InFlightRequest]:
        return chain(self.decoding, self.prefilling)

    def sample(self, most: int) -> tuple[list[InFlightRequest], float]:
        """Up to `most` requests, and how many each stands for. Of many, it takes the newest."""
        if (total := len(self.decoding) + len(self.prefilling)) <= most:
            return list(self.sequences), 1.0
        taken = list(
            islice(reversed(self.prefilling), most * (total - len(self.decoding)) // total)
        )
        stride = min(_MAX_STRIDE, len(self.decoding) // (most - len(taken) or 1) or 1)
        taken += islice(reversed(self.decoding), 0, stride * (most - len(taken)), stride)
        return taken, total / len(taken)

    def forecast(
        self, request: Request, cached_tokens: int, excess: float, fill: float, now: float
    ) -> Forecast | None:
        """How the request would fare here, or None until there is a cost model.

        `excess` is the share of the running requests that must end before it can start.
        """
        self.advance(now)
        if (costs := self.model.costs) is None:
            return None
        prompt_tokens, answer_tokens = request.prompt_tokens, request.expected_output_tokens
        tokens = prompt_tokens - cached_tokens
        size = self._num_decoding + self.num_foreign + self._num_starting
        context_tokens = self._context_tokens + self._waiting_tokens
        prefill_s = costs.prefill_s(tokens, prompt_tokens, size, context_tokens)
        prefill_s += min(tokens, request.attachment_tokens) * costs.attachment_token_s
        prefill_steps, choices = costs.prefill_steps(tokens), request.num_choices
        own_tokens = choices * (prompt_tokens + answer_tokens / 2)
        step_s = costs.decode_s(size, context_tokens)
        own_s = costs.decode_s(size + choices, context_tokens + own_tokens) - step_s

        wait_s = self.queued_s
        if first := self._first:  # one that is overdue gets half as long again
            wait_s += max(first.due_at - now, (now - first.due_at) / 2)
        wait_s += min(1, excess) * answer_tokens * step_s
        ttft_s = wait_s + costs.request_s + prefill_s + prefill_steps * step_s
        return Forecast(
            cached_tokens,
            wait_s,
            prefill_s,
            prefill_steps,
            ttft_s,
            step_s + own_s,
            own_s,
            costs.decode_s(choices, own_tokens),
            costs.token_s,
            fill,
        )

    def is_prefilling(self, num_running: int, now: float) -> bool:
        """Whether a prompt is being computed, or was sent so lately that it may not have begun."""
        first = self._first
        is_young = first is not None and now < max(first.due_at, first.at_dispatch.at + _START_S)
        return is_young or self._num_decoding < num_running

    def step_s(self, costs: Costs, scale: float = 1.0) -> float:
        """The time of a decode step, if the batch were `scale` times as large."""
        size = self._num_decoding + self.num_foreign
        return costs.decode_s(scale * size, scale * self._context_tokens)

    @property
    def tokens_to_come(self) -> float:
        """How much more of the cache its answers will take, before enough of them have ended."""
        num_answers = self._num_decoding + self._num_starting
        to_come = self._growth.tokens_to_come(
            num_answers, self._made_tokens, self._extra_tokens, self._at
        )
        return min(to_come, max(0.0, self._allowed_tokens - self._made_tokens))

    @property
    def mean_prompt_tokens(self) -> float:
        """Of the requests that are decoding."""
        return max(0.0, self._context_tokens - self._made_tokens) / max(1, len(self.decoding))

    def expect_length(self, sequence: InFlightRequest, output_tokens: float) -> None:
        """Notes how long a request's answers are likely to be, if that is above the mean."""
        extra_tokens = max(0, int(output_tokens - self._growth.mean_tokens))
        sequence.extra_tokens = extra_tokens * sequence.request.num_choices
        self._extra_tokens += sequence.extra_tokens

    def newest_tokens(self, num_requests: int) -> int:
        """The tokens that the newest requests must compute, if they wait or were pre-empted."""
        newest = islice(chain(reversed(self.prefilling), reversed(self.decoding)), num_requests)
        return sum([each.prefill_tokens + len(each.events or ()) for each in newest])

    def take_count(self, output_tokens: int | None, now: float) -> None:
        """Takes the engine's count of tokens, which shows how fast unseen answers advance."""
        self.advance(now)
        before, self._counted_step_s = self._counted, None
        self._counted = None if output_tokens is None else (output_tokens, self._answer_seconds)
        num_made = (output_tokens or 0) - before[0] if before else 0
        if before and num_made > 0 and self._num_decoding >= _MIN_COUNTED_BATCH:
            self._counted_step_s = (self._answer_seconds - before[1]) / num_made

    def tokens_made(self, sequence: InFlightRequest) -> float:
        if sequence.events:
            return 1 + (len(sequence.events) - 1) * self.sampler.tokens_per_event
        return 1 + self.steps - sequence.steps_before

    def token_due_at(self, can_see_all: bool) -> float | None:
        """When the longest-awaited token was predicted. None if none that would show is awaited."""
        shown = (
            s for s in self.sequences if can_see_all or (s.request.streamed and not s.is_remote)
        )
        return min((sequence.due_at for sequence in shown), default=None)

    def some_streams(self) -> list[Sequence[float]]:
        """The event times of its oldest streams and of those that ended last."""
        running = [
            sequence.events for sequence in islice(self.decoding, _NUM_STREAMS) if sequence.events
        ]
        return [*running, *self._recent_streams]

    def pending_prefill_tokens(self, now: float) -> int:
        if self._first and not self._first.request.streamed:
            self.advance(now)  # no first token will show that its prefill has ended
        return self.prefill_tokens

    def advance(self, now: float) -> None:
        while (first := self._first) and now >= first.due_at and self._is_past_prefill(first, now):
            moment = max(self._at, first.due_at)
            self._run_until(moment)
            self._start_decode(first, moment)
        if self.prefilling or self.decoding:
            self._run_until(now)
        else:
            self._at, self.tightest_tpot_s = now, math.inf
            if self.model.is_unlike_fleet:
                self.model.note_idle(now)

    # The transitions of a lease.

    def start(
        self, request: Request, cached_tokens: int, ahead: Forecast | None, now: float
    ) -> InFlightRequest:
        self.advance(now)
        reading = self._read()
        if not self.prefilling:
            self._end_stretch(reading)
        starts_at = max(now, self._first.due_at) + self.queued_s if self._first else now
        tokens = request.prompt_tokens - cached_tokens
        unseen_s = 0 if request.streamed else tokens * _NOMINAL_TOKEN_S
        sequence = InFlightRequest(
            request,
            tokens,
            attention_pairs(tokens, request.prompt_tokens),
            reading,
            starts_at,
            starts_at + (ahead.ttft_s - ahead.wait_s if ahead else unseen_s),
            ahead.prefill_steps if ahead else 1,
            request.tpot_allowance_s,
        )
        sequence.attachment_tokens = min(tokens, request.attachment_tokens)
        self.prefilling[sequence] = None
        self._num_starting += request.num_choices
        self._growth.note_start(request.num_choices, now)
        self._allowed_tokens += _allowed_tokens(request)
        if self._first:
            self.queued_s += sequence.due_at - sequence.starts_at
        else:
            self._first = sequence
        self.tightest_tpot_s = min(self.tightest_tpot_s, sequence.tpot_target_s or math.inf)
        self._waiting_tokens += request.prompt_tokens
        self.prefill_tokens += tokens
        return sequence

    def take_over(
        self, request: Request, token_times: Mapping[int, Sequence[float]], now: float
    ) -> InFlightRequest:
        """Adds a request whose prompt another backend computed."""
        self.advance(now)
        self._alive_at = now
        sequence = InFlightRequest(
            request, 0, 0, self._read(), now, now, 1, request.tpot_allowance_s, token_times
        )
        sequence.events = next(iter(token_times.values()), None)
        self.tightest_tpot_s = min(self.tightest_tpot_s, sequence.tpot_target_s or math.inf)
        self._allowed_tokens += _allowed_tokens(request)
        self._add_to_batch(sequence, now)
        return sequence

    def first_token(self, sequence: InFlightRequest, now: float) -> None:
        self.advance(now)
        self._alive_at = now
        sequence.events = next(iter(sequence.token_times.values()), None)
        if sequence.first_token_at is not None:
            sequence.first_token_at = now
            return
        # Engines work in order, so those ahead are done too, though they have not shown it.
        while self._first and sequence.first_token_at is None:
            self._start_decode(self._first, now)
        start, reading = self._stretch_start, self._read()
        if not self.prefilling or (
            start and reading.prefills - start.prefills >= _PREFILLS_PER_SAMPLE
        ):
            # Word from another replica comes late, which would spoil a sample with no witness.
            self._end_stretch(reading, ends_in_first_token=not sequence.is_remote)

    def end(self, sequence: InFlightRequest, output_tokens: int | None, now: float) -> None:
        """Removes a request. `output_tokens` is known if it was served whole."""
        self.advance(now)
        request = sequence.request
        if output_tokens is not None:
            self._alive_at = now
        if sequence.first_token_at is None:
            self._start_decode(sequence, now)
            self._stretch_start = None  # how much of its prompt was computed is unknown
        elif sequence.events and not self.prefilling:
            self._end_stretch(self._read())
        if sequence.events:
            self._recent_streams.append(sequence.events)
            if output_tokens and output_tokens > request.num_choices:
                num_events = sum(map(len, sequence.token_times.values()))
                self.sampler.count_events(output_tokens, num_events)
        elif output_tokens is not None and request.stage == "whole" and not sequence.is_remote:
            self.sampler.whole_reply(
                sequence, self._read(), max(1, output_tokens / request.num_choices)
            )
        del self.decoding[sequence]
        self._num_decoding -= request.num_choices
        self._allowed_tokens -= _allowed_tokens(request)
        self._extra_tokens -= sequence.extra_tokens
        self._growth.note_end(request.num_choices, steps := self.steps - sequence.steps_before)
        self._made_tokens -= steps * request.num_choices
        self._context_tokens -= request.prompt_tokens + steps * request.num_choices
        if not self.decoding:
            self._context_tokens = self._made_tokens = 0.0  # rid of rounding

    # Bookkeeping.

    def _is_past_prefill(self, sequence: InFlightRequest, now: float) -> bool:
        """Whether a prefill that is due has ended, although no first token has shown it."""
        if not sequence.request.streamed:
            return True
        allowed_s = max(
            sequence.due_at - sequence.starts_at, (sequence.request.targets.ttft_ms or 0) / 1000
        )
        if now < sequence.due_at + _OVERDUE * allowed_s:
            return False
        # With no sign of life since, the backend may be hung, and its wait should go on growing.
        latest = (other.events[-1] for other in self.decoding if other.events)
        return max(self._alive_at, max(latest, default=0)) > sequence.due_at

    def _start_decode(self, sequence: InFlightRequest, now: float) -> None:
        del self.prefilling[sequence]
        self._num_starting -= sequence.request.num_choices
        if sequence is not self._first:
            self.queued_s -= sequence.due_at - sequence.starts_at
        elif following := next(iter(self.prefilling), None):
            duration_s = following.due_at - following.starts_at
            following.starts_at, following.due_at = now, now + duration_s
            self._first, self.queued_s = following, max(0.0, self.queued_s - duration_s)
        else:
            self._first, self.queued_s = None, 0.0
        self._waiting_tokens -= sequence.request.prompt_tokens
        self.prefill_tokens -= sequence.prefill_tokens
        self._prefills += 1
        self._prefill_tokens += sequence.prefill_tokens
        self._attention_pairs += sequence.attention_pairs
        self._attachment_tokens += sequence.attachment_tokens
        self._add_to_batch(sequence, now)

    def _add_to_batch(self, sequence: InFlightRequest, now: float) -> None:
        self.decoding[sequence] = None
        sequence.first_token_at, sequence.steps_before = now, self.steps
        self._context_tokens += sequence.request.prompt_tokens
        self._num_decoding += sequence.request.num_choices

    def _run_until(self, now: float) -> None:
        elapsed_s, self._at = now - self._at, now
        self._answer_seconds += (self._num_decoding + self.num_foreign) * elapsed_s
        step_s = self._counted_step_s
        if not step_s and (costs := self.model.costs):
            step_s = self.step_s(costs)
            if first := self._first:
                step_s = max(step_s, (first.due_at - first.starts_at) / first.prefill_steps)
        steps = elapsed_s / step_s if step_s else 0.0
        self._growth.note_made(added_tokens := steps * self._num_decoding)
        self._made_tokens += added_tokens
        self._context_token_seconds += (self._context_tokens + added_tokens / 2) * elapsed_s
        self._context_tokens += added_tokens
        self.steps += steps

    def _read(self) -> WorkTotals:
        tokens, pairs = self._prefill_tokens, self._attention_pairs
        attachment_tokens = self._attachment_tokens
        if (first := self._first) and first.starts_at < self._at < first.due_at:
            share = (self._at - first.starts_at) / (first.due_at - first.starts_at)
            tokens += share * first.prefill_tokens
            pairs += share * first.attention_pairs
            attachment_tokens += share * first.attachment_tokens
        return WorkTotals(
            self._at,
            self._answer_seconds,
            self._context_token_seconds,
            self._prefills,
            tokens,
            pairs,
            attachment_tokens,
        )

    def _end_stretch(self, reading: WorkTotals, ends_in_first_token: bool = False) -> None:
        if self._stretch_start and self.decoding:
            self.sampler.stretch(self._stretch_start, reading, self.decoding, ends_in_first_token)
        self._stretch_start = reading


def _allowed_tokens(request: Request) -> int:
    return request.num_choices * (_NO_CAP if request.max_tokens is None else request.max_tokens)
