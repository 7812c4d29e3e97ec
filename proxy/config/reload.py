"""Applies the config file again when it changes, or when asked to."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.config.reader import ConfigError, named_files
from proxy.config.schema import Config
from proxy.config.setup import Setup, Source
from proxy.waits import wait_at_most

log = logging.getLogger("tokenlane")

POLL_INTERVAL_S = 0.5


class Reload(NamedTuple):
    unix_s: float
    error: str | None
    needs_restart: tuple[str, ...] = ()
    """The sections that the file changes but that stay as they were until a restart."""


@dataclass
class Reloads:
    """How reloads have gone so far."""

    counts: Counter[str] = field(default_factory=lambda: Counter(applied=0, refused=0))
    last: Reload | None = None
    now: Callable[[], Awaitable[str | None]] | None = None
    """Reloads the file and returns why it was refused. There is none without a config file."""

    def note(self, error: str | None, needs_restart: tuple[str, ...] = ()) -> None:
        self.counts["applied" if error is None else "refused"] += 1
        self.last = Reload(time.time(), error, needs_restart)


class _Reading(NamedTuple):
    content: bytes | str
    """The file's content, or why there is none."""
    named_files: list[str]


class Reloader:
    """Polls by path and compares content, which no editor's save or symlink swap can get past."""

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
        self._first = first
        self._apply = apply
        self._reloads = reloads
        self._tried = _Reading(content, named_files(content, source.folder))
        self._is_asked = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def ask(self) -> None:
        """Reloads even an unchanged file, since a plugin's code may have changed."""
        self._is_asked.set()

    async def watch(self) -> None:
        previous = self._tried
        while True:
            await wait_at_most(self._is_asked, POLL_INTERVAL_S)
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            async with self._one_at_a_time:
                content = await asyncio.to_thread(self._read)
                # Read twice alike, so that a save in progress is not taken for the new config.
                if is_asked or previous == content != self._tried:
                    await self._reload(content)
            previous = content

    async def reload_now(self) -> str | None:
        """Returns why the file was refused, if it was."""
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
            self._apply(setup, content)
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
