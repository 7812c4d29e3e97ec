"""What one backend is computing: the requests in prefill, and those in decode.

What the proxy cannot see, such as the progress of a reply that is not streamed, it predicts.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from policies.api.backend import Forecast
from policies.api.request import Request
from policies.predict.cost_model import CostModel, Costs, Estimate
from policies.predict.in_flight import InFlightRequest, Reading
from policies.predict.sampler import Sampler

# A line of prompts that never empties is cut into samples of this many.
_PREFILLS_PER_SAMPLE = 4
# A first token this many times later than predicted is taken to be hidden, not still to come.
_OVERDUE = 4
_MAX_STRIDE = 8
_NUM_STREAMS = 4
# Only so many prefills have times of their own, since each first token moves all of those.
_MAX_TIMED_PREFILLS = 32
# Until there is a cost model, a prefill whose end cannot be seen is taken to run at this speed.
_NOMINAL_TOKEN_S = 50e-6


class BatchState:
    def __init__(self, fleet: Estimate) -> None:
        self.learn_afresh(fleet)
        self.prefilling: deque[InFlightRequest] = deque()
        self._backlog: OrderedDict[InFlightRequest, None] = OrderedDict()
        """The prefills that wait behind those in `prefilling`."""
        self._backlog_s = 0.0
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
        self._num_decoding = 0
        self._context_tokens = self._waiting_tokens = 0.0
        self._at = self._answer_seconds = self._context_token_seconds = self._alive_at = 0.0
        self._prefills, self._prefill_tokens, self._attention_pairs = 0, 0.0, 0.0
        self._stretch_start: Reading | None = None
        self._last_report: tuple[Reading, int, int] | None = None

    def learn_afresh(self, fleet: Estimate) -> None:
        self.model = CostModel(fleet)
        self.sampler = Sampler(self.model)

    @property
    def sequences(self) -> Iterator[InFlightRequest]:
        return chain(self.decoding, self.prefilling, self._backlog)

    def sample(self, most: int) -> tuple[list[InFlightRequest], float]:
        """Up to `most` requests, and how many each stands for. Of many, it takes the newest."""
        if (total := len(self.decoding) + len(self.prefilling) + len(self._backlog)) <= most:
            return list(self.sequences), 1.0
        in_prefill = chain(reversed(self._backlog), reversed(self.prefilling))
        taken = list(islice(in_prefill, most * (total - len(self.decoding)) // total))
        stride = min(_MAX_STRIDE, len(self.decoding) // (most - len(taken) or 1) or 1)
        taken += islice(reversed(self.decoding), 0, stride * (most - len(taken)), stride)
        return taken, total / len(taken)

    def forecast(
        self, request: Request, cached_tokens: int, cache_tokens: int | None, now: float
    ) -> Forecast | None:
        """How the request would fare here, or None until there is a cost model."""
        self.advance(now)
        if (costs := self.model.costs) is None:
            return None
        prompt_tokens, answer_tokens = request.prompt_tokens, request.expected_output_tokens
        tokens = prompt_tokens - cached_tokens
        prefill_s = costs.prefill_s(tokens, prompt_tokens)
        prefill_steps = max(1, math.ceil(tokens / costs.step_budget))
        step_s = self.step_s(costs, len(self.prefilling) + len(self._backlog), self._waiting_tokens)
        own_s = costs.answer_s + (prompt_tokens + answer_tokens / 2) * costs.context_token_s
        own_s *= request.num_choices

        wait_s = self._wait_s(now) if self.prefilling else 0.0
        held_tokens = self._context_tokens + self._waiting_tokens
        if cache_tokens and held_tokens and (excess := held_tokens + tokens - cache_tokens) > 0:
            wait_s += min(1, excess / held_tokens) * answer_tokens * step_s
        ttft_s = wait_s + costs.request_s + prefill_s + prefill_steps * step_s
        return Forecast(
            cached_tokens,
            wait_s,
            prefill_s,
            prefill_steps,
            ttft_s,
            step_s + own_s,
            own_s,
            costs.step_s + own_s,
            costs.prefill_token_s,
        )

    def step_s(self, costs: Costs, more_decoding: int = 0, more_tokens: float = 0) -> float:
        num_decoding = self._num_decoding + self.num_foreign + more_decoding
        context_tokens = self._context_tokens + more_tokens
        return costs.step_s + num_decoding * costs.answer_s + context_tokens * costs.context_token_s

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

    def advance(self, now: float) -> None:
        while self.prefilling and self._is_past_prefill(first := self.prefilling[0], now):
            moment = max(self._at, first.due_at)
            self._run_until(moment)
            self._start_decode(first, moment)
        if self.prefilling or self.decoding:
            self._run_until(now)
        else:
            self._at, self.tightest_tpot_s = now, math.inf
            self.model.note_idle(now)

    # The transitions of a lease.

    def start(
        self, request: Request, cached_tokens: int, ahead: Forecast | None, now: float
    ) -> InFlightRequest:
        self.advance(now)
        reading = self._read()
        if not self.prefilling:
            self._end_stretch(reading)
        starts_at = max(now, self.prefilling[-1].due_at) if self.prefilling else now
        starts_at += self._backlog_s
        tokens = request.prompt_tokens - cached_tokens
        unseen_s = 0 if request.streamed else tokens * _NOMINAL_TOKEN_S
        sequence = InFlightRequest(
            request,
            tokens,
            reading,
            starts_at,
            starts_at + (ahead.ttft_s - ahead.wait_s if ahead else unseen_s),
            ahead.prefill_steps if ahead else 1,
            request.tpot_allowance_s,
        )
        if len(self.prefilling) < _MAX_TIMED_PREFILLS:
            self.prefilling.append(sequence)
        else:
            self._backlog[sequence] = None
            self._backlog_s += sequence.due_at - sequence.starts_at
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
            request, 0, self._read(), now, now, 1, request.tpot_allowance_s, token_times
        )
        sequence.events = next(iter(token_times.values()), None)
        self.tightest_tpot_s = min(self.tightest_tpot_s, sequence.tpot_target_s or math.inf)
        self._add_to_batch(sequence, now)
        return sequence

    def first_token(self, sequence: InFlightRequest, now: float) -> None:
        self.advance(now)
        self._alive_at = now
        sequence.events = next(iter(sequence.token_times.values()), None)
        if sequence.first_token_at is not None:
            sequence.first_token_at = now
            return
        self._reschedule_after(sequence, now)
        # Engines work in order, so those ahead are done too, though they have not shown it.
        while sequence.first_token_at is None:
            self._start_decode(self.prefilling[0], now)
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
            self._reschedule_after(sequence, now, is_done=False)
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
        self.sampler.settle()
        del self.decoding[sequence]
        self._num_decoding -= request.num_choices
        made = (self.steps - sequence.steps_before) * request.num_choices
        self._context_tokens -= request.prompt_tokens + made
        if not self.decoding:
            self._context_tokens = 0.0  # rid of rounding

    def take_report(self, num_running: int, output_tokens: int | None, now: float) -> None:
        """Learns a steady batch's step time from the token counter, if no stream shows it."""
        self.advance(now)
        last, reading, self._last_report = self._last_report, self._read(), None
        if output_tokens is None or self.prefilling or not self.decoding:
            return
        self._last_report = reading, num_running, output_tokens
        if last and num_running and not any(sequence.events for sequence in self.decoding):
            start, num_running_before, output_tokens_before = last
            if start.prefills == reading.prefills and num_running_before == num_running:
                steps = (output_tokens - output_tokens_before) / num_running
                self.sampler.reported(start, reading, steps)

    # Bookkeeping.

    def _wait_s(self, now: float) -> float:
        """The time until all prefills are done. An overdue one gets half as long again."""
        first_due_at = self.prefilling[0].due_at
        rest_s = self.prefilling[-1].due_at - first_due_at + self._backlog_s
        return rest_s + max(first_due_at - now, (now - first_due_at) / 2)

    def _is_past_prefill(self, sequence: InFlightRequest, now: float) -> bool:
        if now < sequence.due_at or not sequence.request.streamed:
            return now >= sequence.due_at
        allowed_s = max(
            sequence.due_at - sequence.starts_at, (sequence.request.targets.ttft_ms or 0) / 1000
        )
        if now < sequence.due_at + _OVERDUE * allowed_s:
            return False
        # With no sign of life since, the backend may be hung, and its wait should go on growing.
        latest = (other.events[-1] for other in self.decoding if other.events)
        return max(self._alive_at, max(latest, default=0)) > sequence.due_at

    def _reschedule_after(
        self, sequence: InFlightRequest, now: float, is_done: bool = True
    ) -> None:
        """Moves the prefills behind this one by as much as it was early or late."""
        if sequence is self.prefilling[-1] or sequence in self._backlog:
            return
        shift_s = (
            now - sequence.due_at if is_done else max(now, sequence.starts_at) - sequence.due_at
        )
        if shift_s > 0 and (costs := self.model.costs):
            # Its last step also worked on the next.
            shift_s = max(0, shift_s - costs.step_budget * costs.prefill_token_s)
        for later in list(self.prefilling)[self.prefilling.index(sequence) + 1 :]:
            later.starts_at += shift_s
            later.due_at += shift_s

    def _start_decode(self, sequence: InFlightRequest, now: float) -> None:
        if sequence in self._backlog:
            self._leave_backlog(sequence)
        else:
            self.prefilling.remove(sequence)
            if self._backlog:
                self._leave_backlog(following := next(iter(self._backlog)))
                shift_s = self.prefilling[-1].due_at - following.starts_at
                following.starts_at += shift_s
                following.due_at += shift_s
                self.prefilling.append(following)
        self._waiting_tokens -= sequence.request.prompt_tokens
        self.prefill_tokens -= sequence.prefill_tokens
        self._prefills += 1
        if sequence.guess:
            self.sampler.note_prefill(sequence.guess)
        self._prefill_tokens += sequence.prefill_tokens
        self._attention_pairs += sequence.attention_pairs
        self._add_to_batch(sequence, now)

    def _leave_backlog(self, sequence: InFlightRequest) -> None:
        del self._backlog[sequence]
        self._backlog_s -= sequence.due_at - sequence.starts_at
        if not self._backlog:
            self._backlog_s = 0.0  # rid of rounding

    def _add_to_batch(self, sequence: InFlightRequest, now: float) -> None:
        self.decoding[sequence] = None
        sequence.first_token_at, sequence.steps_before = now, self.steps
        self._context_tokens += sequence.request.prompt_tokens
        self._num_decoding += sequence.request.num_choices

    def _run_until(self, now: float) -> None:
        elapsed_s, self._at = now - self._at, now
        self._answer_seconds += (self._num_decoding + self.num_foreign) * elapsed_s
        steps = 0.0
        if costs := self.model.costs:
            step_s = self.step_s(costs)
            if self.prefilling:
                first = self.prefilling[0]
                step_s = max(step_s, (first.due_at - first.starts_at) / first.prefill_steps)
            steps = elapsed_s / step_s if step_s else 0.0
        added_tokens = steps * self._num_decoding
        self._context_token_seconds += (self._context_tokens + added_tokens / 2) * elapsed_s
        self._context_tokens += added_tokens
        self.steps += steps

    def _read(self) -> Reading:
        tokens, pairs = self._prefill_tokens, self._attention_pairs
        if self.prefilling and (first := self.prefilling[0]).starts_at < self._at < first.due_at:
            share = (self._at - first.starts_at) / (first.due_at - first.starts_at)
            tokens += share * first.prefill_tokens
            pairs += share * first.attention_pairs
        return Reading(
            self._at,
            self._answer_seconds,
            self._context_token_seconds,
            self._prefills,
            tokens,
            pairs,
        )

    def _end_stretch(self, reading: Reading, ends_in_first_token: bool = False) -> None:
        if self._stretch_start and self.decoding:
            self.sampler.stretch(self._stretch_start, reading, self.decoding, ends_in_first_token)
        self._stretch_start = reading
        self.sampler.begin_stretch()
