"""The messages that replicas publish. They hold sizes and hashes, never text or tokens.

A change to them needs a new version of the keys in Redis, so that releases do not mix.
"""

from typing import Literal

from msgspec import Struct

from backends.registry import Registration
from policies.api import Request
from policies.scheduler.lease import ReportedUsage

Transition = Literal["hand_over", "first_token", "finish", "fail", "release"]


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class LeaseStart(_Message):
    """A lease has started. It has what another replica needs to mirror the request."""

    lease: int
    backend: str
    rank: int | None
    request: Request
    """Its `arrived_at` counts from the moment of sending."""
    is_decoding: bool
    """Whether the request is in decode. It is set only in a batch with the full state."""


class LeaseStep(_Message):
    """A lease has made a transition. The token counts are known only at its finish."""

    lease: int
    transition: Transition
    usage: ReportedUsage


class Holds(_Message):
    """The sender's held prefills, so that all replicas keep new requests off their backends."""

    prefill_s_by_backend: dict[str, float]
    deferred_tokens: tuple[int, int] = (0, 0)
    """The number of turns that wait for cache room, and their tokens."""


class Demand(_Message):
    """The sender's need for permits of one concurrency limit. It is resent when some are freed."""

    scope: str
    needed: int
    waiting_since_unix_s: float
    limit: int = 0
    """The limit in the sender's own config, or 0 if it has none."""


class Drain(_Message):
    """An admin has started or ended the drain of a backend."""

    backend: str
    is_draining: bool
    unix_s: float
    """When the change was given. The latest one wins."""
    deadline_s: float | None = None
    """How long after the change the requests that are still running are moved."""


class Signal(_Message):
    kind: Literal["ask_for_state", "ask_for_snapshot", "snapshot_saved", "goodbye"]
    """`ask_for_state` asks every replica to send its full state.

    `ask_for_snapshot` asks the leader to save the snapshot, and `snapshot_saved` answers it.
    `goodbye` says that the sender is shutting down.
    """


class CacheReset(_Message):
    backend: str


class Registered(_Message):
    """An admin has added or removed a backend."""

    registration: Registration


AdminChange = Drain | Registered | CacheReset
Message = LeaseStart | LeaseStep | Holds | Demand | Signal | AdminChange


class Batch(Struct, array_like=True):
    """The messages that one replica publishes at once. An empty batch is a heartbeat."""

    replica: str
    messages: list[Message]
    is_full_state: bool = False
    """Whether it has a `LeaseStart` for every lease that the replica has."""
