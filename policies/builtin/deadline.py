"""The `deadline` queue policy."""

from policies.api import (
    QueuePolicy,
    Request,
    RequestClass,
)

_DEFAULTS = RequestClass("with the default targets")


class Deadline(QueuePolicy):
    """Higher priority first, then the request whose first token is due soonest."""

    def rank(self, request: Request) -> tuple[float, ...]:
        targets = request.targets
        allowed_ms = (
            targets.ttft_ms or targets.total_ms or _DEFAULTS.targets(request.prompt_tokens).ttft_ms
        )
        return (-request.priority, request.arrived_at + (allowed_ms or 0) / 1000)
