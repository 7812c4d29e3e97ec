"""Names the one cause behind most of a run's missed targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct

from tokenlane.report.cache_use import CacheUse
from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.phases import Phases, PrefillTime
from tokenlane.report.pools import Pools
from tracing.timeline import Outcome

Cause = Literal[
    "healthy",
    "queueing",
    "cache capacity",
    "cache misses",
    "prefill interference",
    "prefill speed",
    "decode speed",
    "one slow backend",
    "not enough backends",
    "slow transfer",
    "pool imbalance",
    "errors",
]

SlowTo = Literal["start", "continue", "start and continue"] | None

_HEALTHY_GOOD_SHARE = 0.99
_SATURATED_PREFILL_SHARE = 0.75
_SLOW_BACKEND_RATIO = 1.6
_NOTABLE_WASTE_PCT = 40

_MEANINGS: dict[Cause, tuple[str, str]] = {
    "healthy": ("Requests are within their targets.", "Nothing."),
    "queueing": (
        "Requests wait to start, although the backends have time to spare.",
        "Raise the limit that holds them, or give the class that suffers a higher priority.",
    ),
    "cache capacity": (
        "The backends' KV caches are too small for this traffic.",
        "Give the engines more KV cache: more memory for it, or a smaller type such as fp8.",
    ),
    "cache misses": (
        "Prompts are computed again that another backend has already seen.",
        "Route by prefix, with `routing: {policy: slo}`.",
    ),
    "prefill interference": (
        "Requests stall, or wait to start, while other requests' long prompts are computed.",
        "Use `slo` routing with targets set; if it is on, lower the engines' token budget.",
    ),
    "prefill speed": (
        "Prompts take longer to compute than their TTFT target allows, even with no wait.",
        "Let the target grow with the prompt (`ttft_ms_per_1k_tokens`), or use faster hardware.",
    ),
    "decode speed": (
        "Tokens come too slowly even in the smallest batches.",
        "Speed up the model (quantise it, or use faster GPUs); more backends will not help.",
    ),
    "one slow backend": (
        "One backend is much slower than the others.",
        "Take it out of the config, and check its GPU and what else runs on it.",
    ),
    "not enough backends": (
        "The fleet is saturated.",
        "Add backends; `tokenlane simulate --config CONFIG --workload RUN --find-backends 99` says "
        "how many, given the config and the records of this run.",
    ),
    "slow transfer": (
        "Split requests wait for their KV blocks to reach the decode backend.",
        "Use a faster link, or `disaggregation: {mode: auto}`, which splits only where it pays.",
    ),
    "pool imbalance": (
        "One of the prefill and decode pools is short, while the other has time to spare.",
        "Move backends between them; `tokenlane simulate --prefill-backends N` compares splits.",
    ),
    "errors": (
        "Requests fail before they can be slow.",
        "Look up the commonest error code in the log of the proxy and of its backend.",
    ),
}


class Verdict(Struct):
    cause: Cause
    summary: str
    slow_to: SlowTo
    evidence: list[str]
    try_next: str


@dataclass
class Diagnosis:
    run: Columns
    phases: Phases
    prefills: PrefillTime
    cache_use: CacheUse | None
    pools: Pools | None
    steady: Mask

    def verdict(self) -> Verdict:
        run = self.run
        judged = self.steady & ~run.has_outcome(
            Outcome.CLIENT_ERROR, Outcome.CLIENT_LEFT, Outcome.CLIENT_STALLED
        )
        if not judged.any():
            judged = self.steady
        missed = judged & (run["good"] == 0)
        evidence = [f"{missed.sum()} of {judged.sum()} requests missed their targets or failed."]
        if num_left_out := (self.steady & ~judged).sum():
            evidence.append(f"{num_left_out} more were bad requests, or their client left.")
        if 1 - missed.sum() / judged.sum() >= _HEALTHY_GOOD_SHARE:
            return _verdict("healthy", None, evidence)

        blamed = self._blame()
        cause = max(blamed, key=lambda each: (blamed[each] & missed).sum())
        explained = blamed[cause] & missed
        if cause != "errors" and (found := self._slow_backend(missed)):
            cause, reasons = "one slow backend", [found]
        else:
            reasons = self._evidence(cause, explained)
            cause = self._behind(cause, reasons)
        return _verdict(cause, self._slow_to(missed), evidence + reasons)

    def _blame(self) -> dict[Cause, Mask]:
        """What each request would owe a miss to, going by its own longest phase."""
        run, phases = self.run, self.phases
        late_start = phases.served & (self._start_excess_ms > self._decode_excess_ms)
        late_tokens = phases.served & ~late_start
        waits = [phases.proxy_queue, phases.engine_queue, phases.prefill, phases.handover]
        longest = np.argmax(np.nan_to_num(waits), axis=0)
        # Requests wait for a decode backend whose link is behind, too.
        if self.pools and self.pools.handover_ms > np.nanmean(run["ttft_target_ms"]):
            longest[run["waited_for_decode"] == 1] = 3
        in_proxy_queue, in_engine_queue = late_start & (longest == 0), late_start & (longest == 1)
        for_room = in_engine_queue & (self._prefill_share_of_engine_queue < 0.5)
        # `slo` holds a request for the prompts that it would otherwise wait for in the engine.
        behind_prompts = (in_engine_queue & ~for_room) | (in_proxy_queue & (self._holder == "slo"))
        refused = run.has_outcome(Outcome.BUSY)
        slow_steps = late_tokens & (self._pace_ms > 0.9 * run["tpot_target_ms"])
        slow_steps &= self._prefill_share_of_decode < 0.5
        slow_alone = slow_steps & (self._best_pace_ms > 0.9 * run["tpot_target_ms"])
        return {
            "errors": ~phases.served & ~refused,
            "slow transfer": (late_start | refused) & (longest == 3),
            "queueing": (refused & (longest != 3)) | (in_proxy_queue & ~behind_prompts),
            "cache capacity": for_room,
            "prefill speed": late_start & (longest == 2),
            "decode speed": slow_alone,
            "not enough backends": slow_steps & ~slow_alone,
            "prefill interference": (late_tokens & ~slow_steps) | behind_prompts,
        }

    def _behind(self, cause: Cause, evidence: list[str]) -> Cause:
        """Waits and stalls may be only the symptoms of wasted prefill, or of too much of it."""
        if cause in ("errors", "decode speed", "slow transfer"):
            return cause
        if self.pools and self.pools.short_pool and cause != "prefill speed":
            evidence.append(self.pools.balance_in_words)
            return "pool imbalance"
        if cause == "cache capacity":
            return cause
        prefill_share, use = self.prefills.share_of(self.run.backend_names.values()), self.cache_use
        evidence.append(f"The backends spent {prefill_share:.0%} of their time on prefill.")
        is_saturated = prefill_share >= _SATURATED_PREFILL_SHARE
        is_from_prefill = is_saturated or cause != "queueing"
        if use and is_from_prefill and use.evicted_pct + use.elsewhere_pct >= _NOTABLE_WASTE_PCT:
            evidence.append(use.in_words)
            return "cache capacity" if use.evicted_pct > use.elsewhere_pct else "cache misses"
        return "not enough backends" if is_saturated and cause != "prefill speed" else cause

    def _evidence(self, cause: Cause, among: Mask) -> list[str]:
        run, phases, count = self.run, self.phases, among.sum()

        def usual(values: Floats) -> str:
            known = values[among & ~np.isnan(values)]
            return f"{np.median(known):,.0f} ms" if len(known) else "an unknown time"

        if cause == "errors":
            codes = ", ".join(f"{n} × {code}" for (_, code), n in run.errors.most_common(3))
            return [f"{count} failed. The commonest errors: {codes}."]
        started_late = np.mean(self._start_excess_ms[among] > self._decode_excess_ms[among]) > 0.5
        if started_late or cause == "queueing":
            lines = [
                f"{count} of them were refused or started late. The median one spent "
                f"{usual(phases.proxy_queue)} in the proxy's queue, {usual(phases.engine_queue)} "
                f"in the engine's and {usual(phases.prefill)} on prefill."
            ]
            if cause == "slow transfer":
                lines.append(f"Its hand-over to decode took {usual(phases.handover)}.")
            elif cause == "cache capacity":
                lines.append(
                    "No prompt was being computed for most of that wait, so the engine had no room "
                    "for them: in its KV cache, or under its limit on running requests."
                )
            elif cause == "queueing" and self._holder:
                lines.append(f"Most were held by the policy `{self._holder}`.")
            return lines
        return [
            f"{count} of them missed on TPOT. The median one had {usual(self._tpot_ms)} against "
            f"{usual(run['tpot_target_ms'])}, while its usual step took {usual(self._pace_ms)}.",
            f"The run's fastest answers had steps of {self._best_pace_ms:.0f} ms.",
        ]

    def _slow_backend(self, missed: Mask) -> str | None:
        """By each one's best steps, since a backend that is merely busy has some quick ones."""
        run, paces_ms = self.run, {}
        for name, number in run.backend_names.items():
            own = self._pace_ms[(run["backend"] == number) & self.steady]
            if len(own := own[~np.isnan(own)]):
                paces_ms[name] = float(np.percentile(own, 5))
        if len(paces_ms) < 2:
            return None
        slowest = max(paces_ms, key=paces_ms.__getitem__)
        others_ms = np.median([pace for name, pace in paces_ms.items() if name != slowest])
        share = (run["backend"][missed] == run.backend_names[slowest]).mean()
        if paces_ms[slowest] < _SLOW_BACKEND_RATIO * others_ms or share < 0.7:
            return None
        return (
            f"{share:.0%} of them were on {slowest}, whose best steps take "
            f"{paces_ms[slowest]:.0f} ms against {others_ms:.0f} ms on the others."
        )

    def _slow_to(self, missed: Mask) -> SlowTo:
        starts, continues = (
            (excess_ms[missed] > 0).mean() > 0.2
            for excess_ms in (self._start_excess_ms, self._decode_excess_ms)
        )
        if starts and continues:
            return "start and continue"
        return "start" if starts else "continue" if continues else None

    @cached_property
    def _tpot_ms(self) -> Floats:
        num_gaps = self.run["output_tokens"] - 1
        return self.phases.decode / np.where(num_gaps > 0, num_gaps, np.nan)

    @cached_property
    def _pace_ms(self) -> Floats:
        """A token's time without the stalls, where the gaps tell them apart."""
        run = self.run
        events_per_token = run["num_gaps"] / np.maximum(run["output_tokens"] - 1, 1)
        return np.where(run["num_gaps"] > 0, run["median_gap_ms"] * events_per_token, self._tpot_ms)

    @cached_property
    def _best_pace_ms(self) -> float:
        known = self._pace_ms[self._pace_ms > 0]
        return float(np.percentile(known, 1)) if len(known) else 0.0

    @cached_property
    def _start_excess_ms(self) -> Floats:
        return np.nan_to_num(self.phases.start - self.run["ttft_target_ms"]).clip(0)

    @cached_property
    def _decode_excess_ms(self) -> Floats:
        allowed_ms = self.run["tpot_target_ms"] * (self.run["output_tokens"] - 1)
        return np.nan_to_num(self.phases.decode - allowed_ms).clip(0)

    @cached_property
    def _prefill_share_of_engine_queue(self) -> Floats:
        from_s = self.run["arrived_s"] + self.phases.proxy_queue / 1000
        to_s = from_s + self.phases.engine_queue / 1000
        return self.prefills.share_between(self.run["prefill_backend"], from_s, to_s)

    @property
    def _prefill_share_of_decode(self) -> Floats:
        from_s = self.run["arrived_s"] + self.phases.start / 1000
        to_s = from_s + self.phases.decode / 1000
        return self.prefills.share_between(self.run["backend"], from_s, to_s)

    @property
    def _holder(self) -> str | None:
        """The policy that made the most requests wait."""
        return self.run.held_by.most_common(1)[0][0] if self.run.held_by else None


def _verdict(cause: Cause, slow_to: SlowTo, evidence: list[str]) -> Verdict:
    summary, try_next = _MEANINGS[cause]
    return Verdict(cause, summary, slow_to, evidence, try_next)
