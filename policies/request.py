"""A request as policies see it: sizes and hashes, never its text."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from policies.classes import UNMATCHED, RequestClass, Targets


class Prompt(Struct, frozen=True):
    text_bytes: int = 0
    """Text whose tokens have to be estimated."""
    other_tokens: int = 0
    """Token arrays, counted, and a flat allowance for each image or other attachment."""
    key_bytes: int = 0
    """Length of the byte string that `blocks` was hashed from."""
    blocks: Sequence[int] = ()
    system_hash: int = 0


class Request(Struct, frozen=True, kw_only=True):
    route: str
    arrived_at: float
    prompt: Prompt
    model: str | None = None
    streamed: bool = False
    max_tokens: int | None = None
    """The cap on each choice; 0 on routes that generate nothing."""
    num_choices: int = 1
    headers: Mapping[str, str] = {}

    # The scheduler fills these in before any policy sees the request.
    prompt_tokens: int = 0
    expected_output_tokens: int = 0
    request_class: RequestClass = UNMATCHED

    @property
    def targets(self) -> Targets:
        return self.request_class.targets(self.prompt_tokens)
