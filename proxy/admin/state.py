"""What the admin routes share: the long-lived parts of the proxy, and the form of a reply."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from aiohttp import web

from backends.discovery.sources import Discovery
from backends.fleet import Fleet
from backends.registry import Registry
from policies.scheduler.scheduler import Scheduler
from proxy.config.reload import Reloads
from proxy.ingress.throttles import BodyMemory
from proxy.protocol.error_replies import error_response
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api
from proxy.replicas.messages import CacheReset
from tracing.recorder import Recorder

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica


Json = dict[str, Any]


class ProxyState(NamedTuple):
    scheduler: Scheduler
    fleet: Fleet
    discovery: Discovery
    recorder: Recorder
    is_shutting_down: Callable[[], bool]
    reloads: Reloads
    body_memory: BodyMemory
    policy_errors: Counter[str]
    replica: "Replica | None"
    registry: Registry
    configure_fleet: Callable[[], None]
    """Puts a change of the registry into effect."""
    host: str
    """The address that the proxy listens on."""

    @property
    def is_ready(self) -> bool:
        is_usable = any(server.backend.is_usable for server in self.fleet.servers)
        is_joining = self.replica is not None and self.replica.link.state == "connecting"
        return is_usable and not is_joining and not self.is_shutting_down()

    def forget_cache(self, backend_name: str) -> None:
        """Empties the index of a backend's cache, on every replica."""
        self.fleet.forget_cache(backend_name)
        if self.replica:
            self.replica.share(CacheReset(backend_name))


def json_reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def error_reply(error: RequestError) -> web.Response:
    return error_response(error, Api.OPENAI, {})
