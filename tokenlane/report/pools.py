"""Measures how the prefill and decode pools shared the work, and whether disaggregation paid."""

from typing import Literal

import numpy as np
from msgspec import Struct

from policies.scheduler.waits import WAIT_FOR_DECODE_ROOM
from tokenlane.report.columns import Columns, Mask
from tokenlane.report.load import RecordedLoad
from tokenlane.report.phases import Phases

_SATURATED_PCT = 75
_IDLE_PCT = 50
# The share of requests that wait for room, or miss on TPOT, at which a decode pool is short.
_STRAINED_PCT = 10


class LongPrompts(Struct):
    """Figures of the served requests whose prompts are as long as the disaggregated ones.

    They have at least the 10th percentile of the disaggregated requests' uncached tokens.
    """

    requests: int
    good_pct: float | None
    ttft_p50_ms: float


class Pools(Struct):
    """The figures of a run in which some requests were disaggregated."""

    split_pct: float
    fallbacks: int
    """The requests that ran on one backend after their disaggregated attempt had failed."""
    prefill_backends: int
    decode_backends: int
    has_known_sizes: bool
    """Whether the records list the fleet. Otherwise the sizes count only backends that served."""
    prefill_busy_pct: float
    prefill_wait_ms: float
    decode_room_wait_pct: float
    tpot_missed_pct: float
    short_pool: Literal["prefill", "decode"] | None
    """The pool that is short of backends while the other has time to spare."""
    stall_avoided_ms: float
    """The mean of a disaggregated prefill's time, times the decodes that it would have stalled."""
    handover_ms: float
    split: LongPrompts
    whole: LongPrompts | None
    replayed_good_pct: float | None = None
    good_pct_without_pools: float | None = None
    """The good share in a replay on the same backends, with no disaggregation."""

    @property
    def balance_in_words(self) -> str:
        short = f" The {self.short_pool} pool is the short one." if self.short_pool else ""
        of = "of" if self.has_known_sizes else "of at least"
        return (
            f"The prefill pool {of} {self.prefill_backends} was busy {self.prefill_busy_pct:.0f}% "
            f"of the time, and a prompt waited {self.prefill_wait_ms:,.0f} ms for it on average. "
            f"In the decode pool {of} {self.decode_backends}, {self.decode_room_wait_pct:.0f}% of "
            f"requests waited for room and {self.tpot_missed_pct:.0f}% missed on TPOT.{short}"
        )


def find_pools(run: Columns, phases: Phases, load: RecordedLoad, steady: Mask) -> Pools | None:
    served, servers = steady & phases.served, run.fleet.backends
    if not (split := served & phases.split).any():
        return None
    # A backend with the role `both` is in the prefill pool if it prefilled for another, and
    # otherwise in the decode pool.
    prefillers = set(run.counts("prefill_backend", phases.split))
    prefillers |= {server.name for server in servers if server.role == "prefill"}
    decoders = {server.name for server in servers} or set(run.backends)
    decoders = decoders - prefillers | set(run.counts("backend", phases.split))
    numbers = [run.backends.get(name, -1) for name in prefillers]
    busy_pct = 100 * load.prefill_share(numbers, run["arrived_s"][steady].min())
    waited_for_decode = run.has("held_by", WAIT_FOR_DECODE_ROOM.held_by)
    waited_pct = _pct(waited_for_decode[steady])
    missed_pct = _pct((run["tpot_ms"] > run["tpot_target_ms"])[served])
    is_decode_strained = max(waited_pct, missed_pct) >= _STRAINED_PCT
    short_pool: Literal["prefill", "decode"] | None = None
    if busy_pct >= _SATURATED_PCT and waited_pct < _STRAINED_PCT:
        short_pool = "prefill"
    elif busy_pct < _IDLE_PCT and is_decode_strained:
        short_pool = "decode"
    is_long = phases.uncached_tokens >= np.percentile(phases.uncached_tokens[split], 10)
    whole = served & is_long & ~split
    waits_ms = (phases.proxy_queue + phases.engine_queue)[split & ~waited_for_decode]
    batch_sizes = load.batch_size.at(load.decoders, run.moment_s(phases.proxy_queue))
    return Pools(
        _pct(split[served]),
        int(run["fell_back"][steady].sum()),
        len(prefillers),
        len(decoders),
        not run.fleet.is_guess,
        busy_pct,
        float(waits_ms.mean()) if len(waits_ms) else 0.0,
        waited_pct,
        missed_pct,
        short_pool,
        float((phases.prefill * batch_sizes)[split].mean()),
        float(phases.handover[split].mean()),
        _long_prompts(run, phases, split & is_long),
        _long_prompts(run, phases, whole) if whole.any() else None,
    )


def _long_prompts(run: Columns, phases: Phases, among: Mask) -> LongPrompts:
    ttft_ms = float(np.median(phases.start[among]))
    return LongPrompts(int(among.sum()), run.good_pct(among), ttft_ms)


def _pct(flags: Mask) -> float:
    return float(100 * flags.mean())
