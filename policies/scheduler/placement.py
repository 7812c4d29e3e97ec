"""Asks the policies where a request should go now, whole or split. Nothing is reserved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from policies.api.policy import Choice, Context, Hold, Refusal
from policies.api.request import Request
from policies.scheduler import pools
from policies.scheduler.backend import Backend
from policies.scheduler.candidates import preferred
from policies.scheduler.rules import GuardedPolicies

NO_PERMIT = "concurrency"
"""As when the policy of that name holds a request back."""

Permits = Callable[[Request, Sequence[Backend]], Sequence[Backend]]
"""The backends on which this replica's part of the concurrency limits leaves room."""


class Split(NamedTuple):
    prefill: Request
    prefill_choice: Choice
    decode: Request
    decode_choice: Choice


class Pause(NamedTuple):
    """A hold on a request as a whole."""

    for_s: float
    reason: str
    otherwise: Choice | Split | Refusal


Verdict = Choice | Split | Refusal | Pause | str
"""A string names what the request has to wait for."""


@dataclass(frozen=True)
class Placement:
    policies: GuardedPolicies
    has_pools: bool
    permits: Permits | None

    def consider(self, request: Request, able: list[Backend], context: Context) -> Verdict:
        if not self.has_pools:
            return self._route(request, able, context)
        plan = pools.plan(request, able, self.policies.rules.split_mode, context)
        if isinstance(plan, str):
            return plan
        if isinstance(plan, pools.Colocated):
            verdict = self._route(request, plan.backends, context)
            if isinstance(verdict, Pause) and isinstance(verdict.otherwise, Choice):
                return verdict._replace(otherwise=_explained(verdict.otherwise, plan.reason))
            return _explained(verdict, plan.reason) if isinstance(verdict, Choice) else verdict

        if isinstance(decode := self._route(plan.decode, plan.decoders, context), str | Refusal):
            return decode
        if isinstance(prefill := self._route(plan.prefill, plan.prefillers, context), str):
            return prefill
        split = _joined(plan, _at_once(prefill), _at_once(decode))
        pause = next((each for each in (prefill, decode) if isinstance(each, Pause)), None)
        return pause._replace(otherwise=split) if pause else split

    def _route(
        self, request: Request, backends: Sequence[Backend], context: Context
    ) -> Choice | Refusal | Pause | str:
        backends = preferred(backends, request, context.now)
        if self.permits and not (backends := self.permits(request, backends)):
            return NO_PERMIT
        views = tuple([backend.view for backend in backends])
        answer: object = self.policies.admit(request, views, context)
        if type(answer) is tuple:
            answer = self.policies.choose(request, answer, context)
        if isinstance(answer, Hold):
            return Pause(*answer)
        assert isinstance(answer, Choice | Refusal | str)
        return answer


def _at_once(verdict: Choice | Refusal | Pause) -> Choice | Split | Refusal:
    return verdict.otherwise if isinstance(verdict, Pause) else verdict


def _joined(
    plan: pools.Disaggregated, prefill: Choice | Split | Refusal, decode: Choice | Split | Refusal
) -> Split | Refusal:
    if isinstance(prefill, Choice) and isinstance(decode, Choice):
        return Split(plan.prefill, prefill, plan.decode, _explained(decode, plan.reason))
    return next(each for each in (prefill, decode) if isinstance(each, Refusal))


def _explained(choice: Choice, reason: str) -> Choice:
    return choice._replace(reason=f"{reason}; {choice.reason}") if reason else choice
