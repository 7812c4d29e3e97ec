"""How much of the prefill that was computed had been computed before, and where."""

from collections import defaultdict

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns
from tokenlane.report.phases import Phases

_MAX_BLOCK_TOKENS = 256


class CacheUse(Struct):
    """Shares of the computed prompt tokens."""

    evicted_pct: float
    """Sent to the same backend before."""
    elsewhere_pct: float
    """Sent before, but only to other backends."""

    @property
    def in_words(self) -> str:
        return (
            f"Of the prompt tokens computed, {self.evicted_pct:.0f}% had been sent to the same "
            f"backend before, and {self.elsewhere_pct:.0f}% only to another."
        )


def find_cache_use(run: Columns, phases: Phases) -> CacheUse | None:
    is_known = phases.served & ~(
        np.isnan(run["cached_tokens"]) & np.isnan(run["predicted_cached_tokens"])
    )
    rows = np.flatnonzero(is_known[: len(run.prefixes)])
    block_tokens = _block_tokens(run)
    seen_anywhere: set[int] = set()
    seen_on: defaultdict[float, set[int]] = defaultdict(set)
    computed = evicted = elsewhere = 0.0
    for row in rows[np.argsort(run["arrived_s"][rows])]:
        hashes, tokens = run.prefixes[row]
        seen_here, uncached = seen_on[run["prefill_backend"][row]], phases.uncached_tokens[row]
        cached = run["prompt_tokens"][row] - uncached
        # Hashes are chained, so those that were seen are always the first ones.
        here, anywhere = (
            max(
                cached, sum(tokens[: len(seen.intersection(hashes))]) // block_tokens * block_tokens
            )
            for seen in (seen_here, seen_anywhere)
        )
        computed += uncached
        evicted += here - cached
        elsewhere += anywhere - here
        seen_here.update(hashes)
        seen_anywhere.update(hashes)
    if not seen_anywhere:
        return None
    return CacheUse(float(100 * evicted / computed), float(100 * elsewhere / computed))


def _block_tokens(run: Columns) -> int:
    """Engines cache whole blocks, so every hit is a multiple of one, and the rest is no waste."""
    hits = run["cached_tokens"][run["cached_tokens"] > 0].astype(int)
    return int(np.gcd.reduce(hits, initial=_MAX_BLOCK_TOKENS)) if len(hits) else 1
