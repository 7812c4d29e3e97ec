"""Suspects in the proxy's config: its limits, its pools, its routing and its number of backends."""

import json

import numpy as np

from policies.scheduler.waits import WAIT_FOR_DECODE_ROOM
from tokenlane.lab.search import MAX_BACKENDS
from tokenlane.report.diagnosis.backend_suspects import (
    NOTABLE_WASTE_PCT,
    POSSIBLE_WASTE_PCT,
    interference_evidence,
)
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.causes import Cause, Remedy, Suspect
from tokenlane.report.wording import in_ms

NO_POOLS = ("disaggregation.mode=never",)

_REFUSALS = {"rate_limit": ["rate_limited"], "slo": ["would_break_targets", "would_miss_target"]}
_CONCURRENCY_KEYS = "limit", "per_backend"
# The busiest backend's share of the misses, over an even share, at which the load is uneven.
_UNEVEN_RATIO = 1.7
# The share of the TTFT target from which a hand-over is worth a replay.
_NOTABLE_HANDOVER_SHARE = 0.1
_SLOW_LINK_RATIO = 2


def admission_limits(case: Case) -> list[Suspect]:
    run, misses, suspects = case.run, case.misses, []
    held = misses.refused | misses.mostly_in("proxy_queue")
    sections = case.recorded.scenario.config.get("admission", ())
    options = {
        each["policy"]: {k: v for k, v in each.items() if k != "policy"} for each in sections
    }
    # Records that name no config still name the policy that held each request.
    names = case.setup.get("admission") or run.counts("held_by", held).keys() & {"concurrency"}
    for name in dict.fromkeys(names):
        tied = misses.refused & run.has("error", *_REFUSALS.get(name, ()))
        if name != "slo" and (waited := held & run.has("held_by", name)).any():
            tied |= waited | (misses.refused & run.has("error", "queue_full", "queue_timeout"))
        if not tied.any():
            continue
        own = {key: value for key, value in options.get(name, {}).items() if value}
        settings = ", ".join(f"{key}: {json.dumps(value)}" for key, value in own.items())
        evidence = [
            f"{tied.sum():,} of the misses were held or refused by the admission policy `{name}`"
            f"{f' (`{settings}`)' if settings else ''}.",
            case.prefill_in_words,
        ]
        verb = "Remove" if name == "slo" else "Raise or remove"
        changes = (f"admission.{name}=off",) if name in options else ()
        held_ones = case.grep(f'"held_by":"{name}"')
        removal = Remedy(f"{verb} the policy `{name}` under `admission`.", changes, held_ones)
        limits = {key: own[key] for key in _CONCURRENCY_KEYS if key in own}
        milder = [_raised(name, limits, factor) for factor in (2, 4, 8) if limits]
        tied &= not case.is_saturated
        suspects.append(Suspect("queueing", evidence, tied, [removal], milder))
    return suspects


def _raised(name: str, limits: dict[str, int], factor: int) -> Remedy:
    steps = " and ".join(f"`{key}` from {old} to {old * factor}" for key, old in limits.items())
    changes = tuple(f"admission.{name}.{key}={old * factor}" for key, old in limits.items())
    return Remedy(f"In the admission policy `{name}`, raise {steps}.", changes)


def slow_transfer(case: Case) -> Suspect | None:
    run, pools, misses = case.run, case.pools, case.misses
    targets_ms = run["ttft_target_ms"][misses.missed & (run["ttft_target_ms"] > 0)]
    target_ms = targets_ms.mean() if len(targets_ms) else 0.0
    if pools is None or pools.handover_ms < _NOTABLE_HANDOVER_SHARE * target_ms:
        return None
    # Where the engine times its transfers, the rest of a hand-over is a wait for the decoder.
    phases, tied = case.phases, misses.mostly_in("handover")
    tied &= phases.transfer >= phases.decode_admission
    if _is_link_slow(case):
        tied |= misses.missed & run.has("held_by", WAIT_FOR_DECODE_ROOM.held_by)
    evidence = [
        f"A hand-over took {in_ms(pools.handover_ms)} on average, after a prefill of "
        f"{in_ms(phases.prefill[phases.served & phases.split].mean())}."
    ]
    faster = Remedy("Use a link ten times as fast between the pools.", ("link_gb_per_s=10x",))
    fastest = Remedy("Use a link fifty times as fast between the pools.", ("link_gb_per_s=50x",))
    milder = [*_auto_mode(case), faster]
    # What a fleet can serve by keeping off a slow link is not for want of backends.
    removals = [fastest, *(_fewer_splits(case) if _is_link_slow(case) else ())]
    return Suspect(
        "slow transfer", evidence, tied, removals if case.scenario else milder[:1], milder
    )


