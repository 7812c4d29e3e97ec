"""The causes that a request's own record proves, with no replay.

Each takes the misses that are still unexplained, and returns a suspect that proves some of them.
"""

import math

import numpy as np

from tokenlane.report.columns import Floats, Mask
from tokenlane.report.diagnosis.case import NEAR_TARGET, Case
from tokenlane.report.diagnosis.causes import Cause, Remedy, Suspect
from tokenlane.report.replay.scenario import DECODE_COSTS, PREFILL_COSTS
from tokenlane.report.wording import in_ms
from tracing.timeline import Outcome

# The share of a request's time for which the proxy's loop must be late, as in the proxy's warning.
_LATE_LOOP_SHARE = 0.2
# An advised target or speed leaves this factor of room over what an idle backend needs.
_HEADROOM = 2

_ADVICE_BY_OUTCOME: dict[str, str] = {
    Outcome.NO_BACKEND: "No backend was up. Find out why from the proxy's log, which says when "
    "each went down; `queue.no_backend_wait_s` rides out a short restart.",
    Outcome.TIMEOUT: "Look for a hung engine in the backends' logs. If the answers were merely "
    "long in coming, raise the limit under `timeouts`.",
    Outcome.SHUTDOWN: "The proxy stopped while they ran. Give it longer with `timeouts.drain_s`.",
    Outcome.PROXY_ERROR: "The proxy itself failed. Its log has the traceback.",
    Outcome.BUSY: "The backends refused them as busy. Keep the excess in the proxy with "
    "`admission: [{policy: concurrency, per_backend: N}]`, where N is what a backend accepts.",
    Outcome.CLIENT_ERROR: "The requests themselves were refused as bad. Fix what the clients send.",
    Outcome.CLIENT_LEFT: "The clients left before their answers ended. Check their timeouts.",
}


def errors(case: Case, unexplained: Mask) -> Suspect | None:
    run, misses = case.run, case.misses
    # An outage refuses requests, but not because the fleet is too small.
    failed = unexplained & (misses.failed | (misses.missed & run.has_outcome(Outcome.NO_BACKEND)))
    for backend in case.peers.failing.values():  # those have a cause of their own
        failed[backend.rows] = False
    if not failed.any():
        return None
    evidence = [f"Their errors are {case.misses.codes(failed)}."]
    moments_s = run["arrived_s"][failed]
    evidence.append(f"They arrived from {moments_s.min():,.0f} s to {moments_s.max():,.0f} s.")
    [(outcome, _)] = run.counts("outcome", failed).most_common(1)
    advice = _ADVICE_BY_OUTCOME.get(outcome, "Look up these requests in the backends' logs.")
    remedy = Remedy(advice, command=case.grep(f'"outcome":"{outcome}"'))
    return _proven("errors", evidence, failed, remedy)


def proxy_saturation(case: Case, unexplained: Mask) -> Suspect | None:
    run, lag_ms = case.run, case.run["loop_lag_ms"]
    delayed = _delayed_by(case, lag_ms, unexplained) & (
        lag_ms >= _LATE_LOOP_SHARE * run["ended_ms"]
    )
    if not delayed.any():
        return None
    share = lag_ms[delayed].sum() / run["ended_ms"][delayed].sum()
    evidence = [
        f"The proxy's event loop ran late for {share:.0%} of their time, and for each of them by "
        "more than it missed its target."
    ]
    advice = (
        "Give the proxy a core of its own, and run more processes with `tokenlane serve "
        "--workers N`, which needs `redis` in the config."
    )
    # A simulated proxy is never late, so a replay shows the run without this cause.
    command = ["tokenlane", "simulate", "--workload", str(run.paths[0])]
    remedy = Remedy(advice, command=command if case.scenario else case.grep('"loop_lag_ms"'))
    return _proven("proxy saturation", evidence, delayed, remedy)


def slow_clients(case: Case, unexplained: Mask) -> Suspect | None:
    waits_ms = case.run["client_wait_ms"]
    if not (delayed := _delayed_by(case, waits_ms, unexplained) & case.misses.slow_tokens).any():
        return None
    evidence = [f"The median one waited {in_ms(np.median(waits_ms[delayed]))} for its client."]
    advice = "Check the network of those clients, and that they read a stream as it comes."
    remedy = Remedy(advice, command=case.grep('"client_wait_ms"'))
    return _proven("slow clients", evidence, delayed, remedy)


