"""Says whether targets are being met now, and if not, which, for whom and why."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from proxy.admin.dashboard.figures import Json
from proxy.admin.dashboard.reasons import reason_for
from proxy.admin.wording import TARGET_NAMES, counted

# The report's bound for a healthy run, and that of the alert on missed targets.
HEALTHY_SHARE, FAILING_SHARE = 0.99, 0.95
_MIN_OVERDUE = 3
_MIN_RECOVERED = 20
_MOSTLY = 0.8
_MAX_BACKEND_NOTES = 3

Level = Literal["good", "idle", "warning", "bad"]


class Verdict(Struct):
    level: Level
    headline: str
    evidence: str = ""
    reason: str = ""
    notes: list[str] = []
    """Whatever else is wrong, whether or not it costs a target."""


def verdict_of(state: Json) -> Verdict:
    """Also gives each class its `share` within target, and its `level`."""
    for each in state["classes"]:
        num_counted = each["ended"] + each["overdue"]
        each["share"] = each["good"] / num_counted if num_counted else None
        each["level"] = _level(each)
    missing = [each for each in state["classes"] if each["level"] in ("warning", "bad")]
    missing.sort(key=lambda each: (each["level"] != "bad", each["share"]))
    verdict = _on_class(missing[0], state) if missing else _all_met(state["classes"])
    if not state["ready"]:
        cause = "The proxy is shutting down" if state["shutting_down"] else "No backend is up"
        verdict = Verdict("bad", f"{cause}, so requests cannot be served", verdict.evidence)
    elif not missing and (flaw := _flaw(state)):
        verdict = Verdict("warning", flaw, verdict.evidence)
    verdict.notes = [
        *(f"Also missing targets: {each['name']}. {_evidence(each)}" for each in missing[1:]),
        *(note for note in _notes(state) if note not in f"{verdict.reason} {verdict.headline}."),
    ]
    return verdict


def _level(of_class: Json) -> Level:
    share, overdue = of_class["share"], of_class["overdue"]
    # In a sudden outage, the last minute's good requests would hide the few that hang.
    if 2 * overdue >= of_class["running"] and (overdue >= _MIN_OVERDUE or of_class["stuck"]):
        return "bad"
    if share is None:
        return "idle"
    if share < FAILING_SHARE and not _has_recovered(of_class):
        return "bad"
    return "warning" if share < HEALTHY_SHARE or of_class["stuck"] else "good"


def _has_recovered(of_class: Json) -> bool:
    is_clean = not of_class["overdue"] and of_class["good_lately"] == of_class["ended_lately"]
    return is_clean and of_class["ended_lately"] >= _MIN_RECOVERED


def _all_met(classes: list[Json]) -> Verdict:
    ended, good, running, overdue = (
        sum(each[key] for each in classes) for key in ("ended", "good", "running", "overdue")
    )
    if ended:
        total = {"ended": ended, "good": good, "running": running, "overdue": overdue}
        return Verdict("good", "Targets are being met", _evidence(total))
    if running:
        evidence = f"{counted(running, 'request')} running, and none past its target."
        return Verdict("idle", "No request has ended in the last minute", evidence)
    return Verdict("idle", "There have been no requests to judge in the last minute")


def _on_class(of_class: Json, state: Json) -> Verdict:
    misses = [each for each in state["misses"] if each["class"] == of_class["name"]]
    # While most of what is running is overdue, that is the trouble now.
    if 2 * of_class["overdue"] >= of_class["running"]:
        misses = [each for each in misses if each["running"]] or misses
    target = _commonest(misses, "target")[0]
    misses = [each for each in misses if each["target"] == target]
    who = f"class {of_class['name']}"
    tenant, share = _commonest(misses, "tenant")
    if tenant and share >= _MOSTLY:
        who += f", {'for' if share == 1 else 'mostly for'} tenant {tenant}"
    has_recovered = _has_recovered(of_class)
    if target in TARGET_NAMES:
        verb = "was" if has_recovered else "is being"
        headline = f"The {TARGET_NAMES[target]} target {verb} missed in {who}"
    else:
        headline = f"Requests {'were' if has_recovered else 'are'} failing in {who}"
    if has_recovered:
        headline += ", but the latest requests are good"
    return Verdict(of_class["level"], headline, _evidence(of_class), reason_for(misses, state))


def _commonest(misses: list[Json], key: str) -> tuple[str | None, float]:
    counts: Counter[str | None] = Counter()
    for miss in misses:
        counts[miss[key]] += miss["count"]
    return next(((value, n / counts.total()) for value, n in counts.most_common(1)), (None, 0))


def _evidence(counts: Json) -> str:
    sentences = []
    if overdue := counts["overdue"]:
        running = counted(counts["running"], "running request")
        sentences.append(f"{overdue:,} of {running} {'is' if overdue == 1 else 'are'} past target.")
    if counts["ended"]:
        ended = counted(counts["ended"], "request")
        sentences.append(f"{counts['good']:,} of {ended} in the last minute ended within target.")
    return " ".join(sentences)


def _flaw(state: Json) -> str | None:
    """What keeps the verdict from being green although no class misses a target."""
    if silent := state["silent_workers"]:
        workers = counted(silent + state["workers"], "worker")
        return f"No answer from {silent} of {workers}, so these figures are incomplete"
    if state["saturated"]:
        return "The proxy is short of CPU, and adds latency itself"
    if not any(each["state"] == "up" for each in state["backends"]):
        return "Every backend in service has been ejected for faults"
    return None


def _notes(state: Json) -> list[str]:
    notes = [f"{flaw}."] if (flaw := _flaw(state)) else []
    backends = [
        f"Backend {each['name']} {each['unlike']['text']}."
        if each["unlike"] and each["state"] != "down"
        else f"Backend {each['name']} is {each['state']}."
        for each in state["backends"]
        if each["unlike"] or each["state"] in ("down", "ejected")
    ]
    if len(backends) > _MAX_BACKEND_NOTES:
        backends = [f"{len(backends)} backends are down, ejected or unlike their peers."]
    notes += backends
    if given_up := sum(each["given_up"] for each in state["classes"]):
        clients = counted(given_up, "client")
        notes.append(f"{clients} left in the last minute after waiting past the target.")
    if waiting := state["sessions"]["waiting"]:
        notes.append(
            f"Sessions have outgrown the caches: {counted(waiting, 'turn')} waiting for room."
        )
    if state["redis"] and state["redis"]["state"] != "connected":
        notes.append(f"Redis is {state['redis']['state']}, so each replica schedules alone.")
    notes += [
        f"Discovery by {source['name']} fails: {source['error']}"
        for source in state["discovery"]
        if source["error"]
    ]
    return notes
