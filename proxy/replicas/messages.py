"""What replicas publish to each other: sizes, hashes and transitions, never text or tokens.

Replicas of several releases may share a Redis. A struct can gain fields at its end, with defaults.
`Message` can gain no type, as an older replica would drop the whole batch; a new one is a `Notice`.
"""

from typing import Literal

from msgspec import Raw, Struct

from backends.roster import WorkerOrder
from policies.api.request import Prompt, Session, Stage, Tenant

Transition = Literal["hand_over", "first_token", "finish", "fail", "release"]


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Start(_Message):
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
    is_answering: bool
    """Only in a snapshot of all that is running."""
    rank: int | None = None
    session: Session | None = None


class Step(_Message):
    lease: int
    transition: Transition
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None = None


class Holds(_Message):
    """The prefills that are on hold, so that all keep new requests off their backends."""

    prefill_s_by_backend: dict[str, float]
    deferred_tokens: tuple[int, int] = (0, 0)
    """The number of turns that wait for cache room, and their tokens."""


class Demand(_Message):
    """For the permits of one concurrency limit. It is also repeated when some are given up."""

    scope: str
    needed: int
    waiting_since_unix_s: float
    limit: int = 0
    """The limit in the sender's own config, or 0 if it has none or does not say."""


class Drain(_Message):
    backend: str
    is_draining: bool
    unix_s: float
    """The latest order stands."""
    deadline_s: float | None = None
    """How long after the order the requests that are still running are moved."""


class Owner(_Message):
    response_id: str
    backend: str
    tenant_name: str | None
    rank: int | None = None


class Signal(_Message):
    kind: Literal["ask_for_snapshot", "ask_for_picture", "picture_saved", "goodbye"]


Message = Start | Step | Holds | Demand | Drain | Owner | Signal


class CacheReset(Struct, tag=True):
    backend: str


Notice = WorkerOrder | CacheReset


class Batch(Struct, array_like=True):
    """An empty one is a heartbeat."""

    replica: str
    messages: list[Message]
    is_snapshot: bool = False
    """It has a `Start` for every lease that the replica has."""
    notices: list[Raw] = []
    """Each is decoded alone, so that one of an unknown type can be passed over."""
