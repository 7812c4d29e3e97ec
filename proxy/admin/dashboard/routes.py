"""The dashboard's page and the data that it polls."""

from collections.abc import Callable
from importlib.resources import files
from operator import itemgetter

from aiohttp import web

from proxy.admin.state import ProxyState
from proxy.admin.status import Json, json_reply, status_of
from proxy.config.schema import Config
from proxy.server.workers.merging import merged_history, merged_status
from proxy.server.workers.siblings import Worker
from tracing.recent import BUCKET_S, NUM_BUCKETS, Tally
from tracing.records import record_of
from tracing.timeline import Timeline

_FILES = {
    "": ("index.html", "text/html"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    "/style.css": ("style.css", "text/css"),
    "/app.js": ("app.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
}
# Were a client's text ever to get into the page as markup, it could still run and load nothing.
_HEADERS = {"content-security-policy": "default-src 'self'; frame-ancestors 'none'"}
_GONE = "That request is no longer kept."
_NUM_LISTED = 50
_MAX_PLOTTED_GAPS = 1000


class Dashboard:
    def __init__(
        self,
        state: ProxyState,
        current_config: Callable[[], Config],
        worker_number: int,
        siblings: Worker | None,
    ) -> None:
        self._proxy = state
        self._current_config = current_config
        self._worker = siblings
        self._number = worker_number
        self._points: dict[tuple[int, str, int], Json] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(f"/ui{path}", self._file) for path in (*_FILES, "/")),
            web.get("/ui/state", self._state),
            web.get(r"/ui/requests/{worker:\d{1,4}}/{serial:\d{1,18}}", self._request),
        ]

    async def _file(self, request: web.Request) -> web.Response:
        if request.path == "/ui/":
            raise web.HTTPFound("../ui")  # the page's links are relative to that
        name, kind = _FILES[request.path.removeprefix("/ui")]
        text = files(__package__).joinpath("static", name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=kind, headers=_HEADERS)

    async def _state(self, request: web.Request) -> web.Response:
        self._proxy.recorder.flush()
        latest = list(self._proxy.recorder.recent.timelines)[: -_NUM_LISTED - 1 : -1]
        listed = [{"key": f"{self._number}/{n}"} | _summary(timeline) for n, timeline in latest]
        status, history = status_of(self._proxy), self._history()
        if self._worker:
            others = list((await self._worker.ask_others("GET", request.path)).values())
            status = merged_status(status, others)
            history = merged_history([history, *(other["history"] for other in others)])
            listed += [each for other in others for each in other["requests"]]
            listed = sorted(listed, key=itemgetter("unix_ms"), reverse=True)[:_NUM_LISTED]
        periods = {"history_s": BUCKET_S * NUM_BUCKETS, "bucket_s": BUCKET_S}
        return json_reply(status | periods | {"history": history, "requests": listed})

    async def _request(self, request: web.Request) -> web.Response:
        config, number = self._current_config(), int(request.match_info["worker"])
        if self._worker and number != self._number:
            if (detail := await self._worker.ask(number, "GET", request.path)) is None:
                raise web.HTTPNotFound(text=_GONE)
            return json_reply(detail)
        timeline = dict(self._proxy.recorder.recent.timelines).get(
            int(request.match_info["serial"])
        )
        if timeline is None:
            raise web.HTTPNotFound(text=_GONE)
        record, gaps_us = record_of(timeline, 0.0), timeline.gaps_us
        stride = 1 + len(gaps_us) // _MAX_PLOTTED_GAPS
        record.gaps_us = [max(gaps_us[n : n + stride]) for n in range(0, len(gaps_us), stride)]
        record.prefix_hashes = record.prefix_tokens = []
        link = record.trace_id and config.admin.trace_url.replace("{trace_id}", record.trace_id)
        return json_reply({"record": record, "gaps_per_point": stride, "trace_url": link})

    def _history(self) -> list[Json]:
        """A bucket's percentiles are kept for as long as its count stays the same."""
        now_bucket = int(self._proxy.scheduler.clock() // BUCKET_S)
        known, self._points = self._points, {}
        for bucket, tallies in self._proxy.recorder.recent.buckets:
            for name, tally in tallies.items():
                if now_bucket - bucket < NUM_BUCKETS:
                    key = bucket, name, tally.num_requests
                    self._points[key] = known.get(key) or _point(tally)
        return [
            {"ago_s": (now_bucket - bucket) * BUCKET_S, "class": name} | point
            for (bucket, name, _), point in self._points.items()
        ]


def _point(tally: Tally) -> Json:
    point: Json = {"requests": tally.num_requests, "good": tally.num_good}
    for name, samples in zip(("ttft", "tpot"), zip(*tally.samples, strict=True), strict=True):
        if known := sorted(sample for sample in samples if sample is not None):
            point[name] = [round(known[len(known) * rank // 100], 1) for rank in (50, 95)]
    return point


def _summary(timeline: Timeline) -> Json:
    call, answer = timeline.last_call, timeline.answer
    return {
        "unix_ms": timeline.arrived_unix_ns // 10**6,
        "model": timeline.model,
        "class": timeline.class_name,
        "backend": call and call.backend,
        "result": timeline.error or ("good" if timeline.is_good else "slow"),
        "prompt_tokens": answer.prompt_tokens or timeline.estimated_prompt_tokens,
        "cached_tokens": timeline.cached_tokens,
        "output_tokens": answer.num_tokens,
        "queue_ms": timeline.queue_ms,
        "ttft_ms": timeline.ttft_ms,
        "tpot_ms": timeline.tpot_ms,
    }
