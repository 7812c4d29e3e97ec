"""An admission policy that gives each tenant a daily budget of tokens.

admission: [{policy: ./plugins/daily_budget.py:DailyBudget, tokens: 5000000}]
"""

from tokenlane import AdmissionPolicy, Context, Refusal, Request, Result

DAY_S = 24 * 3600


class DailyBudget(AdmissionPolicy):
    """Refuses a tenant that has used up its tokens. Its day starts with its first request."""

    tokens: int

    def on_arrival(self, request: Request, context: Context) -> Refusal | None:
        ends_at, used = self._day_of(request, context.now)
        if used < self.tokens:
            return None
        message = f"This tenant has used its {self.tokens:,} tokens for the day."
        return Refusal("budget_used_up", message, retry_after_s=ends_at - context.now)

    def on_finish(self, request: Request, result: Result, context: Context) -> None:
        ends_at, used = self._day_of(request, context.now)
        self.state[request.tenant.name] = ends_at, used + result.used_tokens

    def _day_of(self, request: Request, now: float) -> tuple[float, int]:
        # What is kept in `state` survives a reload, but not a restart.
        ends_at, used = self.state.get(request.tenant.name, (now, 0))
        return (ends_at, used) if now < ends_at else (now + DAY_S, 0)
