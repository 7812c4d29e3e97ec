"""Describes agents' sessions as lengths and pauses, and makes the built-in ones."""

from random import Random
from typing import NamedTuple

BUILT_IN_SESSIONS = "coding_agent"
SYSTEM_PROMPT_TOKENS = 8192

_NUM_BUILT_IN = 300
_CONTEXT_TOKENS = 128_000
_COMPACTION_SHARE = 0.003


class Turn(NamedTuple):
    """One request of a session."""

    pause_s: float
    """The pause before it, from the end of the previous turn or of its own subagents."""
    prompt_tokens: int
    kept_tokens: int
    """The length of the prefix that it shares with an earlier turn."""
    output_tokens: int
    turns_back: int = 1
    """How far back that earlier turn is."""
    subagents: tuple["Session", ...] = ()
    """The sessions that run side by side before this turn."""
    streamed: bool = True
    tenant: str = ""


Session = tuple[Turn, ...]


class SessionSet(NamedTuple):
    sessions: list[Session]
    shared_tokens: int = SYSTEM_PROMPT_TOKENS
    """The length of the system prompt that every session opens with."""


def built_in_sessions(rng: Random) -> SessionSet:
    return SessionSet([_coding_session(rng) for _ in range(_NUM_BUILT_IN)])


def _coding_session(rng: Random) -> Session:
    """Makes up a session with the medians and spreads of Claude Code's in kv-cache-tester."""

    def about(median: float, spread: float) -> float:
        return median * min(30, rng.lognormvariate(0, spread))

    is_resumed = rng.random() < 0.3
    opening_tokens = round(rng.uniform(45_000, 115_000) if is_resumed else about(19_000, 0.15))
    turns = [Turn(0, opening_tokens, 0, 1 + round(about(230, 1)))]
    for _ in range(round(about(110, 0.9))):
        kept_tokens = turns[-1].prompt_tokens
        prompt_tokens = kept_tokens + 1 + round(about(650, 1.3))
        if prompt_tokens > _CONTEXT_TOKENS:
            break
        if rng.random() < _COMPACTION_SHARE:
            kept_tokens, prompt_tokens = 0, round(about(25_000, 0.2))
        turns.append(
            Turn(3 + about(6.5, 1.6), prompt_tokens, kept_tokens, 1 + round(about(230, 1)))
        )
    return tuple(turns)
