"""Suspects among the backends: one that is unlike its peers, and the sizes of the engines."""

import math
from collections.abc import Iterable

import numpy as np

from policies.scheduler.waits import WAIT_FOR_CACHE_ROOM
from tokenlane.report.columns import Mask
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.causes import Cause, Remedy, Suspect
from tokenlane.report.diagnosis.peers import SLOW_RATIO
from tokenlane.report.replay.scenario import Scenario
from tokenlane.report.wording import in_ms, listed
from tracing.timeline import Outcome

# The share of repeated prefill that is worth a replay, and the share that is believed without one.
POSSIBLE_WASTE_PCT, NOTABLE_WASTE_PCT = 10, 40
# A rebuilt load is approximate, so a limit is tested once the peak comes this close to it.
_NEAR_LIMIT = 0.6
_MILDER_FACTORS, _AMPLE_FACTOR = (2, 4, 8), 16
_MIN_TOKEN_BUDGET = 256
_PREEMPTIONS_PER_MISS = 0.05


def refusing_backends(case: Case) -> Suspect | None:
    if not (failing := case.peers.failing):
        return None
    evidence, failed_on_it = [], case.no_requests
    for name, each in failing.items():
        codes = ", ".join(f"{count:,} × `{code}`" for code, count in each.codes.most_common(3))
        evidence.append(
            f"In the whole run, `{name}` failed {each.share:.0%} of its {each.num_calls:,} tries "
            f"({codes}), and its peers {each.peers_share:.0%}."
        )
        failed_on_it[each.rows] = True
    advice = f"Find out from the log of {_names(failing)} why it fails, and restart or replace it."
    remedy = Remedy(advice, tuple(f"replace={name}" for name in failing))
    # A replay reproduces refusals, but not timeouts or broken streams.
    failed = failed_on_it & case.misses.failed & ~case.run.has_outcome(Outcome.BUSY)
    tied = failed_on_it & case.misses.missed
    return Suspect("a backend refuses", evidence, tied, [remedy], proven=failed, is_fault=True)


def slow_backend(case: Case) -> Suspect | None:
    evidence = {
        name: f"A step on `{name}` takes {in_ms(each.step_ms)} where its peers take "
        f"{in_ms(each.peers_step_ms)} at the same load, going by {each.num_answers:,} answers."
        for name, each in case.peers.slow.items()
    }
    if case.scenario:
        evidence = _slow_by_profile(case.scenario) | evidence
    if not evidence:
        return None
    run, misses = case.run, case.misses
    on_it = run.has("backend", *evidence) | run.has("prefill_backend", *evidence)
    share, missed_share = (
        on_it[among].sum() / max(1, among.sum()) for among in (misses.judged, misses.missed)
    )
    served = f"{_names(evidence)} served {share:.0%} of the requests"
    served += "." if misses.is_healthy else f" and {missed_share:.0%} of the misses."
    advice = f"Check the GPU of {_names(evidence)} and what else runs on it, or replace it."
    return Suspect(
        "one slow backend",
        [*evidence.values(), served],
        on_it & (missed_share >= min(0.7, 1.5 * share)),
        [Remedy(advice, tuple(f"replace={name}" for name in evidence))],
        is_fault=True,
    )


def _slow_by_profile(scenario: Scenario) -> dict[str, str]:
    """Finds slow backends by their profiles, even if they served little or only prefill is slow."""
    found = {}
    for server in scenario.servers:
        best = scenario.best_peer(server)
        for work, own_ms, best_ms in (
            ("prompt", server.prefill_ms, best.prefill_ms),
            ("step", server.decode_ms, best.decode_ms),
        ):
            if own_ms >= SLOW_RATIO * best_ms > 0:
                found[server.name] = (
                    f"By its profile, a typical {work} takes {in_ms(own_ms)} on `{server.name}` "
                    f"and {in_ms(best_ms)} on `{best.name}`."
                )
    return found


