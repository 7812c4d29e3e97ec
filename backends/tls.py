"""The TLS contexts of calls to backends."""

import ssl
from functools import cache
from typing import Any


def client_context(
    ca_file: str | None, cert_file: str | None, key_file: str | None, name: str | None = None
) -> ssl.SSLContext:
    """A context that trusts those authorities, and shows that certificate. Raises OSError.

    With a `name`, it checks the server's certificate against that, whichever address is dialled.
    """
    if not (ca_file or cert_file):
        return _system_trust(name)
    context = _Context.trusting(ca_file, name)
    if cert_file:
        context.load_cert_chain(cert_file, key_file, password="")  # or it would ask the terminal
    return context


@cache
def _system_trust(name: str | None) -> ssl.SSLContext:
    """It is shared because loading the system's store takes tens of milliseconds."""
    return _Context.trusting(None, name)


class _Context(ssl.SSLContext):
    _name: str | None

    @classmethod
    def trusting(cls, ca_file: str | None, name: str | None) -> "_Context":
        context = cls(ssl.PROTOCOL_TLS_CLIENT)
        context._name = name
        if ca_file:
            context.load_verify_locations(ca_file)
        else:
            context.load_default_certs()
        return context

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self._name:
            options["server_hostname"] = self._name
        return super().wrap_bio(*arguments, **options)
