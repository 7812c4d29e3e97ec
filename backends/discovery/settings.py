"""The `discovery` section of the config.

A source is a template for the backends that it finds, so it has every key of a listed backend.
"""

import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta

from backends.settings import BackendSettings
from policies.api.settings import PositiveFloat, Settings

_LABEL_VALUE = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9.-]+/)?{_LABEL_VALUE}"
_Namespace = Annotated[
    str, Meta(pattern=r"\A(\*|[a-z0-9-]+)\Z", description="the name of a namespace, or *")
]


class DnsQuery(NamedTuple):
    host: str
    interval_s: float
    prefer_ipv6: bool


class PodQuery(NamedTuple):
    selector: tuple[tuple[str, tuple[str, ...]], ...]
    namespace: str | None
    kubeconfig: str | None
    prefer_ipv6: bool


class _Source(BackendSettings, frozen=True, kw_only=True):
    prefer_ipv6: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hosted:
            raise ValueError("a hosted backend is not discovered; list it under `backends`")
        for each in self.kv_events if isinstance(self.kv_events, tuple) else ():
            endpoints = filter(None, [each.endpoint, each.replay_endpoint])
            if each.bind or not all(endpoint.startswith("tcp://*:") for endpoint in endpoints):
                raise ValueError(
                    "each backend has KV events of its own, so write tcp://*:PORT, without bind"
                )


class DnsSource(_Source, frozen=True, kw_only=True):
    interval_s: PositiveFloat = 5.0

    @property
    def query(self) -> DnsQuery:
        return DnsQuery(self.address.host, self.interval_s, self.prefer_ipv6)

    @property
    def display_name(self) -> str:
        return self.name or self.address.authority + self.address.prefix


class PodSource(_Source, frozen=True, kw_only=True):
    selector: Annotated[dict[str, str | tuple[str, ...]], Meta(min_length=1)]
    url: str = "http://pod:8000"
    namespace: _Namespace | None = None
    kubeconfig: str | None = None
    role_label: str = "tokenlane/role"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, values in self.query.selector:
            if not re.fullmatch(_LABEL_KEY, key):
                raise ValueError(f"in the selector, `{key}` is not the name of a label")
            if not values or not all(re.fullmatch(_LABEL_VALUE, value) for value in values):
                raise ValueError(f"in the selector, `{key}` needs a label's value, or a list")

    @property
    def query(self) -> PodQuery:
        selector = tuple(
            (key, (values,) if isinstance(values, str) else values)
            for key, values in sorted(self.selector.items())
        )
        return PodQuery(selector, self.namespace, self.kubeconfig, self.prefer_ipv6)

    @property
    def display_name(self) -> str:
        labels = ",".join(f"{key}={'|'.join(values)}" for key, values in self.query.selector)
        return self.name or (f"{self.namespace}/{labels}" if self.namespace else labels)

    def may_find(self, labels: Mapping[str, str]) -> bool:
        """Whether a pod could have these labels, given the source's `labels` and selector."""
        allowed = dict(self.query.selector) | {key: (each,) for key, each in self.labels.items()}
        return all(value in allowed.get(key, (value,)) for key, value in labels.items())


class DiscoverySettings(Settings, frozen=True):
    dns: tuple[DnsSource, ...] = ()
    kubernetes: tuple[PodSource, ...] = ()

    @property
    def sources(self) -> tuple[DnsSource | PodSource, ...]:
        return self.dns + self.kubernetes
