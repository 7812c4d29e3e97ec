"""Asks the policies where a request should go now, colocated or disaggregated."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from policies.api import BackendView, Choice, Context, Refusal, Request
from policies.scheduler import pools
from policies.scheduler.backend import Backend
from policies.scheduler.candidates import preferred
from policies.scheduler.guarded import GuardedPolicies
from policies.scheduler.peers import Peers
from policies.scheduler.priorities import Priorities
from policies.scheduler.waits import (
    HOSTED_BUSY,
    WAIT_FOR_ROOM,
    WAIT_FOR_SLOT,
    Reason,
    Scope,
    Split,
    Verdict,
    Wait,
)


@dataclass(frozen=True)
class Placement:
    policies: GuardedPolicies
    peers: Peers | None
    priorities: Priorities
    has_pools: bool
    has_hosted: bool

    def consider(self, request: Request, able: list[Backend], context: Context) -> Verdict:
        """The verdict on a request that these backends could serve. Nothing is reserved."""
        if self.has_hosted:  # those are the last resort
            own = [each for each in able if not each.is_hosted]
            if len(own) < len(able) and all(each.ejected_until > context.now for each in own):
                return self._to_hosted(request, [b for b in able if b.is_hosted], context)
            able = own
        if not self.has_pools:
            return self._route(request, able, context)
        if isinstance(plan := self._plan(request, able, context), Wait):
            return plan
        if isinstance(plan, pools.Colocated):
            verdict = self._route(request, plan.backends, context)
            if isinstance(verdict, Wait) and isinstance(verdict.otherwise, Choice):
                return verdict._replace(otherwise=_explained(verdict.otherwise, plan.reason))
            return _explained(verdict, plan.reason) if isinstance(verdict, Choice) else verdict

        choices, hold = [], None
        for stage, backends in (plan.decode, plan.decoders), (plan.prefill, plan.prefillers):
            found: Verdict = self._route(stage, backends, context)
            if isinstance(found, Wait) and found.reason is Reason.HOLD and found.otherwise:
                hold, found = found, found.otherwise
            if not isinstance(found, Choice):
                return (
                    hold._replace(otherwise=found) if hold and isinstance(found, Refusal) else found
                )
            choices.append(found)
        split = Split(plan.prefill, choices[1], plan.decode, _explained(choices[0], plan.reason))
        return hold._replace(otherwise=split) if hold else split

    def _to_hosted(self, request: Request, hosted: list[Backend], context: Context) -> Verdict:
        """Sends nothing to a provider before the time that its last 429 named."""
        if willing := [each for each in hosted if each.shunned_until <= context.now]:
            return self._ask_policies(replace(request, may_defer_until=0.0), willing, context)
        until = min(each.shunned_until for each in hosted)
        refusal = replace(HOSTED_BUSY, retry_after_s=until - context.now)
        if until >= request.arrived_at + self.policies.rules.limits.max_wait_s:
            return refusal
        return Wait(Reason.LIMIT, refusal.code, None, Scope.REQUEST, until, refusal)

    def _plan(self, request: Request, able: list[Backend], context: Context) -> pools.Plan:
        try:
            return pools.plan(request, able, self.policies.rules.split_mode, context)
        except Exception as error:  # it rests on the cost model, which must cost no request
            self.policies.on_error("disaggregation", error)
            return pools.Colocated(able)

    def _route(
        self, request: Request, backends: Sequence[Backend], context: Context
    ) -> Choice | Refusal | Wait:
        backends = preferred(backends, request, context.now)
        if self.priorities.is_active:
            backends = self.priorities.with_slot(request, backends, context.now)
        if not backends:
            return WAIT_FOR_SLOT
        return self._ask_policies(request, backends, context)

    def _ask_policies(
        self, request: Request, backends: Sequence[Backend], context: Context
    ) -> Choice | Refusal | Wait:
        allowed: Sequence[BackendView] | Refusal | Wait
        allowed = self.peers.permitted(request, backends) if self.peers else backends
        if self.policies.admission and not isinstance(allowed, Wait | Refusal):
            allowed = self.policies.admit(request, tuple(allowed), context)
        if isinstance(allowed, Wait | Refusal):
            return allowed
        binds_late = self.policies.rules.routing.policy.binds_late and request.stage == "whole"
        if (
            binds_late
            and request.may_wait_for_room
            and all(each.is_full_for(request) for each in allowed)
        ):
            return WAIT_FOR_ROOM
        return self.policies.choose(request, tuple(allowed), context)


def _explained(choice: Choice, reason: str) -> Choice:
    return choice._replace(reason=f"{reason}; {choice.reason}") if reason else choice