def decode_speed(case: Case, unexplained: Mask) -> Suspect | None:
    run, misses, step_ms = case.run, case.misses, case.idle_step_ms
    allowed_ms = np.where(
        misses.on_total,
        misses.total_target_ms / misses.num_gaps.clip(1e-9),
        run["tpot_target_ms"],
    )
    hopeless = unexplained & (step_ms > NEAR_TARGET * allowed_ms) & (misses.num_gaps > 0)
    if not (hopeless := hopeless & case.phases.served).any():
        return None
    evidence = [
        f"An idle backend's step takes {in_ms(step_ms)}, and the targets of the median one allow "
        f"{in_ms(np.median(allowed_ms[hopeless]))} a token."
    ]
    factor = _speed_up(step_ms / allowed_ms[hopeless])
    advice = (
        f"Make decode about {factor} times as fast, by quantising the model or with faster GPUs, "
        "or else relax the target. More backends will not help."
    )
    return _proven(
        "decode speed", evidence, hopeless, Remedy(advice, _faster(case, DECODE_COSTS, factor))
    )


def prefill_speed(case: Case, unexplained: Mask) -> Suspect | None:
    run, misses, prefill_ms = case.run, case.misses, case.idle_prefill_ms
    decode_ms = misses.num_gaps * case.idle_step_ms
    allowed_ms = np.where(
        misses.on_total, misses.total_target_ms - decode_ms, run["ttft_target_ms"]
    )
    hopeless = unexplained & case.phases.served & (prefill_ms > NEAR_TARGET * allowed_ms)
    if not hopeless.any():
        return None
    rows = np.flatnonzero(hopeless)
    row = rows[np.argsort(prefill_ms[rows] / allowed_ms[rows])[len(rows) // 2]]
    evidence = [
        f"The median one has {run['prompt_tokens'][row]:,.0f} prompt tokens, which take an idle "
        f"backend {in_ms(prefill_ms[row])}, where its target allows {in_ms(allowed_ms[row])}."
    ]
    classes = run.counts("class", hopeless)
    named = {each["name"] for each in case.setup.get("classes", ()) if each.get("ttft_ms")}
    if classes.keys() <= named and not (run["total_target_ms"][hopeless] > 0).any():
        per_1k_ms = 1000 * prefill_ms[hopeless] / run["prompt_tokens"][hopeless].clip(1)
        slope = math.ceil(_HEADROOM * per_1k_ms.max())
        remedy = Remedy(
            f"Let the target grow with the prompt: set `ttft_ms_per_1k_tokens: {slope}` in the "
            f"class {', '.join(f'`{name}`' for name in classes)}, or else use faster hardware.",
            tuple(f"classes.{name}.ttft_ms_per_1k_tokens={slope}" for name in classes),
        )
    else:
        factor = _speed_up(prefill_ms[hopeless] / allowed_ms[hopeless].clip(1))
        advice = f"Make prefill about {factor} times as fast, or else relax the target."
        remedy = Remedy(advice, _faster(case, PREFILL_COSTS, factor))
    return _proven("prefill speed", evidence, hopeless, remedy)


PLAIN_CAUSES = errors, proxy_saturation, slow_clients, decode_speed, prefill_speed


def _proven(cause: Cause, evidence: list[str], among: Mask, remedy: Remedy) -> Suspect:
    return Suspect(cause, evidence, among, [remedy], proven=among)


def _delayed_by(case: Case, delays_ms: Floats, unexplained: Mask) -> Mask:
    return unexplained & case.phases.served & (delays_ms > 0) & (delays_ms >= case.misses.excess_ms)


def _speed_up(ratios_to_target: Floats) -> int:
    return math.ceil(_HEADROOM * np.percentile(ratios_to_target, 90))


def _faster(case: Case, costs: tuple[str, ...], factor: int) -> tuple[str, ...]:
    profile = case.recorded.scenario.typical.profile
    return tuple(f"{cost}={1 / factor:.2g}x" for cost in costs if getattr(profile, cost))
