"""The causes that a verdict can name, and what the records hold against one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenlane.report.columns import Mask
from tokenlane.report.replay.replays import Changes

Cause = Literal[
    "healthy",
    "errors",
    "proxy saturation",
    "slow clients",
    "decode speed",
    "prefill speed",
    "a backend refuses",
    "one slow backend",
    "queueing",
    "slow transfer",
    "pool imbalance",
    "engine slots",
    "token budget",
    "cache misses",
    "uneven load",
    "prefill interference",
    "cache capacity",
    "sessions outgrow the caches",
    "not enough backends",
]

SUMMARIES: dict[Cause, str] = {
    "healthy": "Requests are within their targets.",
    "errors": "Requests fail before they can be slow.",
    "proxy saturation": "The proxy is short of CPU, and adds the delay itself.",
    "slow clients": "Clients read their answers more slowly than the backends write them.",
    "decode speed": "Tokens come too slowly for the target even on an idle backend.",
    "prefill speed": "Prompts take longer to compute than the target allows, even with no wait.",
    "a backend refuses": "A backend refuses or fails requests that its peers serve.",
    "one slow backend": "A backend is much slower than its peers.",
    "queueing": "An admission limit holds or refuses requests that the backends could serve.",
    "slow transfer": "Split requests wait for their KV blocks to reach the decode backend.",
    "pool imbalance": "The way the fleet is split into prefill and decode pools does not suit "
    "this traffic.",
    "engine slots": "The engines run too few requests at once, so others wait for a slot.",
    "token budget": "The engines compute prompts in chunks so small that they take many steps.",
    "cache misses": "Prompts are computed again that another backend has already seen.",
    "uneven load": "The routing policy sends requests to backends that are already busy.",
    "prefill interference": "Requests stall, or wait to start, while other requests' long "
    "prompts are computed.",
    "cache capacity": "The backends' KV caches are too small for this traffic.",
    "sessions outgrow the caches": "The live sessions do not fit the KV caches, so a session's "
    "history is evicted between its turns and computed again.",
    "not enough backends": "The fleet is too small for this load.",
}


class Remedy(NamedTuple):
    advice: str
    changes: Changes = ()
    """What a replay makes of it, if it can."""
    command: Sequence[str] = ()
    """Otherwise, a command that shows more."""


@dataclass(eq=False)
class Suspect:
    cause: Cause
    evidence: list[str]
    tied: Mask
    """The misses that the evidence points to. They rank it when no replay can."""
    removals: list[Remedy]
    """Ways to be rid of it. The replay takes the best, and otherwise the first stands."""
    milder: Sequence[Remedy] = ()
    """Cheaper steps, cheapest first. One is advised if it does as well as the removal."""
    proven: Mask | None = None
    """The misses that are its doing whatever a replay says."""
    is_fault: bool = False
    """It is named even if it costs no target."""
