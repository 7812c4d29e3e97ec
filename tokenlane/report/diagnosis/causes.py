"""The causes that a verdict can name, and the evidence and remedies for one."""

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
    "cache capacity": "The backends' KV caches are too small for this traffic, so requests wait "
    "for room or are pre-empted.",
    "sessions outgrow the caches": "The live sessions do not fit the KV caches, so a session's "
    "history is evicted between its turns and computed again.",
    "not enough backends": "The fleet is too small for this load.",
}


class Remedy(NamedTuple):
    advice: str
    changes: Changes = ()
    """The changes that simulate it in a replay, if there are any."""
    command: Sequence[str] = ()
    """A command that shows more, for a remedy that cannot be simulated."""


@dataclass(eq=False)
class Suspect:
    """A possible cause of the misses."""

    cause: Cause
    evidence: list[str]
    tied: Mask
    """The misses that the evidence points to. They rank the suspect if there is no replay."""
    removals: list[Remedy]
    """The remedies that remove it. A replay picks the best, and otherwise the first is advised."""
    milder: Sequence[Remedy] = ()
    """Cheaper remedies, cheapest first. One is advised if it does as well as the removal."""
    proven: Mask | None = None
    """The misses that it is known to have caused, whatever a replay says."""
    is_fault: bool = False
    """Whether it is a fault, which is reported even if it makes no request miss a target."""