def _is_link_slow(case: Case) -> bool:
    """Whether moving a prompt's blocks usually takes far longer than computing them did."""
    phases = case.phases
    long = phases.served & phases.split
    long &= phases.uncached_tokens >= np.percentile(phases.uncached_tokens[long], 75)
    return bool(
        np.median(phases.transfer[long]) > _SLOW_LINK_RATIO * np.median(phases.prefill[long])
    )


def pool_imbalance(case: Case) -> Suspect | None:
    if (pools := case.pools) is None:
        return None
    size = pools.prefill_backends + pools.decode_backends
    step = max(1, size // 8) * (-1 if pools.short_pool == "decode" else 1)
    counts = [pools.prefill_backends + n * step for n in ((1, 2) if pools.short_pool else (1, -1))]
    removals = [
        Remedy(
            f"Give the role `prefill` to {count} of the backends and `decode` to {size - count}.",
            (f"prefill_backends={count}",),
        )
        for count in counts
        if 0 < count < size
    ]
    # With a slow link, less disaggregation would help too, and so hide the real cause.
    if not (removals := removals if _is_link_slow(case) else _fewer_splits(case) + removals):
        return None
    tied = case.misses.missed & (pools.short_pool is not None)
    return Suspect("pool imbalance", [pools.balance_in_words], tied, removals)


def _fewer_splits(case: Case) -> list[Remedy]:
    advice = "Use no pools: set `disaggregation: {mode: never}`, so that every backend does both."
    # The order matters: the first is advised if there is no replay, or if several tie in one.
    return [*_auto_mode(case), Remedy(advice, NO_POOLS)]


def _auto_mode(case: Case) -> list[Remedy]:
    advice = "Set `disaggregation: {mode: auto}`, which splits a request only where that pays."
    is_auto = case.setup.get("disaggregation") == "auto"
    return [] if is_auto else [Remedy(advice, ("disaggregation.mode=auto",))]


def routing(case: Case) -> Suspect | None:
    run, missed, name = case.run, case.misses.missed, case.setup.get("routing")
    num_backends = len(case.recorded.scenario.servers)
    if name == "slo" or num_backends < 2:
        return None
    instead = f" in place of `{name}`" if name else ""
    removals = [Remedy(f"Set `routing: {{policy: slo}}`{instead}.", ("routing=slo",))]
    if case.repeats.use and case.elsewhere_pct >= 2 * POSSIBLE_WASTE_PCT:
        is_notable = case.elsewhere_pct + case.evicted_pct >= NOTABLE_WASTE_PCT
        tied = (
            missed & ~case.had_slow_steps & (is_notable and case.elsewhere_pct > case.evicted_pct)
        )
        return Suspect("cache misses", [case.repeats.use.in_words], tied, removals)
    counts = run.counts("backend", case.misses.judged)
    for backend, count in counts.most_common(1):
        share, on_it = count / counts.total(), missed & run.has("backend", backend)
        if share * num_backends >= _UNEVEN_RATIO and on_it.sum() >= share * missed.sum():
            line = f"`{backend}`, one of {num_backends}, was sent {share:.0%} of the requests."
            return Suspect("uneven load", [line], on_it & (not case.is_saturated), removals)
    tied = (case.stalled | case.behind_prompts) & (not case.is_saturated)
    cause: Cause = "prefill interference" if tied.any() or case.is_saturated else "uneven load"
    return Suspect(cause, interference_evidence(case), tied, removals)


def fleet_size(case: Case, count: int | None = None) -> Suspect:
    """Suspects the number of backends, for every miss that no other suspect explains."""
    load, served = case.load, case.misses.judged & case.phases.served
    evidence = [case.prefill_in_words]
    if case.had_slow_steps.any():
        batch = np.median(load.during_decode(load.batch_size)[case.had_slow_steps & served])
        evidence.append(
            f"{case.had_slow_steps.sum():,} of the misses had slow steps, in batches of about "
            f"{batch:,.0f} answers; an idle backend's step takes {in_ms(case.idle_step_ms)}."
        )
    size = len(case.recorded.scenario.servers)
    advice = f"Run {count} backends in place of {size}." if count else "Add backends."
    remedy = Remedy(advice, (f"backends={count or min(2 * size, MAX_BACKENDS)}",))
    return Suspect("not enough backends", evidence, case.misses.missed, [remedy])
