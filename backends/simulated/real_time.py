"""The bundled engine with a sleep in place of its model."""

import asyncio
import time

from backends.engine.engine import Engine
from backends.engine.scheduler import Chunk
from backends.engine.sequence import Sequence, TokenLogprobs
from backends.simulated.profile import Profile
from backends.simulated.tokenizer import END, WORD, ByteTokenizer

_OUTPUT_TOKENS = 256
_MAX_CATCH_UP_S = 0.02


class _Link:
    """A KV store that holds nothing, and is as slow to read as the profile's link."""

    bytes_per_token = 0

    def __init__(self, profile: Profile, model_name: str) -> None:
        self._profile = profile
        self.format = f"simulated {model_name!a}, blocks of {profile.block_tokens}"

    async def read(self, blocks: list[int], positions: range) -> bytes:
        await asyncio.sleep(self._profile.transfer_s(len(positions)))
        return b""

    async def write(self, blocks: list[int], positions: range, data: bytes) -> None:
        pass


class _SimulatedEngine(Engine):
    profile: Profile

    def submit(self, sequence: Sequence) -> None:
        def enqueue() -> None:
            if sequence.finish_reason is None:  # its client may have left meanwhile
                Engine.submit(self, sequence)

        if intake_s := self.profile.intake_s(self.scheduler.blocks, sequence):
            asyncio.get_running_loop().call_later(intake_s, enqueue)
        else:
            enqueue()


def _next_token(sequence: Sequence) -> int:
    is_over = sequence.num_output_tokens >= max(_OUTPUT_TOKENS, sequence.sampling.min_tokens)
    token = END if is_over else WORD
    if sequence.logprobs is not None:
        top = [(token, 0.0)][: sequence.sampling.top_logprobs]
        sequence.logprobs.append(TokenLogprobs(0.0, top))
    return token


def simulated_engine(profile: Profile, model_name: str) -> Engine:
    scheduler, ends_at, is_busy = profile.new_scheduler(), 0.0, False

    async def run_step(chunks: list[Chunk]) -> list[list[int]]:
        nonlocal ends_at, is_busy
        # A step follows on from the last one's end, so that late wake-ups do not add up.
        now = time.monotonic()
        ends_at = (max(ends_at, now - _MAX_CATCH_UP_S) if is_busy else now) + profile.step_s(chunks)
        await asyncio.sleep(ends_at - now)
        sequences = [chunk.sequence for chunk in chunks if chunk.yields_token]
        is_busy = any(each.num_output_tokens + 1 < each.max_tokens for each in scheduler.running)
        return [[_next_token(each)] for each in sequences]

    link = _Link(profile, model_name)
    engine = _SimulatedEngine(
        model_name, profile.max_model_len, ByteTokenizer(), scheduler, run_step, link
    )
    engine.profile, engine.offload_bytes = profile, profile.offload_bytes
    return engine
