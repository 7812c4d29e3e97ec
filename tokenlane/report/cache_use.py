"""Measures how much of the computed prefill had been computed before, and where."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.phases import Phases

_MAX_BLOCK_TOKENS = 256


class CacheUse(Struct):
    """The shares of the computed prompt tokens that had been sent before."""

    evicted_pct: float
    """The share that had been sent to the same backend."""
    elsewhere_pct: float
    """The share that had been sent only to other backends."""

    @property
    def in_words(self) -> str:
        return (
            f"Of the prompt tokens computed, {self.evicted_pct:.0f}% had been sent to the same "
            f"backend before, and {self.elsewhere_pct:.0f}% only to another."
        )


class Repeats(NamedTuple):
    """For each record, the tokens that were computed although they had been sent before."""

    known: Mask
    evicted: Floats
    elsewhere: Floats
    use: CacheUse | None


def find_repeats(run: Columns, phases: Phases) -> Repeats:
    known = phases.served & ~(
        np.isnan(run["cached_tokens"]) & np.isnan(run["predicted_cached_tokens"])
    )
    known[len(run.prefixes) :] = False
    rows, block_tokens = np.flatnonzero(known), _block_tokens(run)
    seen_anywhere: set[int] = set()
    seen_on: defaultdict[float, set[int]] = defaultdict(set)
    evicted, elsewhere = np.zeros(len(run)), np.zeros(len(run))
    hits = np.nan_to_num(run["prompt_tokens"]) - phases.uncached_tokens
    for row in rows[np.argsort(run["arrived_s"][rows])]:
        hashes, tokens = run.prefixes[row]
        seen_here = seen_on[run["prefill_backend"][row]]
        cached = hits[row]
        # Hashes are chained, so those that were seen are always the first ones.
        here, anywhere = (
            max(
                cached, sum(tokens[: len(seen.intersection(hashes))]) // block_tokens * block_tokens
            )
            for seen in (seen_here, seen_anywhere)
        )
        evicted[row], elsewhere[row] = here - cached, anywhere - here
        seen_here.update(hashes)
        seen_anywhere.update(hashes)
    if not seen_anywhere:
        return Repeats(known, evicted, elsewhere, None)
    computed = phases.uncached_tokens[known].sum()
    use = CacheUse(*(float(100 * tokens.sum() / computed) for tokens in (evicted, elsewhere)))
    return Repeats(known, evicted, elsewhere, use)


def _block_tokens(run: Columns) -> int:
    """The engines' block size, inferred from the hits. A partial block cannot be cached."""
    hits = run["cached_tokens"][run["cached_tokens"] > 0].astype(int)
    return int(np.gcd.reduce(hits, initial=_MAX_BLOCK_TOKENS)) if len(hits) else 1
