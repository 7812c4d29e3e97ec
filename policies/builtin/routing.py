"""The routing policies that need no cost model."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated

from msgspec import Meta
from xxhash import xxh3_64_intdigest

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)
from policies.api.settings import Count

_load = attrgetter("load")


class RoundRobin(RoutingPolicy):
    """Each backend in turn."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        return Choice(backends[0], "its turn")


class LeastRequests(RoutingPolicy):
    """The backend with the fewest requests."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        best = min(backends, key=attrgetter("load"))
        return Choice(best, f"fewest requests ({best.load})")


class PowerOfTwo(RoutingPolicy):
    """The less loaded of two backends drawn at random."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        drawn = context.rng.sample(backends, min(2, len(backends)))
        loads = " and ".join(f"{backend.name} ({backend.load})" for backend in drawn)
        return Choice(min(drawn, key=attrgetter("load")), f"fewer requests of {loads}")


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


class SessionAffinity(RoutingPolicy):
    """Keeps a session on one backend while its load allows. With no session, as prefix_load."""

    header: Annotated[str, Meta(description="request header that names the session")] = (
        "x-session-id"
    )
    max_load_over_mean: Annotated[
        float, Meta(ge=1, description="a session moves when its backend is this far over the mean")
    ] = 1.25
    min_load: Annotated[
        Count, Meta(description="a backend with fewer requests always keeps its sessions")
    ] = 4

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        session = request.headers.get(self.header)
        if not session:
            return PrefixLoad().choose(request, backends, context)
        # Rendezvous hashing needs no table, and a change of fleet moves only the sessions it must.
        seed = xxh3_64_intdigest(session.encode(errors="replace"))
        ranked = sorted(
            backends,
            key=lambda backend: xxh3_64_intdigest(
                backend.name.encode(), seed + (backend.rank or 0)
            ),
        )
        mean_load = (sum(backend.load for backend in backends) + 1) / len(backends)
        bound = max(self.min_load, math.ceil(mean_load * self.max_load_over_mean))
        best = next(backend for backend in ranked if backend.load < bound)
        if best is ranked[0]:
            return Choice(best, "the session's home")
        return Choice(best, f"the session's home, {ranked[0].name}, is at its bound of {bound}")
