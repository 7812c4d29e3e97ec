"""Finds the backends that are unlike their peers: those with the same role and models."""

from collections import defaultdict
from statistics import median

from proxy.admin.replies import Json
from proxy.admin.wording import duration

SILENT_S = 2.0
_MIN_CALLS = 5
_FAILING_SHARE = 0.2
_TPOT_FACTOR, _MIN_TPOT_EXCESS_MS = 1.5, 2.0
# Routing sends long prompts to few backends on purpose, so TTFT has to differ by much more.
_TTFT_FACTOR, _MIN_TTFT_EXCESS_MS = 4.0, 250.0
_BUSIER_FACTOR = 2.0


def mark_outliers(backends: list[Json]) -> None:
    """Sets each backend's `unlike` to the figure in which it differs and a sentence, or None."""
    groups = defaultdict(list)
    for backend in backends:
        groups[backend["role"], tuple(backend["models"] or ())].append(backend)
    for group in groups.values():
        for backend in group:
            found = _difference(backend, [each for each in group if each is not backend])
            backend["unlike"] = found and {"figure": found[0], "text": found[1]}


def _difference(backend: Json, peers: list[Json]) -> tuple[str, str] | None:
    if backend["silent_s"] >= SILENT_S:
        return "silent", f"has sent nothing for {backend['silent_s']:.0f} s"
    calls, failed = backend["calls"], backend["failed"]
    if failed >= max(2, _FAILING_SHARE * calls):
        return "failed", f"failed or refused {failed} of its last {calls} calls"
    # Its best streams are compared, since a large batch slows a healthy backend too.
    streaming = [each for each in peers if each["streams"] >= _MIN_CALLS]
    if streaming and backend["streams"] >= _MIN_CALLS:
        own_ms, usual_ms = backend["best_tpot_ms"], median(e["best_tpot_ms"] for e in streaming)
        is_busier = backend["in_flight"] > _BUSIER_FACTOR * (
            1 + median(e["in_flight"] for e in streaming)
        )
        if not is_busier and own_ms > max(_TPOT_FACTOR * usual_ms, usual_ms + _MIN_TPOT_EXCESS_MS):
            against = f"{duration(own_ms)} a token at best, against {duration(usual_ms)}"
            return "tpot", f"decodes more slowly than its peers: {against}"
    timed = [each for each in peers if each["calls"] >= _MIN_CALLS and each["ttft_ms"] is not None]
    if timed and calls >= _MIN_CALLS and backend["ttft_ms"] is not None:
        own_ms, usual_ms = backend["ttft_ms"], median(each["ttft_ms"] for each in timed)
        is_slower = own_ms > max(_TTFT_FACTOR * usual_ms, usual_ms + _MIN_TTFT_EXCESS_MS)
        if is_slower and calls - backend["good"] >= _FAILING_SHARE * calls:
            against = f"{duration(own_ms)} against {duration(usual_ms)}"
            return "ttft", f"is slower to the first token than its peers: {against}"
    return None
