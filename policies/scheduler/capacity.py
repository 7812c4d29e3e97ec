"""How full a backend is. Holds, priorities, sessions, pools and autoscaling all ask here."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from policies.api.backend import Role
from policies.api.request import Request

if TYPE_CHECKING:
    from policies.scheduler.backend import Backend

# Running answers grow, and need the rest of the cache for that.
_USABLE_CACHE_SHARE = 0.95
# Bursts and uneven placement take the rest.
_TARGET_UTILISATION = 0.75
# A backlog of prefills counts as the load that would clear it in this time.
_CATCH_UP_S = 30.0


class Capacity(Struct, frozen=True):
    """A backend's load, with one more request if one is given. In each share, 1 is full."""

    backend: "Backend"
    request: Request | None
    now: float

    @property
    def slot_share(self) -> float:
        """The share of its slots in use. It is 0 until the engine has shown a limit."""
        backend = self.backend
        added = self.request.num_choices if self.request else 0
        return (backend.load + added) / (backend.slots.limit or math.inf)

    @property
    def cache_share(self) -> float | None:
        """The share of its KV cache that running requests use, or None if that is unknown."""
        backend, request = self.backend, self.request
        if (report := backend.report) is None or report.kv_usage is None:
            return None
        if not report.kv_capacity_tokens:
            return report.kv_usage
        added_tokens = backend.unreported_tokens + backend.inbound.tokens
        added_tokens += request.prompt_tokens - backend.cached_tokens(request) if request else 0
        return report.kv_usage + added_tokens / report.kv_capacity_tokens

    @property
    def step_share(self) -> float:
        """The share of the tightest TPOT target that its prefills and its batch use up."""
        backend, batch = self.backend, self.backend.batch
        if (costs := batch.model.costs) is None:  # a busy one is then neither spare nor short
            return 0.0 if backend.slots.limit else min(_TARGET_UTILISATION, backend.load)
        prefill_share = backend.prefill_share.at(self.now) + batch.queued_s / _CATCH_UP_S
        target_s = batch.tightest_tpot_s
        # More backends do nothing for a target that an idle one would miss.
        if backend.role == "prefill" or not costs.step_s < target_s < math.inf:
            return prefill_share
        batch_s = batch.step_s(costs) - costs.step_s
        return (prefill_share * target_s + batch_s) / (target_s - costs.step_s)

    @property
    def session_tokens(self) -> float:
        """The tokens that it could still take and evict no live session."""
        assert self.request
        return self.backend.session_room.left_after(self.request, self.backend.tiers[-1], self.now)

    @property
    def excess(self) -> float:
        """The share of the running requests that must end before the engine starts another."""
        if not self.backend.load:  # or a prompt as large as the cache would wait for ever
            return 0.0
        share = max(self.slot_share, (self.cache_share or 0) / _USABLE_CACHE_SHARE)
        return max(0.0, share - 1)

    @property
    def free_slots(self) -> int:
        """How many more requests it is sure to start at once."""
        return 0 if self.excess else max(0, self.backend.slots.window - self.backend.load)


def backends_needed(backends: Iterable["Backend"], now: float) -> dict[Role, float]:
    """How many backends the offered load calls for, including what waits or was refused."""
    needed: dict[Role, float] = {}
    for backend in backends:
        load = Capacity(backend, None, now)
        share = max(load.slot_share, load.cache_share or 0, load.step_share)
        # What an engine says is queued counts as overload, and must not count twice.
        share = min(1, share) if backend.report else share
        share *= backend.demand.overload(now) * backend.is_up
        needed[backend.role] = needed.get(backend.role, 0.0) + share / _TARGET_UTILISATION
    return needed
