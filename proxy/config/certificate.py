"""The proxy's TLS certificate, which follows its files when they are renewed."""

import logging
import ssl
import time
from pathlib import Path

from proxy.config.schema import Listen

log = logging.getLogger("tokenlane")

_CHECK_INTERVAL_S = 1.0


def tls_context(settings: Listen) -> ssl.SSLContext | None:
    if settings.tls_cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # The empty password makes an encrypted key an error, where OpenSSL would prompt for it.
    context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    return context


class Certificate:
    def __init__(self, settings: Listen) -> None:
        self._settings = settings
        self._version = self._refused_version = self._read_version()
        self._context = tls_context(settings)
        self._checked_at = time.monotonic()

    def context(self) -> ssl.SSLContext | None:
        """The context for a new connection, or None without TLS."""
        if self._context and (now := time.monotonic()) >= self._checked_at + _CHECK_INTERVAL_S:
            self._checked_at = now
            if (version := self._read_version()) != self._version:
                self._renew(version)
        return self._context

    def _renew(self, version: object) -> None:
        try:
            self._context = tls_context(self._settings)
        except OSError as error:
            # The certificate may have been written before its key, so the next check tries again.
            if version != self._refused_version:
                log.warning("the last TLS certificate stays, as the new one is unusable: %s", error)
            self._refused_version = version
        else:
            self._version = version
            log.info("a renewed TLS certificate is in use")

    def _read_version(self) -> object:
        """Identifies the files' version.

        It follows links, because Kubernetes renews a secret by swapping one.
        """
        try:
            names = self._settings.tls_cert_file, self._settings.tls_key_file
            files = [Path(name).stat() for name in names if name]
        except OSError:
            return None
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in files]
