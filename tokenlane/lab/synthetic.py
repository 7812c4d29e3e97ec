"""The built-in workloads. Each is a kind of conversation."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, count
from random import Random

from tokenlane.lab.jobs import Job, Piece

_AGENT_TURNS = 30
_MEAN_CHAT_TURNS = 4
_NUM_DOCUMENTS = 50
_GROUP_SIZE = 8
_DAY_STEPS = 1440
# The rate of a day swings this far around its mean. The burst is at its height at that share of
# the day, and adds that much of the mean rate.
_WAVE = 0.65
_BURST_AT, _BURST_WIDTH, _BURST_HEIGHT = 0.72, 0.025, 0.5


class _Conversations:
    """Makes the jobs of one conversation of each kind, with times from its start."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._ids = count()
        self._chat_system, self._agent_system = self._piece(1000, 0), self._piece(4000, 0)
        self._documents = [self._piece(16_000, 0.6) for _ in range(_NUM_DOCUMENTS)]

    def chat(self) -> list[Job]:
        """A few turns on a shared system prompt, sent without waiting for the answers."""
        jobs, at_s, history = [], 0.0, [self._chat_system]
        for _ in range(self._rng.randint(1, 2 * _MEAN_CHAT_TURNS - 1)):
            history.append(self._piece(80))
            jobs.append(Job(at_s, tuple(history), self._length(200)))
            history.append(Piece(next(self._ids), jobs[-1].output_tokens))
            at_s += self._rng.uniform(10, 40)
        return jobs

    def documents(self) -> list[Job]:
        """A short answer about a long document. Half of the documents are shared."""
        is_shared = self._rng.random() < 0.5
        document = self._rng.choice(self._documents) if is_shared else self._piece(16_000, 0.6)
        return [Job(0, (document, self._piece(50)), self._length(150))]

    def long_answers(self) -> list[Job]:
        return [Job(0, (self._piece(200),), self._length(1500, 0.5))]

    def mix(self) -> list[Job]:
        return self._rng.choices([self.chat, self.documents, self.long_answers], [3, 4, 2])[0]()

    def interference(self) -> list[Job]:
        """Several answers begin, and then long prompts arrive among them."""
        answers = [Job(n / 20, (self._piece(100, 0),), 100 + 100 * n) for n in range(6)]
        return answers + [Job(at_s, (self._piece(24_000, 0),), 2) for at_s in (0.5, 1.5)]

    def agent(self) -> list[Job]:
        """Turns that each add a tool's output, sent shortly after the previous one has ended."""
        jobs, history = [], [self._agent_system]
        for turn in range(_AGENT_TURNS):
            history.append(self._piece(700, 0.9))
            job = Job(0, tuple(history), self._length(120))
            jobs.append(job._replace(at_s=self._rng.uniform(0.1, 1), follows=-1) if turn else job)
            history.append(Piece(next(self._ids), job.output_tokens))
        return jobs

    def rollout(self) -> list[Job]:
        """Samples of one short prompt. Lengths differ more between prompts than between samples."""
        return self._samples(self._piece(150, 0.5), self._length(900), 4000)

    def evaluation(self) -> list[Job]:
        """Samples of one long prompt, with short answers."""
        return self._samples(self._piece(7000, 0.3), self._length(300, 0.5), 1000)

    def day(self) -> list[Job]:
        """Half of the requests are questions on documents, and half are turns of chats."""
        return self._rng.choices([self.chat, self.documents], [1, _MEAN_CHAT_TURNS])[0]()

    def _samples(self, prompt: Piece, median_tokens: int, max_tokens: int) -> list[Job]:
        lengths = [min(max_tokens, self._length(median_tokens, 0.3)) for _ in range(_GROUP_SIZE)]
        return [Job(0, (prompt,), length, streamed=False) for length in lengths]

    def _piece(self, median_tokens: int, spread: float = 0.7) -> Piece:
        return Piece(next(self._ids), self._length(median_tokens, spread))

    def _length(self, median_tokens: int, spread: float = 0.7) -> int:
        return max(1, round(median_tokens * min(6, self._rng.lognormvariate(0, spread))))


SYNTHETIC: dict[str, Callable[[_Conversations], list[Job]]] = {
    "chat": _Conversations.chat,
    "documents": _Conversations.documents,
    "long_answers": _Conversations.long_answers,
    "mix": _Conversations.mix,
    "agent": _Conversations.agent,
    "interference": _Conversations.interference,
    "rollout": _Conversations.rollout,
    "evaluation": _Conversations.evaluation,
    "day": _Conversations.day,
}
BATCHES = "rollout", "evaluation"
"""The workloads that are sent all at once, whatever the rate."""


def default_size(name: str) -> tuple[int, float]:
    """The requests and the rate of a workload. A day is squeezed into two hours."""
    return (57_600, 8.0) if name == "day" else (1000, 2.0)


def synthetic_jobs(name: str, num_requests: int, rate: float, rng: Random) -> list[Job]:
    jobs: list[Job] = []
    for started_at, conversation in _timed_conversations(name, rate, rng):
        for job in conversation[: num_requests - len(jobs)]:
            if job.follows is None:
                jobs.append(job._replace(at_s=started_at + job.at_s))
            else:
                jobs.append(job._replace(follows=len(jobs) - 1))
        if len(jobs) == num_requests:
            break
    if name in BATCHES:
        return [job._replace(at_s=0) for job in jobs]
    if name in ("chat", "mix", "day"):
        # Chats last minutes, so a run would ramp up and trail off. Only their order is kept.
        moments_s = list(accumulate(rng.expovariate(rate) for _ in jobs))
        if name == "day":
            moments_s = _over_a_day(len(jobs), len(jobs) / rate, rng)
        return [job._replace(at_s=at_s) for job, at_s in zip(sorted(jobs), moments_s, strict=True)]
    return jobs


def _over_a_day(num_requests: int, duration_s: float, rng: Random) -> list[float]:
    """Random arrivals whose rate rises from the night to a peak and falls, with one burst."""
    shares = [step / _DAY_STEPS for step in range(_DAY_STEPS)]
    rates = [
        1
        - _WAVE * math.cos(2 * math.pi * share)
        + _BURST_HEIGHT * math.exp(-(((share - _BURST_AT) / _BURST_WIDTH) ** 2))
        for share in shares
    ]
    drawn = rng.choices(shares, rates, k=num_requests)
    return sorted((share + rng.random() / _DAY_STEPS) * duration_s for share in drawn)


def _timed_conversations(name: str, rate: float, rng: Random) -> Iterator[tuple[float, list[Job]]]:
    maker, started_at = _Conversations(rng), 0.0
    while True:
        yield started_at, (conversation := SYNTHETIC[name](maker))
        started_at += rng.expovariate(rate) * len(conversation)
