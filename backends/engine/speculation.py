"""Speculative decoding by prompt lookup, which guesses that the output copies earlier text.

The guessed tokens run in the same step as the real one, and only those that the model would
have chosen are kept.
"""

from array import array

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import Chunk

# A longer match is a safer guess, so it is tried first. A draft is no longer than its match.
_MATCH_TOKENS = (16, 8, 4)


def add_drafts(
    chunks: list[Chunk], blocks: BlockManager, max_draft_tokens: int, token_budget: int
) -> list[Chunk]:
    """Extends a planned step's decodes with guesses, as far as its budget and the cache allow."""
    spare_tokens = token_budget - sum(len(chunk.tokens) for chunk in chunks)
    extended = []
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.yields_token and sequence.num_output_tokens and sequence.can_speculate:
            tokens_left = sequence.max_tokens - sequence.num_output_tokens - 1
            draft = look_up(sequence.tokens)[: min(max_draft_tokens, spare_tokens, tokens_left)]
            if draft and blocks.grow(sequence, chunk.end + len(draft)):
                spare_tokens -= len(draft)
                chunk = chunk._replace(tokens=chunk.tokens + draft, blocks=sequence.blocks.copy())
        extended.append(chunk)
    return extended


def look_up(tokens: "array[int]") -> "array[int]":
    """The tokens that followed the last few when those last occurred, if they have."""
    data, size = tokens.tobytes(), tokens.itemsize
    for num_matched in _MATCH_TOKENS:
        start = data.rfind(data[-num_matched * size :], 0, -size)
        if start >= 0 and start % size == 0:
            after = start // size + num_matched
            return tokens[after : after + num_matched]
    return tokens[:0]


def draft_of(chunk: Chunk) -> "array[int]":
    """The chunk's tokens that lie past the end of its sequence."""
    return chunk.tokens[len(chunk.sequence.tokens) - chunk.start :]


def accept(draft: "array[int]", chosen: list[int]) -> list[int]:
    """The model's tokens, up to and including the first that differs from the draft."""
    num_right = 0
    while num_right < len(draft) and draft[num_right] == chosen[num_right]:
        num_right += 1
    return chosen[: num_right + 1]
