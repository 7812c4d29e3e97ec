"""Learns the step-time model's costs from traffic, for the fleet and for each backend."""

import math
from collections import deque
from collections.abc import Callable
from statistics import median

from msgspec.structs import replace

from policies.predict.fit import Fit, Sums
from policies.predict.step_time import Costs, Work

KNOTS = 1, 4, 16, 64, 256, 1024
# In the order of `Work.amounts`. The curve has more than the linear costs, so it bends only if
# the samples insist.
_DOUBTS = 0.1, 0.002, 0.05, 0.02, 0.1, 0.002, 0.1, 0.05, *[0.1] * (len(KNOTS) - 1)
_MIN_SAMPLES = 8
_USUAL_STEP_BUDGET = 8192
# No engine is cheaper than this beside its step, and at zero neither cache nor load would count.
_MIN_TOKEN_SHARE = 1 / 4000
_MIN_ANSWER_SHARE = 1 / 1000
# How much smaller a backend's own relative error must be. Like backends differ by less, and
# taking that for speed would move chats away from their caches.
_LEAD_TO_PART = 0.1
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
        error = self.fit.learn(work.amounts(KNOTS), duration_s)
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
            costs = Costs.fitted(self.fit.weights, KNOTS, median(self._step_budgets))
            # Batches that are all alike do not show which part of a step is fixed.
            fixed_s = costs.step_s or costs.answer_s or costs.request_s
            fixed_s = max(fixed_s, min(self._steps_s, default=0))
            self.costs = replace(
                costs,
                answer_s=max(costs.answer_s, fixed_s * _MIN_ANSWER_SHARE, 1e-9),
                prefill_token_s=max(costs.prefill_token_s, fixed_s * _MIN_TOKEN_SHARE, 1e-12),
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
        needed_lead = 0 if self.is_unlike_fleet else _LEAD_TO_PART
        self.is_unlike_fleet = bool(self._own.costs) and lead > needed_lead
        self._learnt_at = now
        if self._num_samples == _MIN_SAMPLES and not self.is_unlike_fleet:
            self._trial_after_s = _FIRST_TRIAL_S

    def note_idle(self, now: float) -> None:
        """Takes a long-idle backend to be typical again, as a shunned one gives no samples."""
        if self.is_unlike_fleet and now - self._learnt_at > self._trial_after_s:
            # Its next sample alone decides, or the old ones would have it shunned again at once.
            self.is_unlike_fleet, self._num_samples = False, 0
            self._trial_after_s = min(2 * self._trial_after_s, _LONGEST_TRIAL_S)