def engine_slots(case: Case) -> Suspect | None:
    tied = _waited_for_slots(case)
    peaks = {name: case.load.batch_size.peak(number) for name, number in case.run.backends.items()}
    if case.scenario is None:
        if not tied.any():
            return None
        slots = round(max(peaks[name] for name in case.run.counts("prefill_backend", tied)))
    elif full := [
        server.profile.max_running
        for server in case.scenario.servers
        if peaks.get(server.name, 0) >= _NEAR_LIMIT * server.profile.max_running
    ]:
        slots = min(full)
    else:
        return None
    evidence = [f"An engine's limit on running requests is {slots:,}."]
    if tied.any():
        evidence.append(
            f"{tied.sum():,} of the misses waited for an engine that was at that limit."
        )

    def raised(factor: int) -> Remedy:
        advice = (
            f"Raise the engines' limit on running requests from {slots:,} to {slots * factor:,} "
            "(`--max-num-seqs` in vLLM)."
        )
        return Remedy(advice, (f"max_running={factor}x",))

    removal = raised(_AMPLE_FACTOR if case.scenario else _MILDER_FACTORS[0])
    return Suspect("engine slots", evidence, tied, [removal], list(map(raised, _MILDER_FACTORS)))


def _waited_for_slots(case: Case) -> Mask:
    """The misses that waited for a slot.

    At its slot limit an engine always has the same batch size. With a full cache the size varies.
    """
    if case.scenario is None and _is_preempting(case):
        return case.no_requests
    load, waited = case.load, case.waited_for_room
    backends, middles_s = np.where(waited, load.prefillers, np.nan), sum(case.room_wait_s) / 2
    slots = {name: load.batch_size.peak(number) for name, number in case.run.backends.items()}
    if case.scenario:
        slots |= {server.name: server.profile.max_running for server in case.scenario.servers}
    limits = np.array([slots[name] for name in case.run.backends] + [np.inf])
    limits = limits[np.nan_to_num(backends, nan=-1).astype(np.intp)]
    at_limit: Mask = waited & (load.batch_size.at(backends, np.asarray(middles_s)) > 0.95 * limits)
    if case.scenario or not at_limit.any():
        return at_limit
    # Requests of one size also fill a cache at one batch size, and the cache is then likelier.
    tokens = (case.run["prompt_tokens"] + case.run["output_tokens"])[case.phases.served]
    is_varied = np.nanstd(tokens) > 0.1 * np.nanmean(tokens)
    return at_limit if is_varied and at_limit.sum() >= waited.sum() / 2 else case.no_requests


def _is_preempting(case: Case) -> bool:
    """Whether the engines pre-empted often enough that a full cache could explain the misses."""
    return bool((case.run.num_preemptions or 0) > _PREEMPTIONS_PER_MISS * case.misses.missed.sum())


