"""Figures by session, and how many sessions the fleet's caches can keep warm."""

import numpy as np
from msgspec import Struct

from backends.simulated.profile import Profile
from tokenlane.report.cache_use import Repeats
from tokenlane.report.columns import Columns, Mask
from tokenlane.report.load import Level
from tokenlane.report.phases import Phases

_NUM_WORST = 10
# Routing cannot pack sessions perfectly, and their outputs need room too.
_USABLE_CACHE_SHARE = 0.85
# A wait ends a little before or after its bound.
_AT_BOUND_SHARE = 0.9


class SessionFigures(Struct):
    session: str
    turns: int
    good_pct: float | None
    longest_prompt_tokens: int
    cached_pct: float | None
    ttft_p50_ms: float | None
    room_wait_s: float
    """The total time that its turns waited for cache room."""


class SessionFindings(Struct):
    """The sessions of two turns or more. One is live from its first arrival to its last reply."""

    count: int
    turns: int
    good_pct: float | None
    cold_turn_pct: float | None
    """The share of later turns that had to compute most of their history again."""
    mean_live: float
    peak_live: int
    mean_context_tokens: float
    """The mean context of a live session, without the prefix that all sessions share."""
    cache_tokens: int | None
    """The cache size of the whole fleet, with its CPU tiers."""
    users_kept_warm: int | None
    turns_that_waited: int
    """The number of turns that waited for cache room."""
    longest_room_wait_s: float
    max_wait_s: float | None
    turns_at_max_wait: int
    worst: list[SessionFigures]
    """The sessions with the most missed turns, and then with the longest waits."""

    @property
    def in_words(self) -> list[str]:
        lines = [
            f"On average {self.mean_live:,.0f} sessions were live, and at most {self.peak_live:,}, "
            f"each with about {self.mean_context_tokens:,.0f} tokens of its own."
        ]
        if self.users_kept_warm is None:
            lines.append("The records do not give the caches' size, which sets how many fit.")
        else:
            lines.append(
                f"The caches hold {self.cache_tokens:,} tokens, so this fleet can keep about "
                f"{self.users_kept_warm:,} such users warm."
            )
        if self.cold_turn_pct is not None:
            lines.append(
                f"{self.cold_turn_pct:.0f}% of later turns had to compute their history again."
            )
        if self.turns_that_waited:
            lines.append(
                f"{self.turns_that_waited:,} turns waited in the proxy for cache room, for up to "
                f"{self.longest_room_wait_s:,.0f} s."
            )
        if self.turns_at_max_wait:
            lines.append(
                f"The bound `sessions.max_wait_s` ({self.max_wait_s:g} s) is being hit: "
                f"{self.turns_at_max_wait:,} turns waited that long and then evicted other "
                "sessions. Raise it if the clients can wait, or else add cache or backends."
            )
        return lines


def _in_sessions(run: Columns) -> Mask:
    known = ~np.isnan(run["session"])
    numbers = np.nan_to_num(run["session"]).astype(np.intp)
    return known & (np.bincount(numbers, known)[numbers] > 1)


def find_sessions(
    run: Columns, phases: Phases, repeats: Repeats, judged: Mask, profile: Profile | None
) -> SessionFindings | None:
    if not (turns := judged & (members := _in_sessions(run))).any():
        return None
    rows = np.flatnonzero(members)
    rows = rows[np.lexsort((run["arrived_s"][rows], run["session"][rows]))]
    has_next = np.append(np.diff(run["session"][rows]) == 0, False)
    later = np.zeros(len(run), dtype=bool)
    later[rows[1:]] = has_next[:-1]

    # A turn's context stays live until the next turn arrives.
    from_s, ended_s = run["arrived_s"][rows], run.moment_s(run["ended_ms"])[rows]
    to_s = np.where(has_next, np.roll(from_s, -1), ended_s)
    live = Level(np.zeros(len(rows)), from_s, to_s, np.ones(len(rows)))
    span_s = run["arrived_s"][judged].min(keepdims=True), run["arrived_s"].max(keepdims=True)
    shared_tokens = _shared_tokens(run, members & ~later)
    tokens = np.nan_to_num(run["prompt_tokens"]) + np.nan_to_num(run["output_tokens"])
    own_tokens = (tokens[rows] - shared_tokens).clip(1)
    context_tokens = float(np.average(own_tokens, weights=(to_s - from_s).clip(1e-9)))

    caches = _cache_sizes(run, profile)
    room_tokens = [max(0, _USABLE_CACHE_SHARE * each - shared_tokens) for each in caches]
    lost_tokens, known = repeats.evicted + repeats.elsewhere, turns & later & repeats.known
    is_cold = lost_tokens > (run["prompt_tokens"] - shared_tokens) / 2
    waits_s = run["room_wait_ms"][judged] / 1000
    max_wait_s = run.headers[-1].setup.get("sessions_max_wait_s")
    return SessionFindings(
        len(np.unique(run["session"][turns])),
        int(turns.sum()),
        run.good_pct(turns),
        float(100 * is_cold[known].mean()) if known.any() else None,
        float(live.mean(np.zeros(1), *span_s)[0]),
        round(live.peak(0)),
        context_tokens,
        sum(caches) or None,
        int(sum(room_tokens) / context_tokens) if caches else None,
        int((waits_s > 0).sum()),
        float(waits_s.max()),
        max_wait_s,
        int((waits_s >= _AT_BOUND_SHARE * max_wait_s).sum()) if max_wait_s else 0,
        _worst(run, phases, turns),
    )


def _cache_sizes(run: Columns, given: Profile | None) -> list[int]:
    """Each backend's cache size. A CPU tier copies the GPU's cache, so the larger one counts."""
    backends = run.fleet.backends
    if given:
        profiles = [given] * len(backends or run.backends)
    elif all("cache_tokens" in each.known for each in backends):
        # Sessions stay where their prompts are computed.
        profiles = [each.profile for each in backends if each.role != "decode"]
    else:
        return []
    return [max(each.max_model_len, each.offload_tokens) for each in profiles]


def _shared_tokens(run: Columns, first_turns: Mask) -> float:
    """The tokens that a new session usually finds cached, such as the system prompt."""
    cached = run["cached_tokens"][first_turns & (run["cached_tokens"] >= 0)]
    return float(np.median(cached)) if len(cached) else 0.0


def _worst(run: Columns, phases: Phases, turns: Mask) -> list[SessionFigures]:
    numbers, places = np.unique(run["session"][turns], return_inverse=True)
    misses, waits_ms = (
        np.bincount(places, v[turns]) for v in (run["good"] == 0, run["room_wait_ms"])
    )
    worst = []
    for index in np.lexsort((-np.bincount(places), -waits_ms, -misses))[:_NUM_WORST]:
        own = turns & (run["session"] == numbers[index])
        served = own & phases.served
        worst.append(
            SessionFigures(
                run.names["session"].of(numbers[index]),
                int(own.sum()),
                run.good_pct(own),
                int(np.nan_to_num(run["prompt_tokens"][own]).max()),
                run.cached_pct(own),
                float(np.median(phases.start[served])) if served.any() else None,
                float(waits_ms[index] / 1000),
            )
        )
    return worst
