"""A closed-loop workload: each user replays sessions, and sends a turn when the last has ended.

It does no I/O and reads no clock, so `simulate` and `bench` drive the same users.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.lab.jobs import Job, Piece, ended_at_s
from tokenlane.lab.sessions import Session, SessionSet, Turn
from tracing.records import Record
from tracing.timeline import Outcome

Send = Callable[[Job, Callable[[Record], None]], None]
"""Sends a job at its `at_s`, and calls back with its record."""
_AfterSession = Callable[[float], None]
"""Called with the time at which a session ended."""

_PIECE_TOKENS = 512
_RETRY_S = 1.0
_CHAT_PROMPT_TOKENS, _CHAT_OUTPUT_TOKENS = (200, 2000), (50, 400)


class Users(Struct, frozen=True):
    """The settings of a closed-loop run."""

    count: int
    duration_s: float = 540.0
    warm_up_s: float = 120.0
    """The time that the figures leave out. The users join during its first half."""
    max_pause_s: float = 60.0
    is_anonymous: bool = False
    chat_rate: float = 0.0


class Delivery(NamedTuple):
    """One turn or chat: when it was first sent, and the record of its last try."""

    first_sent_s: float
    record: Record

    @property
    def is_served(self) -> bool:
        return self.record.outcome is Outcome.OK

    @property
    def ended_s(self) -> float:
        return ended_at_s(self.record)

    @property
    def wait_s(self) -> float:
        """The time from the first try to the first token, or to the end if none was seen."""
        record = self.record
        return record.arrived_s - self.first_sent_s + (record.ttft_ms or record.ended_ms) / 1000

    def as_judged(self) -> Record:
        """Its record, which is good only if it met its targets with any retries counted in."""
        record = self.record
        if record.arrived_s <= self.first_sent_s or not record.good:
            return record
        return replace(record, good=self.wait_s * 1000 <= (record.ttft_target_ms or math.inf))


class ClosedLoop:
    """The users of one run, and what became of their turns."""

    def __init__(
        self, users: Users, sessions: SessionSet, seed: int = 0, scale: float = 1.0
    ) -> None:
        self.users = users
        self.turns: list[Delivery] = []
        self.chats: list[Delivery] = []
        self.num_retries = 0
        self._sessions = sessions.sessions
        self._seed = seed
        self._scale = scale
        self._piece_ids = count()
        self._system = self._extended((), self._scaled(sessions.shared_tokens, least=0))

    def start(self, send: Send) -> None:
        """Starts the users. They send no turn after the duration, but running turns may finish."""
        self._send = send
        for user in range(self.users.count):
            joins_s = self.users.warm_up_s / 2 * user / self.users.count
            self._next_session(user, 0, Random(f"{self._seed} {user}"), joins_s)
        rng, at_s = Random(self._seed), 0.0
        while rate := self.users.chat_rate:
            if (at_s := at_s + rng.expovariate(rate)) >= self.users.duration_s:
                break
            pieces = self._extended((), self._scaled(rng.randint(*_CHAT_PROMPT_TOKENS)))
            job = Job(at_s, pieces, self._scaled(rng.randint(*_CHAT_OUTPUT_TOKENS)))
            self._deliver(job, self.chats.append)

    def _next_session(self, user: int, number: int, rng: Random, now_s: float) -> None:
        session = rng.choice(self._sessions)
        if not number:  # a user's first session starts midway, so prompts have every length
            first, *rest = session[rng.randrange(len(session)) :]
            session = (first._replace(pause_s=0, subagents=()), *rest)
        after = partial(self._next_session, user, number + 1, rng)
        self._play(f"u{user}-{number}", session, after, now_s)

    def _play(self, name: str, session: Session, after: _AfterSession, now_s: float) -> None:
        prompts: list[tuple[Piece, ...]] = []

        def begin_turn(now_s: float) -> None:
            if len(prompts) == len(session):
                after(now_s)
            else:
                subagents = session[len(prompts)].subagents
                self._play_together(f"{name}.{len(prompts)}", subagents, send_turn, now_s)

        def send_turn(now_s: float) -> None:
            turn = session[len(prompts)]
            prompts.append(self._prompt(turn, prompts))
            job = Job(
                now_s + min(turn.pause_s, self.users.max_pause_s),
                prompts[-1],
                self._scaled(turn.output_tokens),
                turn.streamed,
                tenant=turn.tenant,
                session="" if self.users.is_anonymous else name,
                num_system_pieces=len(self._system),
            )
            if job.at_s < self.users.duration_s:
                self._deliver(job, end_turn)

        def end_turn(delivery: Delivery) -> None:
            self.turns.append(delivery)
            if delivery.is_served:
                begin_turn(delivery.ended_s)
            else:  # such as a prompt that is too long, after which the session cannot go on
                after(delivery.ended_s + _RETRY_S)

        begin_turn(now_s)

    def _play_together(
        self, name: str, sessions: Sequence[Session], after: _AfterSession, now_s: float
    ) -> None:
        """Plays subagents' sessions side by side, and goes on when the last has ended."""
        ends_s: list[float] = []

        def end_one(ended_s: float) -> None:
            ends_s.append(ended_s)
            if len(ends_s) == len(sessions):
                after(max(ends_s))

        for number, session in enumerate(sessions):
            self._play(f"{name}.{number}", session, end_one, now_s)
        if not sessions:
            after(now_s)

    def _deliver(self, job: Job, on_end: Callable[[Delivery], None]) -> None:
        """Sends a job, and retries it after any refusal or failure but a client error."""

        def end_try(first_sent_s: float | None, record: Record) -> None:
            first_sent_s = record.arrived_s if first_sent_s is None else first_sent_s
            retry_s = ended_at_s(record) + _RETRY_S
            is_final = record.outcome in (Outcome.OK, Outcome.CLIENT_ERROR)
            if is_final or retry_s >= self.users.duration_s:
                on_end(Delivery(first_sent_s, record))
            else:
                self.num_retries += 1
                self._send(job._replace(at_s=retry_s), partial(end_try, first_sent_s))

        self._send(job, partial(end_try, None))

    def _prompt(self, turn: Turn, earlier: Sequence[tuple[Piece, ...]]) -> tuple[Piece, ...]:
        kept = self._system
        if turn.turns_back <= len(earlier):
            repeated = _first_tokens(earlier[-turn.turns_back], self._scaled(turn.kept_tokens))
            kept = repeated if len(repeated) > len(kept) else kept
        num_tokens = self._scaled(turn.prompt_tokens)
        return self._extended(_first_tokens(kept, num_tokens), num_tokens)

    def _extended(self, pieces: tuple[Piece, ...], num_tokens: int) -> tuple[Piece, ...]:
        """Adds new text up to `num_tokens`. Short pieces let the records show what is shared."""
        start, size = sum(piece.num_tokens for piece in pieces), self._scaled(_PIECE_TOKENS)
        sizes = [min(size, num_tokens - at) for at in range(start, num_tokens, size)]
        return (*pieces, *(Piece(next(self._piece_ids), each) for each in sizes))

    def _scaled(self, num_tokens: int, least: int = 1) -> int:
        return max(least, round(num_tokens * self._scale))


def _first_tokens(pieces: tuple[Piece, ...], num_tokens: int) -> tuple[Piece, ...]:
    for index, piece in enumerate(pieces):
        if num_tokens <= piece.num_tokens:
            return (*pieces[:index], Piece(piece.id, num_tokens))
        num_tokens -= piece.num_tokens
    return pieces