def cache_size(case: Case) -> Suspect | None:
    """Suspects the KV cache, which running requests may fill or which may evict idle prefixes."""
    run, scenario, sessions = case.run, case.scenario, case.sessions
    for_room = case.waited_for_room & ~_waited_for_slots(case)
    held = case.misses.missed & run.has("held_by", WAIT_FOR_CACHE_ROOM.held_by)
    is_nearly_full = scenario is not None and any(
        case.load.context_tokens.peak(run.backends.get(server.name, -1))
        >= _NEAR_LIMIT * server.profile.max_model_len
        for server in scenario.servers
    )
    # A session that has lost its history is free to move, so it is computed again anywhere.
    is_by_slo = case.setup.get("routing") == "slo"
    waste_pct = case.evicted_pct + case.elsewhere_pct * is_by_slo
    num_preempted = run.num_preemptions or 0
    if not (
        num_preempted
        or for_room.any()
        or held.any()
        or is_nearly_full
        or waste_pct >= POSSIBLE_WASTE_PCT
    ):
        return None

    cause: Cause = "cache capacity"
    evidence, tied = [], for_room | held
    if scenario and all("cache_tokens" in each.known for each in run.fleet.backends):
        evidence.append(
            f"A backend's KV cache holds {scenario.typical.profile.cache_tokens:,} tokens."
        )
    if num_preempted:
        evidence.append(
            f"The engines pre-empted requests {num_preempted:,} times, for lack of cache."
        )
        if _is_preempting(case):
            tied = tied | (case.misses.missed & ~case.had_slow_steps)
    if for_room.any():
        evidence.append(
            f"{for_room.sum():,} of the misses waited for an engine that was computing no prompt, "
            + (
                "and had slots free."
                if scenario
                else "so it had no room: in its cache, or in its slots."
            )
        )
    if case.repeats.use and waste_pct >= POSSIBLE_WASTE_PCT:
        evidence.append(case.repeats.use.in_words)
        if waste_pct >= NOTABLE_WASTE_PCT and (is_by_slo or case.evicted_pct > case.elsewhere_pct):
            tied = case.misses.missed & ~case.had_slow_steps
    if sessions and (held.any() or (sessions.cold_turn_pct or 0) >= POSSIBLE_WASTE_PCT):
        cause = "sessions outgrow the caches"
        evidence += sessions.in_words

    def larger(factor: int) -> Remedy:
        size = f" ({scenario.typical.profile.cache_tokens * factor:,} tokens)" if scenario else ""
        advice = (
            f"Give each engine {factor} times the KV cache{size}: more memory for it, or a smaller "
            "type such as fp8."
        )
        return Remedy(advice, (f"cache_tokens={factor}x",))

    milder = list(map(larger, _MILDER_FACTORS))
    if scenario and waste_pct >= POSSIBLE_WASTE_PCT:
        profile = scenario.typical.profile
        tokens = _MILDER_FACTORS[-1] * max(profile.cache_tokens, profile.offload_tokens // 2)
        advice = (
            f"Give each engine a CPU cache tier of {tokens:,} tokens (`--kv-offloading-size` in "
            "vLLM, in GiB)."
        )
        milder.insert(1, Remedy(advice, (f"offload_tokens={tokens}",)))
    removal = larger(_AMPLE_FACTOR if scenario else _MILDER_FACTORS[0])
    return Suspect(cause, evidence, tied, [removal], milder)


def small_token_budget(case: Case) -> Suspect | None:
    if case.scenario is None:
        return None
    profile = case.scenario.typical.profile
    chunk_ms, budget = 1000 * profile.token_budget * profile.costs.token_s, _fitting_budget(case)
    is_chunked = case.phases.uncached_tokens[case.phases.served] > profile.token_budget
    if chunk_ms > 2 * profile.step_ms or budget <= profile.token_budget or not is_chunked.any():
        return None
    evidence = [
        f"A step computes at most {profile.token_budget:,} prompt tokens, which take "
        f"{in_ms(chunk_ms)}, while the step itself costs {in_ms(profile.step_ms)}."
    ]
    return Suspect("token budget", evidence, case.no_requests, [_budget_of(case.scenario, budget)])


def large_token_budget(case: Case) -> Suspect | None:
    tied, scenario = case.stalled | case.behind_prompts, case.scenario
    if scenario is None:
        advice = "Lower the engines' token budget (`--max-num-batched-tokens` in vLLM)."
        remedy = Remedy(advice, ("token_budget=0.25x",))
        tied = case.stalled & (not case.is_saturated)
    elif (budget := _fitting_budget(case)) < scenario.typical.profile.token_budget:
        remedy = _budget_of(scenario, budget)
    else:
        return None
    if not case.stalled.any():
        return None
    return Suspect("prefill interference", interference_evidence(case), tied, [remedy])


def interference_evidence(case: Case) -> list[str]:
    counts = {
        "stalled, although their usual step was within the target": case.stalled.sum(),
        "waited to start behind other prompts": case.behind_prompts.sum(),
    }
    lines = [f"{count:,} of the misses {what}." for what, count in counts.items() if count]
    return [*lines, case.prefill_in_words]


def _fitting_budget(case: Case) -> int:
    """The power of two at which a step that is full of prefill stays within the TPOT target."""
    assert case.scenario
    server, targets_ms = case.scenario.typical, case.run["tpot_target_ms"][case.misses.missed]
    if not len(targets_ms := targets_ms[targets_ms > 0]) or not server.profile.costs.token_s:
        return server.profile.token_budget
    spare_ms = np.median(targets_ms) - server.decode_ms
    tokens = spare_ms / 1000 / (1.5 * server.profile.costs.token_s)
    return 1 << int(math.log2(max(tokens, _MIN_TOKEN_BUDGET)))


def _budget_of(scenario: Scenario, budget: int) -> Remedy:
    old = scenario.typical.profile.token_budget
    advice = (
        f"{'Raise' if budget > old else 'Lower'} the engines' token budget from {old:,} to "
        f"{budget:,} (`--max-num-batched-tokens` in vLLM)."
    )
    return Remedy(advice, (f"token_budget={budget}",))


def _names(backends: Iterable[str]) -> str:
    return listed([f"`{name}`" for name in backends])
