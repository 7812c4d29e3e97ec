"""The rules of other routers, as plugins, with their shipped constants."""

from collections.abc import Sequence

from tokenlane import BackendView, Context, Request, RoutingPolicy


class LlmdScores(RoutingPolicy):
    """llm-d's default scorers: prefix match, queue length and free cache. Scrape every 50 ms."""

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> BackendView:
        queues = {each: each.report.num_waiting if each.report else 0 for each in backends}
        longest, spread = max(queues.values()), max(queues.values()) - min(queues.values())

        def score(backend: BackendView) -> float:
            match = backend.cached_tokens(request) / request.prompt_tokens
            shortness = (longest - queues[backend]) / spread if spread else 1
            kv_usage = (backend.report and backend.report.kv_usage) or 0
            return 3 * match + 2 * shortness + 2 * (1 - kv_usage)

        return max(backends, key=score)


class LlmdSticky(RoutingPolicy):
    """llm-d's guide: stay with a good match until it is far behind, then the fewest tokens."""

    min_match: float = 0.8
    # It ships as 18 s at 15,928 tokens a second, which suits other hardware.
    max_lag_tokens: int = 286_704

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> BackendView:
        uncached = {each: request.prompt_tokens - each.cached_tokens(request) for each in backends}
        most_uncached = (1 - self.min_match) * request.prompt_tokens
        sticky = [each for each in backends if uncached[each] <= most_uncached]
        lightest = min(each.pending_prefill_tokens for each in backends)
        if all(each.pending_prefill_tokens - lightest > self.max_lag_tokens for each in sticky):
            sticky = list(backends)
        return min(sticky, key=lambda each: each.pending_prefill_tokens + uncached[each])


class Dynamo(RoutingPolicy):
    """Dynamo's KV router: tokens left to prefill, plus the cache that running requests hold."""

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> BackendView:
        def cost(backend: BackendView) -> float:
            uncached_tokens = request.prompt_tokens - backend.cached_tokens(request)
            held_tokens = _distinct_tokens([*backend.requests, request])
            return backend.pending_prefill_tokens + uncached_tokens + held_tokens

        return min(context.rng.sample(backends, len(backends)), key=cost)


def _distinct_tokens(requests: list[Request]) -> float:
    """A prefix that several share counts once."""
    seen: set[int] = set()
    total = 0.0
    for request in requests:
        blocks = request.prompt.blocks
        total += request.prompt_tokens - request.tokens_in_blocks(len(seen.intersection(blocks)))
        seen.update(blocks)
    return total


class LeastTtft(RoutingPolicy):
    """The soonest first token, by Tokenlane's own cost model."""

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> BackendView:
        def ttft_s(backend: BackendView) -> float:
            forecast = backend.forecast(request, context.now)
            return forecast.ttft_s if forecast else backend.load

        return min(backends, key=ttft_s)
