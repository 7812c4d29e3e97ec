"""An example routing policy, which ../plugin.yaml loads."""

from collections.abc import Sequence

from tokenlane import BackendView, Choice, Context, Request, RoutingPolicy


class Overflow(RoutingPolicy):
    """Uses the backends labelled `tier: overflow` only when the others are full."""

    # Each field is a config option, and is validated like a built-in policy's options.
    max_load: int = 32

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        with_room = [
            backend
            for backend in backends
            if backend.labels.get("tier") != "overflow" and backend.load < self.max_load
        ]
        if with_room:
            best = max(
                with_room, key=lambda backend: (backend.cached_tokens(request), -backend.load)
            )
            return Choice(best, f"{best.cached_tokens(request)} tokens cached")
        spare = [backend for backend in backends if backend.labels.get("tier") == "overflow"]
        return Choice(min(spare or backends, key=lambda backend: backend.load), "the rest are full")
