"""The routes that add, list and remove backends, in the form that SMG's clients expect."""

import contextlib
from collections.abc import Callable
from typing import Literal

import msgspec
from aiohttp import web

from backends.address import Address
from backends.endpoint import Endpoint
from backends.registry import Registration
from backends.settings import BackendSettings
from proxy.admin.state import Json, ProxyState, error_reply, json_reply
from proxy.admin.workers import Worker
from proxy.config.checks import may_hold_backend_keys
from proxy.config.schema import Config
from proxy.protocol.errors import RequestError, bad_request

_MAX_WORKERS = 10_000
_INVALID = bad_request("invalid_worker", "The body does not describe a worker.")
_NOT_FOUND = bad_request("worker_not_found", "No worker has that id or URL.", 404)
_CONFLICT = bad_request("worker_conflict", "Another worker has that name.", 409)


class _Spec(msgspec.Struct):
    """The body of a POST. SMG's other fields are ignored, and none can name a local file."""

    url: str
    name: str | None = None
    worker_type: Literal["regular", "prefill", "decode"] | None = None
    api_key: str | None = None
    labels: dict[str, str] | None = None


class WorkerRoutes:
    def __init__(
        self, state: ProxyState, current_config: Callable[[], Config], worker: Worker | None
    ) -> None:
        self._state = state
        self._current_config = current_config
        self._worker = worker

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/workers", self._list),
            web.post("/workers", self._add),
            web.get("/workers/{id:.+}", self._show),
            web.delete("/workers/{id:.+}", self._remove),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        workers = [_described(endpoint) for endpoint in self._state.fleet.endpoints]
        return json_reply({"workers": workers, "total": len(workers)})

    async def _show(self, request: web.Request) -> web.Response:
        endpoint = self._find(request.match_info["id"])
        return json_reply(_described(endpoint)) if endpoint else error_reply(_NOT_FOUND)

    async def _add(self, request: web.Request) -> web.Response:
        if isinstance(settings := self._settings_in(await request.read()), RequestError):
            return error_reply(settings)
        if self._find(settings.display_name) not in (None, self._find(settings.url)):
            return error_reply(_CONFLICT)
        if len(self._state.fleet.endpoints) >= _MAX_WORKERS:
            return error_reply(_CONFLICT.saying(f"There are {_MAX_WORKERS} workers already."))
        self._apply(self._state.registry.add(settings))
        added = self._find(settings.url)  # if the config lists it too, its name there stands
        return await self._accept(request, added.settings if added else settings)

    async def _remove(self, request: web.Request) -> web.Response:
        if (endpoint := self._find(request.match_info["id"])) is None:
            return error_reply(_NOT_FOUND)
        self._apply(self._state.registry.remove(endpoint.address))
        return await self._accept(request, endpoint.settings)

    def _settings_in(self, body: bytes) -> BackendSettings | RequestError:
        try:
            fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Spec))
            kind = fields.pop("worker_type")
            fields["role"] = None if kind == "regular" else kind
            Address.parse(fields["url"])  # a query may be a secret, which Redis would hold in clear
            given = {key: value for key, value in fields.items() if value is not None}
            settings = msgspec.convert(given, BackendSettings)
        except (ValueError, RecursionError) as error:
            return _INVALID.saying(f"The body does not describe a worker: {error}.")
        if settings.api_key and not may_hold_backend_keys(self._current_config(), self._state.host):
            return _INVALID.saying(
                "Anyone who reaches the proxy would use that api_key. Give the clients keys under "
                "`tenants`, or set allow_anonymous."
            )
        if settings.api_key and self._state.replica and not self._current_config().secrets:
            return _INVALID.saying(
                "Set auth.secret or admin.key, to encrypt that api_key in Redis."
            )
        return settings

    def _find(self, name_or_url: str) -> Endpoint | None:
        address = None
        with contextlib.suppress(ValueError):
            address = Address.parse(name_or_url)
        endpoints = self._state.fleet.endpoints
        return next(
            (
                e
                for e in endpoints
                if name_or_url in (e.name, e.settings.public_name) or e.address == address
            ),
            None,
        )

    def _apply(self, change: Registration) -> None:
        self._state.configure_fleet()
        if self._state.replica:
            self._state.replica.share_registration(change)

    async def _accept(self, request: web.Request, settings: BackendSettings) -> web.Response:
        if self._worker:  # directly too, since Redis may be out of reach
            await self._worker.ask_others(request.method, request.raw_path, await request.read())
        name = settings.display_name
        location = f"/workers/{name}"
        reply = {
            "status": "accepted",
            "worker_id": name,
            "url": settings.shown_url,
            "location": location,
        }
        return web.json_response(reply, status=202, headers={"location": location})


def _described(endpoint: Endpoint) -> Json:
    settings = endpoint.settings
    return {
        "id": endpoint.name,
        "url": settings.shown_url,
        "worker_type": "regular" if settings.role == "both" else settings.role,
        "model_id": next((card["id"] for card in endpoint.models.advertised), None),
        "is_healthy": endpoint.is_up,
        "load": endpoint.num_in_flight,
        "labels": settings.labels,
    }
