"""The `prefix_load` routing policy."""

from collections.abc import Sequence

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)


class PrefixLoad(RoutingPolicy):
    """The lowest product of prompt tokens left to compute and requests that would feel it."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        def prefill_tokens(backend: BackendView) -> int:
            uncached_tokens = request.prompt_tokens - backend.cached_tokens(request)
            return uncached_tokens + backend.pending_prefill_tokens

        best = min(backends, key=lambda backend: prefill_tokens(backend) * (backend.load + 1))
        return Choice(
            best,
            f"lowest cost ({prefill_tokens(best)} tokens to prefill x batch of {best.load + 1})",
        )
