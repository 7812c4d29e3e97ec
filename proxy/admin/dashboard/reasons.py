"""Finds the backends that are unlike their peers, and the likeliest reason for missed targets."""

from collections import Counter, defaultdict
from statistics import median

from proxy.admin.dashboard.figures import MissCount
from proxy.admin.dashboard.snapshot import BackendRow, PageState, Unlike
from proxy.admin.wording import counted, duration, explain_error

SILENT_S = 2.0
_MIN_CALLS = 5
_FAILING_SHARE = 0.2
_TPOT_FACTOR, _MIN_TPOT_EXCESS_MS = 1.5, 2.0
# Routing sends long prompts to few backends on purpose, so TTFT has to differ by much more.
_TTFT_FACTOR, _MIN_TTFT_EXCESS_MS = 4.0, 250.0
_SLOWNESS_FACTOR, _MIN_STEP_EXCESS_MS = 1.5, 2.0
_BUSIER_FACTOR = 2.0
_CULPRIT_SHARE = 0.7
_FULL_KV_USAGE = 0.9
_MAX_NAMED = 3

_HELD_BY = {
    "no_backend": "They wait in the proxy, because no backend that can serve them is up.",
    "cache_room": "They wait in the proxy for cache room: live sessions have outgrown the caches.",
    "slots": "They wait in the proxy, because the engines have no slot or no cache to spare.",
    "decode_room": "They wait in the proxy for room on a decode backend.",
    "concurrency": "They wait in the proxy behind a concurrency limit.",
    None: "They wait in the proxy's queue.",
}
_CAUSES = {
    "proxy": "The proxy is short of CPU, and adds the latency itself.",
    "client": "Their clients are slow to send the request or to read the answer.",
    "prefill": "Their time goes into prefill{where}: long prompts, cache misses or other prompts.",
    "transfer": "Their time goes into the KV transfer and admission to decode{where}.",
    "decode": "Tokens come too slowly{where}: batches are large, or prefills interrupt them.",
    "reply": "Their replies take too long{where}.",
}


def mark_outliers(backends: list[BackendRow]) -> None:
    """Sets each backend's `unlike` to the figure in which it differs and a sentence, or None."""
    groups = defaultdict(list)
    for backend in backends:
        groups[backend.role, backend.hosted, tuple(backend.models or ())].append(backend)
    for group in groups.values():
        for backend in group:
            backend.unlike = _difference(backend, [each for each in group if each is not backend])


def _difference(backend: BackendRow, peers: list[BackendRow]) -> Unlike | None:
    if backend.silent_s >= SILENT_S:
        return Unlike("silent", f"has sent nothing for {backend.silent_s:.0f} s")
    calls, failed = backend.calls, backend.failed
    if failed >= max(2, _FAILING_SHARE * calls):
        return Unlike("failed", f"failed or refused {failed} of its last {calls} calls")
    # Its best streams are compared, since a large batch slows a healthy backend too.
    streaming = [each for each in peers if each.streams >= _MIN_CALLS]
    if streaming and backend.streams >= _MIN_CALLS:
        own_ms, usual_ms = backend.best_tpot_ms or 0, median(e.best_tpot_ms or 0 for e in streaming)
        is_busier = backend.in_flight > _BUSIER_FACTOR * (
            1 + median(e.in_flight for e in streaming)
        )
        if not is_busier and own_ms > max(_TPOT_FACTOR * usual_ms, usual_ms + _MIN_TPOT_EXCESS_MS):
            against = f"{duration(own_ms)} a token at best, against {duration(usual_ms)}"
            return Unlike("tpot", f"decodes more slowly than its peers: {against}")
    # The cost model still knows a backend that `slo` has learnt to avoid.
    if backend.slowness and (others := [each.slowness for each in peers if each.slowness]):
        factor = backend.slowness / median(others)
        extra_ms = (factor - 1) * median(each.step_ms or 0 for each in peers)
        if factor > _SLOWNESS_FACTOR and extra_ms > _MIN_STEP_EXCESS_MS:
            return Unlike(
                "tpot", f"takes {factor:.1f} times as long as its peers for the same work"
            )
    timed = [each for each in peers if each.calls >= _MIN_CALLS and each.ttft_ms is not None]
    if timed and calls >= _MIN_CALLS and backend.ttft_ms is not None:
        own_ms, usual_ms = backend.ttft_ms, median(each.ttft_ms or 0 for each in timed)
        is_slower = own_ms > max(_TTFT_FACTOR * usual_ms, usual_ms + _MIN_TTFT_EXCESS_MS)
        if is_slower and calls - backend.good >= _FAILING_SHARE * calls:
            against = f"{duration(own_ms)} against {duration(usual_ms)}"
            return Unlike("ttft", f"is slower to the first token than its peers: {against}")
    return None


def reason_for(misses: list[MissCount], state: PageState) -> str:
    kinds: Counter[tuple[str, str | None]] = Counter()
    for each in misses:
        kinds[each.miss.cause, each.miss.detail] += each.count
    if not kinds:
        return ""
    [((cause, detail), _)] = kinds.most_common(1)
    by_backend: Counter[str] = Counter()
    for each in misses:
        if (each.miss.cause, each.miss.detail) == (cause, detail) and each.miss.backend:
            by_backend[each.miss.backend] += each.count
    culprit = next(
        (n for n, count in by_backend.items() if count >= _CULPRIT_SHARE * by_backend.total()), None
    )
    where = f" on {culprit}" if culprit else ""
    if cause == "error":
        return f"They end with {detail}{where}. {explain_error(detail or '')}".rstrip()
    if cause == "retry":
        return f"They lose time on a call that ends with {detail}{where}, and is made again."
    is_running = any(each.is_running for each in misses)
    silent = [each for each in state.backends if each.silent_s >= SILENT_S]
    # Requests also queue in the proxy behind those that hang on a backend.
    if is_running and silent and (cause == "queue" or any(e.name in by_backend for e in silent)):
        return _silence(silent, state.backends)
    if cause == "queue" and (detail or not state.saturated):
        return _HELD_BY.get(detail) or f"They wait in the proxy, held by the policy {detail}."
    involved = [each for each in state.backends if each.name in by_backend]
    for backend in involved:
        if backend.name == culprit and backend.unlike:
            return f"Backend {culprit} {backend.unlike.text}."
    if cause != "decode" and (queueing := _engine_queues(involved)):
        return queueing
    return _CAUSES["proxy" if state.saturated else cause].format(where=where)


def _silence(silent: list[BackendRow], backends: list[BackendRow]) -> str:
    length = f"{min(each.silent_s for each in silent):.0f} s"
    if len(silent) == 1:
        return f"Backend {silent[0].name} has sent nothing for {length}."
    if len(silent) == sum(each.state != "down" for each in backends):
        return f"No backend has sent anything for {length}."
    names = ", ".join(each.name for each in silent)
    which = f"Backends {names}" if len(silent) <= _MAX_NAMED else f"{len(silent)} backends"
    return f"{which} have sent nothing for {length}."


def _engine_queues(backends: list[BackendRow]) -> str | None:
    queueing = [each for each in backends if each.engine_waiting]
    if not queueing:
        return None
    where = queueing[0].name if len(queueing) == 1 else f"{len(queueing)} backends"
    waiting = counted(sum(each.engine_waiting or 0 for each in queueing), "request")
    is_full = all((each.kv_usage or 0) >= _FULL_KV_USAGE for each in queueing)
    why = "the KV cache is full" if is_full else "more arrives than it can start"
    return f"They queue inside the engine, where {why}: {waiting} waiting on {where}."
