"""The long-lived parts of the proxy, for the pages that report on them."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from backends.discovery.sources import Discovery
from backends.fleet import Fleet
from policies.scheduler.scheduler import Scheduler
from proxy.config.reload import Reloads
from proxy.ingress.body_memory import BodyMemory
from proxy.server.shutdown import Shutdown
from tracing.recorder import Recorder

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica


class ProxyState(NamedTuple):
    scheduler: Scheduler
    fleet: Fleet
    discovery: Discovery
    recorder: Recorder
    shutdown: Shutdown
    reloads: Reloads
    body_memory: BodyMemory
    policy_errors: Counter[str]
    replica: "Replica | None"

    @property
    def is_ready(self) -> bool:
        is_usable = any(server.backend.is_usable for server in self.fleet.servers)
        return is_usable and not self.shutdown.is_draining
