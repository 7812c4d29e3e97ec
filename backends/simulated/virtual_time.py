"""The simulated server on a virtual clock."""

import heapq
from array import array
from collections.abc import Callable
from itertools import count

from backends.engine.scheduler import Chunk
from backends.engine.sequence import Sequence
from backends.simulated.profile import Profile
from backends.simulated.tokenizer import WORD
from policies.api import EngineReport


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()

    def call_at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(when, self.now), next(self._serials), action))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()

    def run_until(self, moment: float) -> None:
        while self._events and self._events[0][0] <= moment:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = moment


class VirtualServer:
    """A server that runs the engine's scheduler, with steps that take a profile's time.

    Most steps only add a token to every sequence. For speed it "coasts" through those, which means
    that it does not ask the scheduler to plan them.
    """

    def __init__(self, profile: Profile, clock: VirtualClock, may_coast: bool = True) -> None:
        self.profile = profile
        self.scheduler = profile.new_scheduler()
        self._clock = clock
        self._may_coast = may_coast
        self._chunks: list[Chunk] = []
        self._arrived: list[Sequence] = []
        self._link_free_at = 0.0
        self._is_busy = self._is_queue_stuck = False
        self._steps_to_coast = self._steps_coasted = self._context_tokens = 0

    def submit(self, sequence: Sequence) -> None:
        def enqueue() -> None:
            self.scheduler.add(sequence)
            self._wake()

        if intake_s := self.profile.intake_s(self.scheduler.blocks, sequence):
            self._clock.call_at(self._clock.now + intake_s, enqueue)
        else:
            enqueue()

    def take_over(self, sequence: Sequence, source: "VirtualServer", prefilled: Sequence) -> None:
        """Pulls the blocks that it lacks from `source`, one transfer at a time."""

        def pull() -> None:
            starts_at = max(self._link_free_at, self._clock.now)
            self._link_free_at = starts_at + self.profile.transfer_s(len(sequence.to_receive))
            self._clock.call_at(self._link_free_at, arrive)

        def arrive() -> None:
            source.end_lease(prefilled)
            self._arrived.append(sequence)
            self._wake()

        sequence.on_room = pull
        self.submit(sequence)

    def end_lease(self, sequence: Sequence) -> None:
        self.scheduler.end_lease(sequence)
        self._wake()

    def report(self) -> EngineReport:
        scheduler, blocks, profile = self.scheduler, self.scheduler.blocks, self.profile
        return EngineReport(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            kv_usage=1 - blocks.num_free / blocks.num_blocks,
            kv_capacity_tokens=profile.max_model_len,
            output_tokens=scheduler.totals.output_tokens,
            offload_bytes=profile.offload_bytes or None,
            block_tokens=profile.block_tokens,
        )

    def _wake(self) -> None:
        self._steps_to_coast, self._is_queue_stuck = 0, False
        if not self._is_busy:
            self._start_step()

    def _start_step(self) -> None:
        while self._arrived:
            self.scheduler.end_receiving(self._arrived.pop(0), self._clock.now)
        self._chunks = self.scheduler.plan_step(self._clock.now)
        self._is_busy = bool(self._chunks)
        # With budget to spare, whatever still waits has been tried and has found no room.
        num_tokens = sum([len(chunk.tokens) for chunk in self._chunks])
        self._is_queue_stuck = num_tokens < self.profile.token_budget
        if self._chunks:
            self._clock.call_at(self._clock.now + self.profile.step_s(self._chunks), self._end_step)

    def _end_step(self) -> None:
        tokens = [WORD for chunk in self._chunks if chunk.yields_token]
        self.scheduler.end_step(self._chunks, tokens, self._clock.now)
        self._steps_to_coast = self._uneventful_steps() if self._may_coast else 0
        self._context_tokens = sum(len(sequence.tokens) for sequence in self.scheduler.running)
        self._coast()

    def _uneventful_steps(self) -> int:
        """The number of steps before any sequence could start, finish or run out of blocks."""
        running, blocks = self.scheduler.running, self.scheduler.blocks
        waiting, has_any_ended = self.scheduler.waiting, len(running) != len(self._chunks)
        if waiting and (has_any_ended or not self._is_queue_stuck or waiting[0].num_output_tokens):
            return 0
        if self._arrived or not running or len(running) > self.profile.token_budget:
            return 0
        if (
            running[-1].num_computed < len(running[-1].tokens) - 1
            or not self._chunks[-1].yields_token
        ):
            return 0
        room = blocks.num_free // len(running) * blocks.block_tokens
        if waiting or not room:  # only until one of them needs another block
            size = blocks.block_tokens
            room = min([len(each.blocks) * size - each.num_computed for each in running])
        return min(room, *(each.max_tokens - each.num_output_tokens - 1 for each in running))

    def _coast(self) -> None:
        running = self.scheduler.running
        if self._steps_coasted < self._steps_to_coast:
            step_s = self.profile.decode_s(len(running), self._context_tokens)
            self._clock.call_at(self._clock.now + step_s, self._end_coasted_step)
            return
        if steps := self._steps_coasted:
            for sequence in running:
                sequence.tokens.extend(array("I", [WORD]) * steps)
                self.scheduler.blocks.grow(sequence, len(sequence.tokens) - 1)
                self.scheduler.blocks.advance(sequence, steps)
        self._steps_coasted = 0
        self._start_step()

    def _end_coasted_step(self) -> None:
        running = self.scheduler.running
        for sequence in running:
            sequence.on_token(WORD)
        self._steps_coasted += 1
        self._context_tokens += len(running)
        self.scheduler.totals.output_tokens += len(running)
        self._coast()
