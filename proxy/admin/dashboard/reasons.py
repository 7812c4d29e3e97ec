"""Gives the likeliest reason for missed targets, from the misses and the fleet's state."""

from collections import Counter

from proxy.admin.dashboard.outliers import SILENT_S
from proxy.admin.replies import Json
from proxy.admin.wording import counted, explain_error

_CULPRIT_SHARE = 0.7
_FULL_KV_USAGE = 0.9
_MAX_NAMED = 3

_HELD_BY = {
    "no_backend": "They wait in the proxy, because no backend that can serve them is up.",
    "cache_room": "They wait in the proxy for cache room: live sessions have outgrown the caches.",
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


def reason_for(misses: list[Json], state: Json) -> str:
    kinds: Counter[tuple[str, str | None]] = Counter()
    for miss in misses:
        kinds[miss["cause"], miss["detail"]] += miss["count"]
    if not kinds:
        return ""
    [((cause, detail), _)] = kinds.most_common(1)
    by_backend: Counter[str] = Counter()
    for miss in misses:
        if (miss["cause"], miss["detail"]) == (cause, detail) and miss["backend"]:
            by_backend[miss["backend"]] += miss["count"]
    culprit = next(
        (n for n, count in by_backend.items() if count >= _CULPRIT_SHARE * by_backend.total()), None
    )
    where = f" on {culprit}" if culprit else ""
    if cause == "error":
        return f"They end with {detail}{where}. {explain_error(detail or '')}".rstrip()
    if cause == "retry":
        return f"They lose time on a call that ends with {detail}{where}, and is made again."
    is_running = any(miss["running"] for miss in misses)
    silent = [each for each in state["backends"] if each["silent_s"] >= SILENT_S]
    # Requests also queue in the proxy behind those that hang on a backend.
    if is_running and silent and (cause == "queue" or any(e["name"] in by_backend for e in silent)):
        return _silence(silent, state["backends"])
    if cause == "queue" and (detail or not state["saturated"]):
        return _HELD_BY.get(detail) or f"They wait in the proxy, held by the policy {detail}."
    involved = [each for each in state["backends"] if each["name"] in by_backend]
    for backend in involved:
        if backend["name"] == culprit and backend["unlike"]:
            return f"Backend {culprit} {backend['unlike']['text']}."
    if cause != "decode" and (queueing := _engine_queues(involved)):
        return queueing
    return _CAUSES["proxy" if state["saturated"] else cause].format(where=where)


def _silence(silent: list[Json], backends: list[Json]) -> str:
    length = f"{min(each['silent_s'] for each in silent):.0f} s"
    if len(silent) == 1:
        return f"Backend {silent[0]['name']} has sent nothing for {length}."
    if len(silent) == sum(each["state"] != "down" for each in backends):
        return f"No backend has sent anything for {length}."
    names = ", ".join(each["name"] for each in silent)
    which = f"Backends {names}" if len(silent) <= _MAX_NAMED else f"{len(silent)} backends"
    return f"{which} have sent nothing for {length}."


def _engine_queues(backends: list[Json]) -> str | None:
    queueing = [each for each in backends if each["engine_waiting"]]
    if not queueing:
        return None
    where = queueing[0]["name"] if len(queueing) == 1 else f"{len(queueing)} backends"
    waiting = counted(sum(each["engine_waiting"] for each in queueing), "request")
    is_full = all((each["kv_usage"] or 0) >= _FULL_KV_USAGE for each in queueing)
    why = "the KV cache is full" if is_full else "more arrives than it can start"
    return f"They queue inside the engine, where {why}: {waiting} waiting on {where}."
