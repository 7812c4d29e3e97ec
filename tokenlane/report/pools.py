"""How the prefill and decode pools shared the work, and whether splitting paid."""

from typing import Literal

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.phases import Phases, PrefillTime

_SATURATED_PCT = 75
_IDLE_PCT = 50
# The share of requests that wait for room, or miss on TPOT, at which a decode pool is short.
_STRAINED_PCT = 10


class Alike(Struct):
    """Served requests with at least as many uncached tokens as nine in ten of the split ones."""

    requests: int
    good_pct: float
    ttft_p50_ms: float


class Pools(Struct):
    split_pct: float
    fallbacks: int
    """Requests that ran whole after their split had failed."""
    prefill_backends: int
    decode_backends: int
    prefill_busy_pct: float
    prefill_wait_ms: float
    decode_room_wait_pct: float
    tpot_missed_pct: float
    short_pool: Literal["prefill", "decode"] | None
    """The one that is short of backends while the other has time to spare."""
    stall_avoided_ms: float
    """For each split request: its prefill, times the answers that it would have held up."""
    handover_ms: float
    split: Alike
    whole: Alike | None

    @property
    def balance_in_words(self) -> str:
        short = f" The {self.short_pool} pool is the short one." if self.short_pool else ""
        return (
            f"The prefill pool of {self.prefill_backends} was busy {self.prefill_busy_pct:.0f}% of "
            f"the time, and a prompt waited {self.prefill_wait_ms:,.0f} ms for it on average. In "
            f"the decode pool of {self.decode_backends}, {self.decode_room_wait_pct:.0f}% of "
            f"requests waited for room and {self.tpot_missed_pct:.0f}% missed on TPOT.{short}"
        )


def find_pools(run: Columns, phases: Phases, prefills: PrefillTime, steady: Mask) -> Pools | None:
    served = steady & phases.served
    if not (split := served & phases.split).any():
        return None
    prefillers = np.unique(run["prefill_backend"][split])
    decoders = np.setdiff1d(run["backend"][served], prefillers)
    busy_pct = 100 * prefills.share_of(prefillers.astype(int).tolist())
    waited_pct = _pct(run["waited_for_decode"][steady] == 1)
    missed_pct = _pct((run["tpot_ms"] > run["tpot_target_ms"])[served])
    is_decode_strained = max(waited_pct, missed_pct) >= _STRAINED_PCT
    short_pool: Literal["prefill", "decode"] | None = None
    if busy_pct >= _SATURATED_PCT and waited_pct < _STRAINED_PCT:
        short_pool = "prefill"
    elif busy_pct < _IDLE_PCT and is_decode_strained:
        short_pool = "decode"
    is_long = phases.uncached_tokens >= np.percentile(phases.uncached_tokens[split], 10)
    whole = served & is_long & ~split
    waits_ms = (phases.proxy_queue + phases.engine_queue)[split & (run["waited_for_decode"] == 0)]
    return Pools(
        _pct(split[served]),
        int(run["fell_back"][steady].sum()),
        len(prefillers),
        len(decoders),
        busy_pct,
        float(waits_ms.mean()) if len(waits_ms) else 0.0,
        waited_pct,
        missed_pct,
        short_pool,
        float((phases.prefill * _answers_under_way(run, phases))[split].mean()),
        float(phases.handover[split].mean()),
        _alike(run, phases, split & is_long),
        _alike(run, phases, whole) if whole.any() else None,
    )


def _answers_under_way(run: Columns, phases: Phases) -> Floats:
    """On the backend that answered each request, at the moment of its dispatch."""
    began_s = run["arrived_s"] + phases.start / 1000
    ended_s = np.maximum(began_s, run["arrived_s"] + run["last_token_ms"] / 1000)
    asked_s, counts = run["arrived_s"] + phases.proxy_queue / 1000, np.zeros(len(run))
    for backend in run.backend_names.values():
        own = phases.served & (run["backend"] == backend)
        begun, ended = (np.searchsorted(np.sort(s[own]), asked_s[own]) for s in (began_s, ended_s))
        counts[own] = begun - ended
    return counts


def _alike(run: Columns, phases: Phases, among: Mask) -> Alike:
    ttft_ms = float(np.median(phases.start[among]))
    return Alike(int(among.sum()), _pct(run["good"][among] == 1), ttft_ms)


def _pct(flags: Mask) -> float:
    return float(100 * flags.mean())
