"""One URL of the fleet, and the calls that the proxy makes to it off the request path.

These calls use a client of their own, so they never wait behind streams.
"""

import logging
from collections.abc import Mapping, Sequence

import aiohttp
from yarl import URL

from backends.adapters import BY_OWNER, Adapter
from backends.models import ModelCard, Models
from backends.pool import Pool
from backends.server import Server
from backends.settings import BackendSettings, HealthSettings
from policies.scheduler.scheduler import Scheduler
from tracing.loop_watch import fair_timeout

log = logging.getLogger("tokenlane.backends")

CALL_ERRORS = (aiohttp.ClientError, OSError, ValueError, RecursionError)
"""The errors that a call, or the decoding of its reply, can raise."""

CREDENTIAL_HEADERS = frozenset({"authorization", "x-api-key", "api-key", "cookie"})

_MAX_REPLY_BYTES = 4 << 20
_MAX_LOGGED_LENGTH = 1000


class Endpoint:
    def __init__(
        self, settings: BackendSettings, scheduler: Scheduler, session: aiohttp.ClientSession
    ) -> None:
        self.settings = settings
        self.address = settings.address
        self.pool = Pool(self.address, scheduler.clock)
        self.models = Models(None, settings.models)
        self.adapter: Adapter | None = None
        """The kind of server, once its metrics have shown it."""
        self.is_asleep = self.always_gives_usage = False
        self.tokens_counted_at = 0.0
        """When the engine's own token counter was last seen to move, or 0 if it never was.

        Any rank counts, since engines choose the rank themselves on some routes.
        """
        self.servers: list[Server] = []
        """A server for each data-parallel rank, or a single one for the whole URL."""
        self._scheduler = scheduler
        self._session = session
        self._logged: dict[str, str] = {}

    @property
    def name(self) -> str:
        return self.settings.display_name

    @property
    def kind(self) -> Adapter | None:
        """The kind of server, by its metrics or else by its model list."""
        return self.adapter or BY_OWNER.get(self.models.owner)

    @property
    def gives_usage_on_request(self) -> bool:
        """Whether it is known to. A model card is too little proof, since a relay may copy that."""
        return bool(
            (kind := self.adapter) and kind.gives_usage_on_request and not self.always_gives_usage
        )

    @property
    def is_up(self) -> bool:
        return any(server.backend.is_up for server in self.servers)

    @property
    def num_in_flight(self) -> int:
        return sum(server.backend.num_in_flight for server in self.servers)

    def configure(self, settings: BackendSettings, health: HealthSettings) -> None:
        self.settings, self.health_settings = settings, health
        self.own_headers, self.query_string = settings.own_headers, settings.query_string
        self.has_own_key = not CREDENTIAL_HEADERS.isdisjoint(self.own_headers)
        if settings.hosted:  # what it showed as an engine no longer holds
            self.adapter, self.is_asleep, self.models = None, False, Models(None, settings.models)
        if settings.models != self.models.configured:
            self.models = Models(self.models.cards, settings.models)
        self.set_num_ranks(
            max(1, len(self.servers)) if settings.ranks and not settings.hosted else 1
        )

    def set_num_ranks(self, num_ranks: int) -> None:
        """Adds or drops ranks. The rest keep their state, and a new one copies their draining."""
        del self.servers[num_ranks:]
        while len(self.servers) < num_ranks:
            self.servers.append(server := Server(self, self._scheduler))
            server.backend.is_draining = self.servers[0].backend.is_draining
        for rank, server in enumerate(self.servers):
            server.backend.rank = rank if num_ranks > 1 else None
            server.backend.name, server.health.settings = self.name, self.health_settings
            server.backend.public_name = self.settings.public_name
            server.backend.is_hosted = self.settings.hosted
            server.backend.labels, server.backend.role = self.settings.labels, self.settings.role
        self._copy_models_to_ranks()

    def set_cards(self, cards: Sequence[ModelCard]) -> None:
        if cards != self.models.cards:
            self.models = Models(cards, self.settings.models)
            self._copy_models_to_ranks()

    def _copy_models_to_ranks(self) -> None:
        accepted, context_tokens = self.models.accepted, self.models.context_tokens
        for server in self.servers:
            server.backend.models, server.backend.context_tokens = accepted, context_tokens
        names = ", ".join(self.models.unlisted)
        warning = f"is given models that it does not list, which are not advertised: {names}"
        self.log_change("unlisted", warning if names else "", logging.WARNING)

    def target(self, path: str) -> str:
        """The path and the query of a call to this server. `path` may have a query too."""
        prefix = self.address.prefix
        if self.settings.hosted and not path.startswith("/v1/messages"):
            # OpenAI's SDK adds no /v1 to a base URL, and providers give theirs for that SDK.
            is_versioned = self.settings.shown_url.rstrip("/ ").endswith("/v1")
            path = path.removeprefix("/v1") if prefix and not is_versioned else path
        if not self.query_string:
            return prefix + path
        return f"{prefix}{path}{'&' if '?' in path else '?'}{self.query_string}"

    def mark_down(self, why: str) -> None:
        """Takes it out of service until a probe passes. A hosted one has none, and is left in."""
        for server in () if self.settings.hosted else self.servers:
            server.health.mark_down(why)

    async def call(
        self,
        path: str,
        json: object = None,
        credentials: Mapping[str, str] | None = None,
        data: aiohttp.Payload | None = None,
        max_bytes: int = _MAX_REPLY_BYTES,
        method: str | None = None,
        timeout_s: float | None = None,
    ) -> tuple[int, bytes]:
        """The reply's status and body, within a time and a size. Raises one of `CALL_ERRORS`."""
        async with (
            fair_timeout(timeout_s or self.health_settings.probe_timeout_s),
            self._session.request(
                method or ("GET" if json is None and data is None else "POST"),
                URL(self.address.origin + self.target(path), encoded=True),
                json=json,
                data=data,
                headers={**({} if self.has_own_key else credentials or {}), **self.own_headers},
                ssl=self.pool.tls or True,
                allow_redirects=False,
            ) as reply,
        ):
            body = bytearray()
            async for part in reply.content.iter_any():
                body += part
                if len(body) > max_bytes:
                    raise ValueError(f"the reply is over {max_bytes >> 20} MiB")
            return reply.status, bytes(body)

    def log_change(self, topic: str, state: str, level: int = logging.INFO) -> None:
        """Logs the endpoint's state on a topic, if it differs from what was last logged."""
        state = state[:_MAX_LOGGED_LENGTH]
        if state and self._logged.get(topic) != state:
            log.log(level, "%s %s", self.name, state)
        self._logged[topic] = state


def describe_error(error: Exception) -> str:
    if isinstance(
        error, aiohttp.ClientResponseError
    ):  # its text has the URL, with any secret query
        return error.message
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)
