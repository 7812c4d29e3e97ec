"""Applies the config file again when it changes, or when asked to."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from proxy.config.checks import check_keys_are_kept
from proxy.config.reader import ConfigError, named_files
from proxy.config.schema import Config
from proxy.config.setup import Setup, Source
from proxy.waits import wait_at_most

log = logging.getLogger("tokenlane")

POLL_INTERVAL_S = 0.5


class Reload(Struct, frozen=True):
    """The outcome of one reload."""

    unix_s: float
    error: str | None
    needs_restart: tuple[str, ...] = ()
    """The sections that the file changes but that stay as they were until a restart."""


@dataclass
class Reloads:
    """The reloads so far, for the admin API and the metrics."""

    counts: Counter[str] = field(default_factory=lambda: Counter(applied=0, refused=0))
    last: Reload | None = None
    applied_unix_s: float = field(default_factory=time.time)
    """When the config in force was applied."""
    now: Callable[[], Awaitable[str | None]] | None = None
    """Reloads the file and returns why it was refused, if it was. None without a config file."""

    def note(self, error: str | None, needs_restart: tuple[str, ...] = ()) -> None:
        self.counts["applied" if error is None else "refused"] += 1
        self.last = Reload(time.time(), error, needs_restart)
        if error is None:
            self.applied_unix_s = time.time()


class _Reading(NamedTuple):
    """What one poll found in the config file and in the files that it names."""

    content: bytes | str
    """The file's content, or why there is none."""
    named_files: list[str]


class Reloader:
    """Watches the config file, and applies it when it changes.

    It polls by path and compares content, so it notices any editor's save and a symlink swap.
    """

    def __init__(
        self,
        source: Source,
        content: bytes,
        first: Config,
        apply: Callable[[Setup, bytes], None],
        reloads: Reloads,
    ) -> None:
        """`first` is the config at start-up, some of which only a restart can change."""
        self._source = source
        self._first = self._current = first
        self._apply = apply
        self._reloads = reloads
        self._tried = _Reading(content, named_files(content, source.folder))
        self._is_asked = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def ask(self) -> None:
        """Asks for a reload even if the file is unchanged, since a plugin's code may be new."""
        self._is_asked.set()

    async def watch(self) -> None:
        previous = self._tried
        while True:
            await wait_at_most(self._is_asked, POLL_INTERVAL_S)
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            async with self._one_at_a_time:
                reading = await asyncio.to_thread(self._read)
                # Two polls must agree, so that a half-saved file is not taken for the config.
                if is_asked or previous == reading != self._tried:
                    await self._reload(reading)
            previous = reading

    async def reload_now(self) -> str | None:
        """Reloads the file, and returns why it was refused, if it was."""
        async with self._one_at_a_time:
            await self._reload(await asyncio.to_thread(self._read))
            return self._reloads.last.error if self._reloads.last else None

    def _read(self) -> _Reading:
        try:
            content = self._source.read()
        except ConfigError as error:
            return _Reading(str(error), [])
        return _Reading(content, named_files(content, self._source.folder))

    async def _reload(self, reading: _Reading) -> None:
        self._tried, content = reading, reading.content
        try:
            if isinstance(content, str):
                raise ConfigError("", content)
            setup = await asyncio.to_thread(self._source.load, content, bound=self._first.listen)
            await asyncio.to_thread(check_keys_are_kept, self._current, setup.config, content)
            self._apply(setup, content)
            self._current = setup.config
        except Exception as error:
            self._reloads.note(str(error))
            is_unforeseen = not isinstance(error, ConfigError)
            message = "%s is refused and the last good config stays: %s"
            log.error(message, self._source.path, error, exc_info=is_unforeseen)
            return
        needs_restart = tuple(
            section
            for section in ("listen", "redis")
            if getattr(setup.config, section) != getattr(self._first, section)
        )
        self._reloads.note(None, needs_restart)
        log.info("reloaded: %s", setup.summary)
        for section in needs_restart:
            log.warning("the change to `%s` takes a restart", section)
