"""The `session` routing policy."""

import math
from collections.abc import Sequence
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
from policies.builtin.prefix_load import PrefixLoad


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
