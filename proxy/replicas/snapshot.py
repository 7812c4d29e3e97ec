"""Saves the approximate indexes, learnt costs and admins' changes for replicas that start later."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from redis.exceptions import OutOfMemoryError

from policies.scheduler.backend import Backend
from policies.scheduler.estimates import Estimates, SavedEstimates
from proxy.replicas.fleet_changes import FleetChanges, SavedChanges
from proxy.replicas.link import Entry, Link
from proxy.replicas.messages import Signal
from proxy.waits import wait_at_most
from tracing.tasks import is_cancelled

log = logging.getLogger("tokenlane.redis")

_SAVE_INTERVAL_S = 30.0
_WAIT_FOR_FRESH_S = 1.0
_TTL_S = 24 * 3600
# A backend that is discovered later than this is a new one, whatever its name.
_LOADING_WINDOW_S = 30.0


class _Fleet(SavedChanges, kw_only=True):
    estimates: SavedEstimates


class Snapshot:
    """The state that the leader keeps in Redis, and that each replica loads when it starts."""

    def __init__(self, link: Link, estimates: Estimates, changes: FleetChanges) -> None:
        self.backends: Mapping[str, Backend] = {}
        self.is_loaded = False
        self.is_wanted = asyncio.Event()
        self.is_fresh = asyncio.Event()
        self._link = link
        self._estimates = estimates
        self._changes = changes
        self._loads_until = 0.0
        self._loaded: set[Backend] = set()
        self._saved: dict[Backend, object] = {}

    async def run(self, is_leader: Callable[[], bool]) -> None:
        """Loads the snapshot once, then saves it regularly while this replica is the leader."""
        self._saved.clear()  # Redis may have come back empty
        if not self.is_loaded:
            self._link.enqueue(Signal("ask_for_snapshot"))
            await wait_at_most(self.is_fresh, _WAIT_FOR_FRESH_S)
            await self._load_estimates()
            self._loads_until = time.monotonic() + _LOADING_WINDOW_S
        saved_at = 0.0
        while not is_cancelled():
            if time.monotonic() < self._loads_until:
                await self._load_caches()
            self.is_loaded, was_wanted = True, self.is_wanted.is_set()
            self.is_wanted.clear()
            if is_leader() and (was_wanted or time.monotonic() - saved_at > _SAVE_INTERVAL_S):
                try:
                    await self.save()
                except OutOfMemoryError:
                    log.warning("Redis is full, so a replica that starts now gets an old snapshot")
                saved_at = time.monotonic()
                self._link.enqueue(Signal("snapshot_saved"))
            await wait_at_most(self.is_wanted, self._link.settings.heartbeat_s)

    async def save(self) -> None:
        changes = self._changes.saved()
        fleet = _Fleet(changes.drains, changes.workers, estimates=self._estimates.saved())
        await self._link.store(Entry(("fleet",), fleet, _TTL_S))
        saved, self._saved = self._saved, {}
        for name, backend in list(self.backends.items()):
            approximate = backend.approximate
            if backend not in self._loaded and time.monotonic() < self._loads_until:
                continue
            state = approximate.version, time.monotonic() // (_TTL_S / 2)
            if saved.get(backend) != state:
                await self._link.store(Entry(("index", name), approximate.saved(), _TTL_S))
            self._saved[backend] = state

    async def load_changes(self) -> None:
        """Loads the admins' changes before the first dispatch, so a drain holds from the start."""
        key = self._link.settings.key
        # Until this version has saved any, those of the version before are carried over.
        for name in key("fleet"), key("fleet", version=1):
            if stored := await self._link.load(SavedChanges, name):
                self._changes.restore(stored)
                return

    async def _load_estimates(self) -> None:
        if fleet := await self._link.load(_Fleet, self._link.settings.key("fleet")):
            self._estimates.restore(fleet.estimates, time.monotonic())

    async def _load_caches(self) -> None:
        for name, backend in list(self.backends.items()):
            if backend not in self._loaded:
                key = self._link.settings.key("index", name)
                if stored := await self._link.load(tuple[list[int], list[int]], key):
                    self._estimates.prefix_index.restore(backend.approximate, *stored)
                self._loaded.add(backend)
