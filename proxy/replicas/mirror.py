"""Describes this replica's leases in messages, and mirrors the others' as local leases."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import count
from operator import attrgetter

from cachetools import LRUCache
from msgspec.structs import replace

from policies.api import BackendView, Request
from policies.api.classes import UNMATCHED
from policies.scheduler.backend import Backend, ranks_by_name
from policies.scheduler.lease import Lease, Usage
from policies.scheduler.scheduler import Scheduler
from proxy.replicas.messages import Holds, Start, Step, Transition

_MAX_MISSED_BACKENDS = 10_000
LEASES_PER_YIELD = 32
"""How many leases are handled between yields to the event loop. More would stall the streams."""


class OwnLeases:
    """Numbers this replica's leases, and makes a message of each transition."""

    def __init__(self) -> None:
        self._numbers: dict[Lease, int] = {}
        self._serials = count()

    def start(self, lease: Lease, now: float) -> Start:
        self._numbers[lease] = next(self._serials)
        return self._start(lease, now, is_decoding=False)

    def step(self, lease: Lease, transition: Transition) -> Step:
        number = self._numbers.pop(lease) if lease.ending else self._numbers[lease]
        return Step(number, transition, *lease.usage[:3])

    def running(self, now: float) -> list[Start]:
        return [self._start(lease, now, lease.is_decoding) for lease in self._numbers]

    def _start(self, lease: Lease, now: float, is_decoding: bool) -> Start:
        request = lease.request
        return Start(
            self._numbers[lease],
            lease.backend.name,
            request.stage,
            now - request.arrived_at,
            request.route,
            request.model,
            request.streamed,
            request.max_tokens,
            request.num_choices,
            request.tenant,
            request.prompt,
            request.prompt_tokens,
            request.expected_output_tokens,
            request.request_class.name,
            is_decoding and request.stage != "prefill",
            lease.backend.rank,
            session=request.session,
        )


class Mirror:
    """Holds a local lease for each request of the other replicas, so policies see all the load."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.backends: Mapping[str, Backend] = {}
        self._keys: Mapping[BackendView, str] = {}
        self._ranks_by_name: Mapping[str, list[Backend]] = {}
        self._scheduler = scheduler
        self.held_prefill_s: Mapping[BackendView, float] = {}
        self._leases: defaultdict[str, dict[int, Lease]] = defaultdict(dict)
        self._holds: dict[str, Holds] = {}
        self.deferred_tokens = (0, 0)
        self._missed: LRUCache[str, None] = LRUCache(_MAX_MISSED_BACKENDS)

    def configure(self, by_key: Mapping[str, Backend]) -> None:
        self.backends, self._keys = by_key, {backend.view: key for key, backend in by_key.items()}
        self._ranks_by_name = ranks_by_name(by_key.values())

    def key_of(self, view: BackendView) -> str:
        return self._keys.get(view, view.name)

    def has_found_missed_backend(self) -> bool:
        """Whether a backend that another replica used first has now been discovered here too."""
        if not any(name in self._ranks_by_name for name in self._missed):
            return False
        self._missed.clear()
        return True

    def start(self, replica: str, start: Start) -> None:
        leases, backend = self._leases[replica], self._backend_of(start)
        if backend is None:
            self._missed[start.backend] = None
        elif start.lease not in leases:
            leases[start.lease] = self._open(start, backend)
        if start.is_decoding and start.lease in leases:
            leases[start.lease].mark_first_token({})

    def step(self, replica: str, step: Step) -> None:
        leases = self._leases[replica]
        if (lease := leases.get(step.lease)) is None:
            return
        match step.transition:
            case "hand_over":
                lease.hand_over()
            case "first_token":
                lease.mark_first_token({})
            case "finish":
                leases.pop(step.lease).finish(
                    Usage(step.prompt_tokens, step.output_tokens, step.cached_tokens)
                )
            case "fail":
                leases.pop(step.lease).fail()
            case "release":
                leases.pop(step.lease).release()

    def hold(self, replica: str, holds: Holds) -> None:
        self._holds[replica] = holds
        self._holds = {name: each for name, each in self._holds.items() if each != Holds({})}
        deferred = [each.deferred_tokens for each in self._holds.values()]
        self.deferred_tokens = sum(n for n, _ in deferred), sum(tokens for _, tokens in deferred)
        totals: defaultdict[BackendView, float] = defaultdict(float)
        for each in (held.prefill_s_by_backend for held in self._holds.values()):
            for name in each.keys() & self.backends.keys():
                totals[self.backends[name].view] += each[name]
        self.held_prefill_s = totals

    async def forget_all(self) -> None:
        for replica in self._leases.keys() | self._holds.keys():
            await self.forget(replica)

    async def forget(self, replica: str, keep: Collection[int] = ()) -> None:
        self.hold(replica, Holds({}))
        leases = self._leases[replica]
        for position, number in enumerate(leases.keys() - keep, 1):
            if lease := leases.pop(number, None):
                lease.release()
            if not position % LEASES_PER_YIELD:
                await asyncio.sleep(0)
        if not self._leases[replica]:
            del self._leases[replica]

    def _backend_of(self, start: Start) -> Backend | None:
        """The backend of a lease. If the sender named no rank, the engine took the idlest."""
        ranks = self._ranks_by_name.get(start.backend, [])
        if start.rank is not None and 0 <= start.rank < len(ranks):
            return ranks[start.rank]
        return min(ranks, key=attrgetter("num_in_flight"), default=None)

    def _open(self, start: Start, backend: Backend) -> Lease:
        found = self._scheduler.policies.classes.get(start.class_name, UNMATCHED)
        request = Request(
            route=start.route,
            arrived_at=self._scheduler.clock() - start.age_s,
            prompt=start.prompt,
            model=start.model,
            streamed=start.streamed,
            max_tokens=start.max_tokens,
            num_choices=start.num_choices,
            tenant=start.tenant,
            prompt_tokens=start.prompt_tokens,
            expected_output_tokens=start.expected_output_tokens,
            request_class=found,
            targets=found.targets(start.prompt_tokens),
            # A request that is already in decode joins its backend with no prefill.
            stage="decode" if start.is_decoding else start.stage,
        )
        session = start.session or self._scheduler.knowledge.sessions.identify(request)
        return self._scheduler.mirror(replace(request, session=session), backend)
