"""The `redis` section of the config."""

from typing import Annotated

from msgspec import Meta

from policies.settings import Name, PositiveFloat, Settings

_VERSION = 1
"""The version in every key and channel. Replicas of different versions do not see each other."""

_HostAndPort = Annotated[
    str, Meta(pattern=r"\A\S+:[0-9]{1,5}\Z", description="a host and a port, as in sentinel:26379")
]


class SentinelSettings(Settings, frozen=True):
    addresses: Annotated[tuple[_HostAndPort, ...], Meta(min_length=1)]
    password: str | None = None


class RedisSettings(Settings, frozen=True):
    url: str
    password: str | None = None
    sentinel: SentinelSettings | None = None
    namespace: Name = "default"
    timeout_s: PositiveFloat = 1.0
    lease_s: PositiveFloat = 5.0
    fallback_share: Annotated[float, Meta(gt=0, le=1)] | None = None

    def __post_init__(self) -> None:
        if self.timeout_s > self.lease_s / 3:
            raise ValueError("lease_s must be at least three times timeout_s")

    @property
    def heartbeat_s(self) -> float:
        return 0.2 * self.lease_s

    @property
    def expiry_s(self) -> float:
        """The silence after which a replica counts as dead.

        It is less than `lease_s`, since the others notice only at their next heartbeat.
        """
        return 0.7 * self.lease_s

    def key(self, *parts: str) -> str:
        return ":".join(["tokenlane", f"v{_VERSION}", self.namespace, *parts])
