"""Orders the samples of short prompts that wait for room, so that the longest work starts first.

A batch ends with its last answer, and lengths differ more between prompts than between the samples
of one. So one sample of every prompt goes first, and those that end early send the rest of theirs
to the back. A long prompt's samples keep their places, as they must run together to share it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from statistics import fmean

from msgspec.structs import replace

from policies.api import Request
from policies.api.request import SHORT_PROMPT_TOKENS
from policies.scheduler.lease import Lease, LeaseObserver
from policies.scheduler.waits import Ticket

_TYPICAL_OUTPUT_TOKENS = 1000
# No sample gives way for longer than twice this, so a steady stream cannot starve one.
_GIVE_WAY_S = 30.0
# This bounds the work of putting a prompt's samples in order again.
_MAX_SAMPLES = 64
# A sample that still runs is expected to reach this many times its length so far.
_FURTHER = 1.5


@dataclass(slots=True)
class _Prompt:
    waiting: dict[Ticket, int] = field(default_factory=dict)
    """Each waiting sample, with the number of those that came before it."""
    running: dict[Lease, None] = field(default_factory=dict)
    num_seen: int = 0
    output_tokens: list[float] = field(default_factory=list)


class Samples(LeaseObserver):
    def __init__(self, rank_again: Callable[[Ticket], None]) -> None:
        self._rank_again = rank_again
        self._prompts: dict[Hashable, _Prompt] = {}
        self._key_of: dict[Ticket, Hashable] = {}

    def add(self, ticket: Ticket) -> None:
        """Notes a ticket that waits for room."""
        request = ticket.request
        if (
            ticket in self._key_of
            or not request.is_batch
            or request.prompt_tokens > SHORT_PROMPT_TOKENS
        ):
            return
        self._key_of[ticket] = key = _key_of(request)
        prompt = self._prompts.setdefault(key, _Prompt())
        prompt.waiting[ticket] = prompt.num_seen
        prompt.num_seen += 1
        if prompt.num_seen > 1:
            self._rank_again(ticket)

    def remove(self, ticket: Ticket) -> None:
        if (key := self._key_of.pop(ticket, None)) is not None:
            del self._prompts[key].waiting[ticket]
            self._forget_if_done(key)

    def on_arrival(self, lease: Lease, now: float) -> None:
        """Tells its backend how long the sample will be, so that cache is kept for it."""
        if not (self._prompts and (prompt := self._prompts.get(_key_of(lease.request)))):
            return
        prompt.running[lease] = None
        oldest = next(iter(prompt.running))
        if lease.sequence and oldest.sequence and oldest.is_decoding:
            num_tokens = _FURTHER * oldest.backend.batch.tokens_made(oldest.sequence)
            lease.backend.batch.expect_length(lease.sequence, num_tokens)

    def on_end(self, lease: Lease, now: float) -> None:
        if not (self._prompts and (prompt := self._prompts.get(key := _key_of(lease.request)))):
            return
        prompt.running.pop(lease, None)
        if lease.usage.output_tokens and prompt.waiting and prompt.num_seen <= _MAX_SAMPLES:
            prompt.output_tokens.append(lease.usage.output_tokens / lease.request.num_choices)
            for ticket in prompt.waiting:
                self._rank_again(ticket)
        self._forget_if_done(key)

    def as_ranked(self, ticket: Ticket) -> Request:
        """The request for the queue policy to rank. One that gives way seems to have come later."""
        if (key := self._key_of.get(ticket)) is None:
            return ticket.request
        if lengths := (prompt := self._prompts[key]).output_tokens:
            share = 1 + _TYPICAL_OUTPUT_TOKENS / (_TYPICAL_OUTPUT_TOKENS + fmean(lengths))
        else:
            share = min(1, prompt.waiting[ticket] / _MAX_SAMPLES)
        return replace(ticket.request, arrived_at=ticket.request.arrived_at + share * _GIVE_WAY_S)

    def _forget_if_done(self, key: Hashable) -> None:
        if not (self._prompts[key].waiting or self._prompts[key].running):
            del self._prompts[key]


def _key_of(request: Request) -> Hashable:
    prompt = request.prompt
    return request.tenant, prompt.opening_hash, prompt.key_bytes, *prompt.blocks[-1:]
