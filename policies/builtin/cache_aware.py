"""The `cache_aware` routing policy."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated

from msgspec import Meta

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)
from policies.api.settings import Count

_load = attrgetter("load")


class CacheAware(RoutingPolicy):
    """The longest cached prefix, unless the match is poor or the fleet is out of balance."""

    min_match: Annotated[
        float, Meta(ge=0, le=1, description="share of the prompt that a match must exceed")
    ] = 0.3
    max_load_gap: Annotated[
        Count, Meta(description="requests by which the busiest may lead the idlest")
    ] = 64
    max_load_ratio: Annotated[
        float, Meta(ge=1, description="the same as a ratio; imbalance exceeds both")
    ] = 1.5

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        idlest, top_load = min(backends, key=_load), max(map(_load, backends))
        if top_load > max(idlest.load + self.max_load_gap, idlest.load * self.max_load_ratio):
            return Choice(idlest, f"out of balance ({idlest.load} to {top_load} requests)")
        best = min(backends, key=lambda backend: (-backend.cached_tokens(request), backend.load))
        match = best.cached_tokens(request) / request.prompt_tokens
        if match > self.min_match:
            return Choice(best, f"{match:.0%} cached")
        return Choice(idlest, f"fewest requests, as at most {match:.0%} is cached")
