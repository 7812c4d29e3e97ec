"""`/admin/explain`, which says what would become of a request without sending it."""

from collections.abc import Callable

from aiohttp import web

from policies.api import Choice, Request, Tenant
from policies.api.request import NOBODY
from policies.scheduler.candidates import preferred
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import Reason, Split, Verdict, Wait
from proxy.admin.state import Json, error_reply, json_reply
from proxy.ingress.ingress import Ingress
from proxy.ingress.throttles import BodyMemory, Buffer
from proxy.lifecycle.fallbacks import first_usable
from proxy.protocol.errors import RequestError, bad_request
from proxy.protocol.routes import CHAT
from tracing.timeline import Timeline

_UNKNOWN_ROUTE = bad_request("unknown_route", "`route` is not a route of this proxy.")
_UNKNOWN_TENANT = bad_request("unknown_tenant", "`tenant` is not a tenant of this proxy.")


class Explain:
    def __init__(self, scheduler: Scheduler, current_ingress: Callable[[], Ingress]) -> None:
        self._scheduler = scheduler
        self._current_ingress = current_ingress

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/admin/explain", self._explain)]

    async def _explain(self, http: web.Request) -> web.Response:
        """Takes the body and the headers that a client would send to `?route=`."""
        ingress = self._current_ingress()
        if (route := ingress.setup.routes.find("POST", http.query.get("route", CHAT.path))) is None:
            return error_reply(_UNKNOWN_ROUTE)
        if (tenant := _tenant_of(http, ingress)) is None:
            return error_reply(_UNKNOWN_TENANT)
        timeline = Timeline(
            request_id=http.headers.get("x-request-id", ""),
            method="POST",
            route=route.path,
            operation=route.operation,
            arrived_at=ingress.clock(),
            arrived_unix_ns=0,
        )
        intake = await ingress.take_in(http, route, tenant, timeline, Buffer(BodyMemory()))
        if isinstance(intake, RequestError):
            return error_reply(intake)
        request = self._scheduler.classify(intake.request)
        request = first_usable(self._scheduler, request) if request.fallbacks else request
        verdict = self._scheduler.preview(request, intake.only)
        return json_reply(
            {
                "class": request.request_class.name,
                "tenant": tenant.name,
                "session": request.session and request.session.id,
                "prompt_tokens": request.prompt_tokens,
                "expected_output_tokens": request.expected_output_tokens,
                "targets": request.targets._asdict(),
                "decision": _decision(intake.error or verdict),
                "backends": self._predictions(request, ingress),
            }
        )

    def _predictions(self, request: Request, ingress: Ingress) -> list[Json]:
        now = ingress.clock()
        candidates = preferred(self._scheduler.candidates(request), request, now)
        return [
            {
                "name": backend.name,
                "is_candidate": backend in candidates,
                "load": backend.load,
                "cached_tokens": backend.cached_tokens(request),
                "predicted_ttft_ms": forecast and forecast.ttft_s * 1000,
            }
            for backend in ingress.fleet.backends
            for forecast in [backend.forecast(request, now)]
        ]


def _tenant_of(http: web.Request, ingress: Ingress) -> Tenant | None:
    """The tenant that `?tenant=` names, or else the one whose key the request carries."""
    tenants = ingress.setup.tenants
    if "tenant" in http.query:
        return tenants.by_name.get(http.query["tenant"])
    return NOBODY if isinstance(found := tenants.identify(http.headers), RequestError) else found


def _decision(verdict: Verdict | RequestError) -> Json:
    match verdict:
        case Choice(backend, reason):
            return {"action": "send", "backend": backend.name, "reason": reason}
        case Split(_, prefill, _, decode):
            return {"action": "split", "prefill": _decision(prefill), "decode": _decision(decode)}
        case Wait(kind, held_by, why, otherwise=otherwise):
            waiting: Json = {"action": "wait", "reason": f"{held_by}: {why}" if why else held_by}
            if kind is Reason.HOLD and otherwise:
                return waiting | {"action": "hold", "then": _decision(otherwise)}
            return waiting
    return {"action": "refuse", "code": verdict.code, "reason": verdict.message}
