"""Asks the policies where a request should go now, colocated or disaggregated."""

from collections.abc import Sequence
from dataclasses import dataclass

from policies.api import Choice, Context, Refusal, Request
from policies.scheduler import pools
from policies.scheduler.backend import Backend
from policies.scheduler.candidates import preferred
from policies.scheduler.guarded import GuardedPolicies
from policies.scheduler.peers import Peers
from policies.scheduler.priorities import Priorities
from policies.scheduler.verdicts import WAIT_FOR_SLOT, Pause, Split, Verdict, Wait


@dataclass(frozen=True)
class Placement:
    policies: GuardedPolicies
    peers: Peers
    priorities: Priorities
    has_pools: bool

    def consider(self, request: Request, able: list[Backend], context: Context) -> Verdict:
        """The verdict on a request that these backends could serve. Nothing is reserved."""
        if not self.has_pools:
            return self._route(request, able, context)
        if isinstance(plan := self._plan(request, able, context), Wait):
            return plan
        if isinstance(plan, pools.Colocated):
            verdict = self._route(request, plan.backends, context)
            if isinstance(verdict, Pause) and isinstance(verdict.otherwise, Choice):
                return verdict._replace(otherwise=_explained(verdict.otherwise, plan.reason))
            return _explained(verdict, plan.reason) if isinstance(verdict, Choice) else verdict

        if isinstance(decode := self._route(plan.decode, plan.decoders, context), Wait | Refusal):
            return decode
        if isinstance(prefill := self._route(plan.prefill, plan.prefillers, context), Wait):
            return prefill
        split = _joined(plan, _at_once(prefill), _at_once(decode))
        pause = next((each for each in (prefill, decode) if isinstance(each, Pause)), None)
        return pause._replace(otherwise=split) if pause else split

    def _plan(self, request: Request, able: list[Backend], context: Context) -> pools.Plan:
        try:
            return pools.plan(request, able, self.policies.rules.split_mode, context)
        except Exception as error:  # it rests on the cost model, which must cost no request
            self.policies.on_error("disaggregation", error)
            return pools.Colocated(able)

    def _route(
        self, request: Request, backends: Sequence[Backend], context: Context
    ) -> Choice | Refusal | Pause | Wait:
        backends = preferred(backends, request, context.now)
        if not (backends := self.priorities.with_slot(request, backends, context.now)):
            return WAIT_FOR_SLOT
        permitted = self.peers.permitted(request, backends)
        if isinstance(permitted, Wait):
            return permitted
        admitted = self.policies.admit(request, tuple([each.view for each in permitted]), context)
        if isinstance(admitted, list):
            return self.policies.choose(request, tuple(admitted), context)
        return admitted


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
