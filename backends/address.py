"""Parses a backend's URL, in any of its usual spellings."""

import ipaddress
from typing import NamedTuple, Self

from xxhash import xxh32_hexdigest
from yarl import URL


class Address(NamedTuple):
    is_tls: bool
    host: str
    port: int
    prefix: str
    """The path that goes before `/v1/...`, `/health` and `/metrics`."""

    @classmethod
    def parse(cls, text: str, may_have_query: bool = False) -> Self:
        """Parses a URL. No error message repeats it, as it may hold a secret."""
        try:
            url = URL(text.strip())
            host, port = url.raw_host, url.port
        except ValueError:
            raise ValueError("the url's host or port is malformed") from None
        if url.scheme not in ("http", "https") or not host or not port:
            raise ValueError("the url must start with http:// or https:// and name a host")
        if url.user or url.password or url.fragment or (url.query_string and not may_have_query):
            parts = (
                "credentials or fragment" if may_have_query else "credentials, query or fragment"
            )
            raise ValueError(f"the url may hold no {parts}; see api_key")
        prefix = url.raw_path.rstrip("/").removesuffix("/v1")
        if prefix.endswith(("/completions", "/v1/responses", "/v1/messages", "/v1/models")):
            raise ValueError("the url names a route; end it at /v1 or before")
        return cls(url.scheme == "https", host, port, prefix)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.is_tls else 80) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.is_tls else 'http'}://{self.authority}"

    @property
    def root(self) -> str:
        return self.origin + self.prefix

    @property
    def label(self) -> str:
        """Its host and port. Servers under paths of one host are told apart by their tags."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" + (f"-{self.tag}" if self.prefix else "")

    @property
    def tag(self) -> str:
        """A short hash of the URL. It is the same on every replica and reveals no address."""
        return xxh32_hexdigest(self.root.encode())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
