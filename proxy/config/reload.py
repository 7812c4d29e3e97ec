"""Applies the config file again when it changes, or when asked to."""

import asyncio
import logging
import time

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from proxy.server.service import Reload, Service
from proxy.waits import wait_at_most

log = logging.getLogger("tokenlane")

POLL_INTERVAL_S = 0.5


class Reloader:
    """Polls by path and compares content, which no editor's save or symlink swap can get past."""

    def __init__(self, source: Source, service: Service, content: bytes) -> None:
        self._source = source
        self._service = service
        self._tried: bytes | str = content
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
            return self._service.last_reload.error if self._service.last_reload else None

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return self._source.read()
        except ConfigError as error:
            return str(error)

    async def _reload(self, content: bytes | str) -> None:
        service, self._tried = self._service, content
        try:
            if isinstance(content, str):
                raise ConfigError("", content)
            setup = await asyncio.to_thread(self._source.load, content, bound=service.bound)
            service.apply(setup)
        except Exception as error:
            service.reloads["refused"] += 1
            service.last_reload = Reload(time.time(), str(error))
            is_unforeseen = not isinstance(error, ConfigError)
            message = "%s is refused and the last good config stays: %s"
            log.error(message, self._source.path, error, exc_info=is_unforeseen)
            return
        service.reloads["applied"] += 1
        service.last_reload = Reload(time.time(), None)
        log.info("reloaded: %s", setup.summary)
        if service.worker:
            service.worker.keep_config(content)
        if setup.config.listen != service.bound:
            log.warning("the change to `listen` takes a restart")
        if setup.config.redis != (service.replica and service.replica.settings):
            log.warning("the change to `redis` takes a restart")
