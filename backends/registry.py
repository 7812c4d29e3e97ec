"""The backends that have been added or removed by API, beside those that the config gives."""

import time
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.address import Address
from backends.discovery.sources import distinct
from backends.settings import BackendSettings

# A replica that was cut off for longer than this could bring a removed backend back.
_REMOVAL_KEPT_S = 24 * 3600.0


class Registration(Struct, frozen=True):
    """The latest admin change for one URL. The later of two wins, whichever replica took it."""

    settings: BackendSettings
    action: Literal["add", "remove", "hide"]
    """`hide` removes a backend that the config gives, for as long as the config does."""
    unix_s: float
    sealed_key: bytes = b""
    """The backend's `api_key`, encrypted, while the change is outside this process."""


class Registry:
    """The latest change for each URL, which is applied on top of the configured backends."""

    def __init__(self) -> None:
        self._changes: dict[Address, Registration] = {}
        self._configured: set[Address] = set()

    @property
    def changes(self) -> list[Registration]:
        return list(self._changes.values())

    def applied_to(self, configured: Sequence[BackendSettings]) -> list[BackendSettings]:
        """The fleet, given the backends that the config lists or discovers."""
        by_address = {each.address: each for each in configured}
        left, self._configured = self._configured - by_address.keys(), set(by_address)
        added = []
        for address, change in sorted(self._changes.items()):
            if change.action == "add":
                added.append(change.settings)
            elif change.action == "hide" and address in left:
                self._changes[address] = replace(change, action="remove")
            elif change.action == "hide":
                by_address.pop(address, None)
            elif time.time() - change.unix_s > _REMOVAL_KEPT_S:
                del self._changes[address]
        return distinct([*by_address.values(), *added])

    def add(self, settings: BackendSettings) -> Registration:
        return self._change(settings, "add")

    def remove(self, address: Address) -> Registration:
        action: Literal["hide", "remove"] = "hide" if address in self._configured else "remove"
        return self._change(BackendSettings(address.root), action)

    def receive(self, change: Registration) -> bool:
        """Applies a change unless a later one is known, and returns whether it was applied."""
        last = self._changes.get(address := change.settings.address)
        if is_latest := last is None or change.unix_s > last.unix_s:
            self._changes[address] = change
        return is_latest

    def _change(
        self, settings: BackendSettings, action: Literal["add", "remove", "hide"]
    ) -> Registration:
        """Records a change, stamped later than any known one even if the clocks disagree."""
        last = self._changes.get(settings.address)
        change = Registration(
            settings, action, max(time.time(), last.unix_s + 0.001 if last else 0)
        )
        self.receive(change)
        return change
