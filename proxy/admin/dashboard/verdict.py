"""Says whether targets are being met now, and if not, which, for whom and why."""

from collections import Counter
from operator import attrgetter

from proxy.admin.dashboard.figures import MissCount
from proxy.admin.dashboard.reasons import reason_for
from proxy.admin.dashboard.snapshot import Banner, ClassRow, Level, PageState
from proxy.admin.status import sums
from proxy.admin.wording import TARGET_NAMES, counted

# The report uses the first share for a healthy run, and the missed-targets alert uses the second.
HEALTHY_SHARE, FAILING_SHARE = 0.99, 0.95
_MIN_OVERDUE = 3
_MIN_RECOVERED = 20
_TENANT_SHARE = 0.8
_MAX_BACKEND_NOTES = 3


def verdict_of(state: PageState, misses: list[MissCount]) -> Banner:
    """The verdict on the fleet. It also sets each class's `share` within target and `level`."""
    for each in state.classes:
        num_counted = each.ended + each.overdue
        each.share = each.good / num_counted if num_counted else None
        each.level = _level(each)
    missing = [each for each in state.classes if each.level in ("warning", "bad")]
    missing.sort(key=lambda each: (each.level != "bad", each.share or 0))
    verdict = _class_verdict(missing[0], state, misses) if missing else _all_met(state.classes)
    if not state.ready:
        cause = "The proxy is shutting down" if state.shutting_down else "No backend is up"
        verdict = Banner("bad", f"{cause}, so requests cannot be served", verdict.evidence)
    elif not missing and (fault := _proxy_fault(state)):
        verdict = Banner("warning", fault, verdict.evidence)
    verdict.notes = [
        *(f"Also missing targets: {each.name}. {_evidence(each)}" for each in missing[1:]),
        *(note for note in _notes(state) if note not in f"{verdict.reason} {verdict.headline}."),
    ]
    return verdict


def _level(figures: ClassRow) -> Level:
    share, overdue = figures.share, figures.overdue
    # In a sudden outage, the last minute's good requests would hide the few that hang.
    if 2 * overdue >= figures.running and (overdue >= _MIN_OVERDUE or figures.stuck):
        return "bad"
    if share is None:
        return "idle"
    if share < FAILING_SHARE and not _has_recovered(figures):
        return "bad"
    return "warning" if share < HEALTHY_SHARE or figures.stuck else "good"


def _has_recovered(figures: ClassRow) -> bool:
    is_clean = not figures.overdue and figures.good_lately == figures.ended_lately
    return is_clean and figures.ended_lately >= _MIN_RECOVERED


def _all_met(classes: list[ClassRow]) -> Banner:
    total = ClassRow("all", **sums(classes, "ended", "good", "running", "overdue"))
    if total.ended:
        return Banner("good", "Targets are being met", _evidence(total))
    if running := total.running:
        evidence = f"{counted(running, 'request')} running, and none past its target."
        return Banner("idle", "No request has ended in the last minute", evidence)
    return Banner("idle", "There have been no requests to judge in the last minute")


def _class_verdict(figures: ClassRow, state: PageState, all_misses: list[MissCount]) -> Banner:
    misses = [each for each in all_misses if each.class_name == figures.name]
    # While most running requests are overdue, they explain the present better than ended ones.
    if 2 * figures.overdue >= figures.running:
        misses = [each for each in misses if each.is_running] or misses
    target = _commonest(misses, "miss.target")[0]
    misses = [each for each in misses if each.miss.target == target]
    who = f"class {figures.name}"
    tenant, share = _commonest(misses, "tenant")
    if tenant and share >= _TENANT_SHARE:
        who += f", {'for' if share == 1 else 'mostly for'} tenant {tenant}"
    has_recovered = _has_recovered(figures)
    if target in TARGET_NAMES:
        verb = "was" if has_recovered else "is being"
        headline = f"The {TARGET_NAMES[target]} target {verb} missed in {who}"
    else:
        headline = f"Requests {'were' if has_recovered else 'are'} failing in {who}"
    if has_recovered:
        headline += ", but the latest requests are good"
    return Banner(figures.level, headline, _evidence(figures), reason_for(misses, state))


def _commonest(misses: list[MissCount], key: str) -> tuple[str | None, float]:
    counts: Counter[str | None] = Counter()
    for miss in misses:
        counts[attrgetter(key)(miss)] += miss.count
    return next(((value, n / counts.total()) for value, n in counts.most_common(1)), (None, 0))


def _evidence(counts: ClassRow) -> str:
    sentences = []
    if overdue := counts.overdue:
        running = counted(counts.running, "running request")
        sentences.append(f"{overdue:,} of {running} {'is' if overdue == 1 else 'are'} past target.")
    if counts.ended:
        ended = counted(counts.ended, "request")
        sentences.append(f"{counts.good:,} of {ended} in the last minute ended within target.")
    return " ".join(sentences)


def _proxy_fault(state: PageState) -> str | None:
    """A fault that keeps the verdict from being green even if no class misses a target."""
    if silent := state.silent_workers:
        workers = counted(silent + state.workers, "worker")
        return f"No answer from {silent} of {workers}, so these figures are incomplete"
    if state.saturated:
        return "The proxy is short of CPU, and adds latency itself"
    states = {each.state for each in state.backends}
    if "ejected" in states and "up" not in states:
        return "Every backend in service has been ejected for faults"
    return None


def _notes(state: PageState) -> list[str]:
    notes = [f"{fault}."] if (fault := _proxy_fault(state)) else []
    backends = [
        f"Backend {each.name} {each.unlike.text}."
        if each.unlike and each.state != "down"
        else f"Backend {each.name} is {each.state}."
        for each in state.backends
        if each.unlike or each.state in ("down", "ejected")
    ]
    backends += [
        f"Backend {each.name} has {counted(num_ejected, 'ejected rank')}."
        for each in state.backends
        if each.state == "up"
        and (num_ejected := sum(rank.state == "ejected" for rank in each.ranks or ()))
    ]
    if len(backends) > _MAX_BACKEND_NOTES:
        backends = [f"{len(backends)} backends are down, ejected or unlike their peers."]
    notes += backends
    if given_up := sum(each.given_up for each in state.classes):
        clients = counted(given_up, "client")
        notes.append(f"{clients} left in the last minute after waiting past the target.")
    if waiting := state.sessions.waiting:
        notes.append(
            f"Sessions have outgrown the caches: {counted(waiting, 'turn')} waiting for room."
        )
    if state.redis and state.redis.state != "connected":
        notes.append(f"Redis is {state.redis.state}, so each replica schedules alone.")
    notes += [
        f"Discovery by {source.name} fails: {source.error}"
        for source in state.discovery
        if source.error
    ]
    return notes
