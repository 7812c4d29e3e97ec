"""The time that an engine takes, as a sum over the work it did."""

import math
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from policies.predict.fit import Fit, Sums


class Work(NamedTuple):
    requests: float = 0
    steps: float = 0
    answer_steps: float = 0
    """The number of steps times the sequences in each."""
    context_steps: float = 0
    """The number of steps times the tokens of context that their sequences read."""
    prefill_tokens: float = 0
    attention_pairs: float = 0
    attachment_tokens: float = 0
    """The prefill tokens that also went through an encoder."""


class Costs(Struct, frozen=True, gc=False):
    """Seconds for one of each kind of `Work`, and the prefill tokens that fit in a step."""

    request_s: float
    step_s: float
    answer_s: float
    context_token_s: float
    prefill_token_s: float
    attention_pair_s: float
    step_budget: float
    attachment_token_s: float = 0.0

    def prefill_s(self, num_tokens: int, prompt_tokens: int) -> float:
        """The time to compute the last `num_tokens` of a prompt."""
        pairs = attention_pairs(num_tokens, prompt_tokens)
        return num_tokens * self.prefill_token_s + pairs * self.attention_pair_s


_DOUBTS = Work(0.1, 0.002, 0.05, 0.02, 0.002, 0.1, 0.05)
_MIN_SAMPLES = 8
_USUAL_STEP_BUDGET = 8192
# No engine is cheaper than this beside its step, and at zero neither cache nor load would count.
_MIN_TOKEN_SHARE = 1 / 4000
_MIN_ANSWER_SHARE = 1 / 1000
# A backend that is unlike the fleet is tried again after this long idle, doubling each time.
_FIRST_TRIAL_S, _LONGEST_TRIAL_S = 5.0, 30.0


class CostEstimate:
    """Costs, from the samples of one backend or of many."""

    def __init__(self) -> None:
        self.fit = Fit(_DOUBTS)
        self.costs: Costs | None = None
        self.lag_s: Callable[[float, float], float] = lambda start, end: 0.0
        """How long the observer itself ran late between two moments."""
        self.on_error: Callable[[Exception], None] = lambda error: None
        """Told when a sample could not be learnt."""
        self._step_budgets: deque[float] = deque([_USUAL_STEP_BUDGET], maxlen=9)
        self._steps_s: deque[float] = deque(maxlen=64)

    def learn(self, work: Work, duration_s: float, step_budget: float | None) -> float:
        error = self.fit.learn(work, duration_s)
        if work.steps and not work.prefill_tokens:
            self._steps_s.append(duration_s / work.steps)
        if step_budget:
            self._step_budgets.append(step_budget)
        self._derive_costs()
        return error

    def restore(self, sums: Sums, step_budget: float) -> None:
        self.fit.restore(sums)
        self._step_budgets.extend([step_budget] * 3)
        self._derive_costs()

    def _derive_costs(self) -> None:
        if self.fit.num_samples >= _MIN_SAMPLES:
            request_s, step_s, answer_s, context_s, token_s, pair_s, encoder_s = self.fit.weights
            # Batches that are all alike do not show which part of a step is fixed.
            fixed_s = max(step_s or answer_s or request_s, min(self._steps_s, default=0))
            answer_s = max(answer_s, fixed_s * _MIN_ANSWER_SHARE, 1e-9)
            token_s = max(token_s, fixed_s * _MIN_TOKEN_SHARE, 1e-12)
            budget = median(self._step_budgets)
            self.costs = Costs(
                request_s, step_s, answer_s, context_s, token_s, pair_s, budget, encoder_s
            )


class CostModel:
    """One backend's costs: the fleet's, unless its own samples predict it clearly better.

    Like backends thus learn together, and no noise in a fit tips a choice between them.
    """

    def __init__(self, fleet: CostEstimate) -> None:
        self.fleet = fleet
        self.is_unlike_fleet = False
        self._own = CostEstimate()
        self._log_ratios: deque[float] = deque(maxlen=2 * _MIN_SAMPLES)
        self._own_error = self._fleet_error = self._learnt_at = 0.0
        self._num_samples, self._trial_after_s = _MIN_SAMPLES, _FIRST_TRIAL_S

    @property
    def costs(self) -> Costs | None:
        return (self._own if self.is_unlike_fleet else self.fleet).costs

    @property
    def slowness(self) -> float | None:
        """How many times longer than the fleet's costs predict its latest samples took."""
        return math.exp(median(self._log_ratios)) if len(self._log_ratios) >= _MIN_SAMPLES else None

    def learn(self, work: Work, duration_s: float, now: float, step_budget: float | None) -> None:
        own_error = abs(self._own.learn(work, duration_s, step_budget))
        self._log_ratios.append(log_ratio := self.fleet.learn(work, duration_s, step_budget))
        fleet_error = abs(log_ratio)
        self._num_samples = min(self._num_samples + 1, _MIN_SAMPLES)
        self._own_error += (min(own_error, 1) - self._own_error) / self._num_samples
        self._fleet_error += (min(fleet_error, 1) - self._fleet_error) / self._num_samples
        lead = self._fleet_error - 1.5 * self._own_error
        self.is_unlike_fleet = bool(self._own.costs) and lead > (
            0 if self.is_unlike_fleet else 0.05
        )
        self._learnt_at = now
        if self._num_samples == _MIN_SAMPLES and not self.is_unlike_fleet:
            self._trial_after_s = _FIRST_TRIAL_S

    def note_idle(self, now: float) -> None:
        """Takes a long-idle backend to be typical again, as a shunned one gives no samples."""
        if self.is_unlike_fleet and now - self._learnt_at > self._trial_after_s:
            # Its next sample alone decides, or the old ones would have it shunned again at once.
            self.is_unlike_fleet, self._num_samples = False, 0
            self._trial_after_s = min(2 * self._trial_after_s, _LONGEST_TRIAL_S)


def attention_pairs(prefill_tokens: int, prompt_tokens: int) -> float:
    return prefill_tokens * (prompt_tokens - prefill_tokens / 2)
