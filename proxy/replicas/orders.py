"""What admins have ordered, on whichever replica: drains, changes of the fleet, cache resets."""

from collections.abc import Callable, Iterable

from backends.fleet import Fleet
from backends.roster import Roster
from proxy.replicas.drains import Drains
from proxy.replicas.messages import CacheReset, Notice


class Orders:
    def __init__(self, fleet: Fleet, roster: Roster, configure_fleet: Callable[[], None]) -> None:
        self.drains = Drains(fleet.health_of)
        self.roster = roster
        self._fleet = fleet
        self._configure_fleet = configure_fleet

    def hear(self, notices: Iterable[Notice]) -> bool:
        """Carries out what another replica tells, and says whether the roster changed."""
        has_changed = False
        for notice in notices:
            if isinstance(notice, CacheReset):
                self._fleet.forget_cache(notice.backend)
            else:
                has_changed |= self.roster.hear(notice)
        if has_changed:
            self._configure_fleet()
        return has_changed
