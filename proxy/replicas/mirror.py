"""Describes this replica's leases in messages, and mirrors the others' as local leases."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import count
from operator import attrgetter

from cachetools import LRUCache
from msgspec.structs import replace

from policies.api import BackendView
from policies.scheduler.backend import Backend, ranks_by_name
from policies.scheduler.lease import Lease
from policies.scheduler.scheduler import Scheduler
from proxy.replicas.messages import Holds, LeaseStart, LeaseStep, Transition

_MAX_MISSED_BACKENDS = 10_000
LEASES_PER_YIELD = 32
"""How many leases are handled between yields to the event loop. More would stall the streams."""


class OwnLeases:
    """Numbers this replica's leases, and makes a message of each transition."""

    def __init__(self) -> None:
        self._numbers: dict[Lease, int] = {}
        self._serials = count()

    def start(self, lease: Lease, now: float) -> LeaseStart:
        self._numbers[lease] = next(self._serials)
        return self._start(lease, now, is_decoding=False)

    def step(self, lease: Lease, transition: Transition) -> LeaseStep:
        number = self._numbers.pop(lease) if lease.ending else self._numbers[lease]
        return LeaseStep(number, transition, lease.usage._replace(transfer_s=None))

    def running(self, now: float) -> list[LeaseStart]:
        return [self._start(lease, now, lease.is_decoding) for lease in self._numbers]

    def _start(self, lease: Lease, now: float, is_decoding: bool) -> LeaseStart:
        request, backend = lease.request, lease.backend
        shared = replace(request, id="", headers={}, fields={}, notes={}, reply_headers={})
        shared = replace(shared, tokenized=None, arrived_at=request.arrived_at - now)
        is_decoding = is_decoding and request.stage != "prefill"
        return LeaseStart(self._numbers[lease], backend.name, backend.rank, shared, is_decoding)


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
        self.backends, self._keys = by_key, {backend: key for key, backend in by_key.items()}
        self._ranks_by_name = ranks_by_name(by_key.values())

    def key_of(self, view: BackendView) -> str:
        return self._keys.get(view, view.name)

    def has_found_missed_backend(self) -> bool:
        """Whether a backend that another replica used first has now been discovered here too."""
        if not any(name in self._ranks_by_name for name in self._missed):
            return False
        self._missed.clear()
        return True

    def start(self, replica: str, start: LeaseStart) -> None:
        leases, backend = self._leases[replica], self._backend_of(start)
        if backend is None:
            self._missed[start.backend] = None
        elif start.lease not in leases:
            leases[start.lease] = self._open(start, backend)
        if start.is_decoding and start.lease in leases:
            leases[start.lease].mark_first_token({})

    def step(self, replica: str, step: LeaseStep) -> None:
        leases = self._leases[replica]
        if (lease := leases.get(step.lease)) is None:
            return
        match step.transition:
            case "hand_over":
                lease.hand_over()
            case "first_token":
                lease.mark_first_token({})
            case "finish":
                leases.pop(step.lease).finish(step.usage)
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
                totals[self.backends[name]] += each[name]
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

    def _backend_of(self, start: LeaseStart) -> Backend | None:
        """The backend of a lease. If the sender named no rank, the engine took the idlest."""
        ranks = self._ranks_by_name.get(start.backend, [])
        if start.rank is not None and 0 <= start.rank < len(ranks):
            return ranks[start.rank]
        return min(ranks, key=attrgetter("num_in_flight"), default=None)

    def _open(self, start: LeaseStart, backend: Backend) -> Lease:
        arrived_at = self._scheduler.clock() + start.request.arrived_at
        # A request that is already in decode joins its backend with no prefill.
        stage = "decode" if start.is_decoding else start.request.stage
        return self._scheduler.mirror(
            replace(start.request, arrived_at=arrived_at, stage=stage), backend
        )
