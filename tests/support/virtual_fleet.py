"""The scheduler alone, on a clock that the test moves."""

import json
from random import Random

from policies.api import Refusal
from policies.api.prompt import Prompt, hash_blocks
from policies.api.request import Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import ReportedUsage
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import Ticket
from proxy.config.setup import Source
from tests.support.wire import CHAT


def request(key=b"hello", system_hash=0, **fields):
    """Four bytes of `key` are one token."""
    prompt = Prompt(
        len(key), key_bytes=len(key), blocks=hash_blocks(b"", key), system_hash=system_hash
    )
    return Request(**{"route": CHAT, "arrived_at": 0.0, "model": "tiny", "prompt": prompt} | fields)


def prompt_of(num_tokens, seed):
    return Random(seed).randbytes(4 * num_tokens)


def rules(**sections):
    return Source().load(json.dumps(sections).encode(), needs_backends=False).rules


class VirtualFleet:
    errors = None
    """With a list here, errors are kept and not raised."""

    def __init__(self, num_backends=3, **sections):
        self.now, self.timer_at, self.decided = 0.0, None, []
        self.backends = [Backend(chr(ord("a") + number)) for number in range(num_backends)]
        for backend in self.backends:
            backend.is_up = True
        self.scheduler = Scheduler(
            rules(**sections),
            clock=lambda: self.now,
            rng=Random(0),
            set_timer=lambda when: setattr(self, "timer_at", when),
            on_error=self._on_error,
        )
        self.configure(**sections)

    def configure(self, backends=None, **sections):
        self.scheduler.configure(rules(**sections), backends or self.backends)

    def submit(self, *arguments, **fields):
        classified = self.scheduler.classify(request(*arguments, arrived_at=self.now, **fields))
        ticket = Ticket(
            classified, self.scheduler.rules, hooks=self.scheduler.policies.arrival_hooks
        )
        ticket.on_decision = lambda: self.decided.append(ticket)
        self.scheduler.submit(ticket)
        return ticket

    def start(self, *arguments, **fields):
        """Leaves a request decoding, and returns its backend's name."""
        lease = self.submit(*arguments, **fields).decision
        lease.mark_first_token({})
        return lease.backend.name

    def serve(self, *arguments, output_tokens=None, **fields):
        lease = self.submit(*arguments, **fields).decision
        lease.finish(ReportedUsage(None, output_tokens))
        return lease.backend.name

    def advance(self, seconds):
        until = self.now + seconds
        while self.timer_at is not None and self.timer_at <= until:
            self.now, self.timer_at = max(self.now, self.timer_at), None
            self.scheduler.on_timer()
        self.now = until

    def _on_error(self, name, error):
        if self.errors is None:
            raise error
        self.errors.append(error)


def verdict(ticket):
    if ticket.decision is None:
        return "waiting"
    return ticket.decision.code if isinstance(ticket.decision, Refusal) else "running"
