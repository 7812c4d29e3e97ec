"""A backend as the proxy reaches it: its address, its connections and its health."""

import ssl
from functools import cache

from backends.health import Health
from backends.pool import Pool
from backends.settings import ANY_MODEL, BackendSettings, HealthSettings
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler

ModelCard = dict[str, object]


class Server:
    def __init__(self, settings: BackendSettings, scheduler: Scheduler) -> None:
        self.backend = Backend(settings.display_name)
        """What the scheduler knows about it."""
        self.address = settings.address
        self.pool = Pool(self.address, None, scheduler.clock)
        self.health = Health(self.backend, scheduler)
        self.cards: list[ModelCard] | None = None
        """Its own /v1/models, or None while that has not been readable."""

    @property
    def name(self) -> str:
        return self.backend.name

    def configure(self, settings: BackendSettings, health: HealthSettings) -> None:
        self.backend.name = settings.display_name
        self.backend.labels, self.backend.role = settings.labels, settings.role
        self.kv_events = settings.kv_events
        self.health.settings = health
        self._configured_models = settings.models
        self.take_cards(self.cards)
        key = settings.api_key and settings.api_key.strip()
        self.auth_headers = {"authorization": f"Bearer {key}"} if key else {}
        if self.address.is_tls:
            self.pool.tls = _tls_context(settings.ca_file)

    def take_cards(self, cards: list[ModelCard] | None) -> None:
        self.cards = cards
        lengths = {str(card["id"]): card.get("max_model_len") for card in cards or ()}
        self.backend.context_tokens = {
            name: size for name, size in lengths.items() if isinstance(size, int)
        }
        if self._configured_models:
            takes_any = ANY_MODEL in self._configured_models
            self.backend.models = None if takes_any else frozenset(self._configured_models)
        else:
            self.backend.models = (
                None if cards is None else frozenset(str(card["id"]) for card in cards)
            )


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file) if ca_file else _system_trust()


@cache
def _system_trust() -> ssl.SSLContext:
    """Shared, since loading the system's certificates takes tens of milliseconds."""
    return ssl.create_default_context()
