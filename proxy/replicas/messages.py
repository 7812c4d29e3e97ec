"""The messages that replicas publish. They hold sizes and hashes, never text or tokens.

Replicas of several releases may share a Redis. A struct's class name is its tag on the wire, and it
can gain fields only at its end, with defaults. `Message` can gain no type, as an older replica
would drop the whole batch. Add a new type to `Notice` instead.
"""

from typing import Literal

from msgspec import Raw, Struct

from backends.roster import WorkerOrder
from policies.api.request import Prompt, Session, Stage, Tenant

Transition = Literal["hand_over", "first_token", "finish", "fail", "release"]


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Start(_Message):
    """A lease has started. It has what another replica needs to mirror the request."""

    lease: int
    backend: str
    stage: Stage
    age_s: float
    route: str
    model: str | None
    streamed: bool
    max_tokens: int | None
    num_choices: int
    tenant: Tenant
    prompt: Prompt
    prompt_tokens: int
    expected_output_tokens: int
    class_name: str
    is_decoding: bool
    """Whether the request is in decode. It is set only in a batch with the full state."""
    rank: int | None = None
    session: Session | None = None


class Step(_Message):
    """A lease has made a transition. The token counts are known only at its finish."""

    lease: int
    transition: Transition
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None = None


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
    """The limit in the sender's own config, or 0 if it has none or does not say."""


class Drain(_Message):
    """An admin has started or ended the drain of a backend."""

    backend: str
    is_draining: bool
    unix_s: float
    """When the order was given. The latest one wins."""
    deadline_s: float | None = None
    """How long after the order the requests that are still running are moved."""


class Owner(_Message):
    """Release 0.2 sends this. It is ignored, but without it the rest of the batch would be lost."""


class Signal(_Message):
    kind: Literal["ask_for_snapshot", "ask_for_picture", "picture_saved", "goodbye"]
    """`ask_for_snapshot` asks every replica to send its full state.

    `ask_for_picture` asks the leader to save the snapshot in Redis, and `picture_saved` answers it.
    `goodbye` says that the sender is shutting down.
    """


Message = Start | Step | Holds | Demand | Drain | Owner | Signal


class CacheReset(Struct, tag=True):
    backend: str


Notice = WorkerOrder | CacheReset


class Batch(Struct, array_like=True):
    """The messages that one replica publishes at once. An empty batch is a heartbeat."""

    replica: str
    messages: list[Message]
    is_full_state: bool = False
    """Whether it has a `Start` for every lease that the replica has."""
    notices: list[Raw] = []
    """Encoded `Notice`s. Each is decoded alone, so that one of an unknown type can be skipped."""
