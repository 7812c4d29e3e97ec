"""The built-in workloads. Each is a kind of conversation."""

from collections.abc import Callable, Iterator
from itertools import accumulate, count
from random import Random

from tokenlane.lab.jobs import Job, Piece

_AGENT_TURNS = 30
_MEAN_CHAT_TURNS = 4
_NUM_DOCUMENTS = 50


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
}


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
    if name in ("chat", "mix"):
        # Chats last minutes, so a run would ramp up and trail off. Only their order is kept.
        moments_s = accumulate(rng.expovariate(rate) for _ in jobs)
        return [job._replace(at_s=at_s) for job, at_s in zip(sorted(jobs), moments_s, strict=True)]
    return jobs


def _timed_conversations(name: str, rate: float, rng: Random) -> Iterator[tuple[float, list[Job]]]:
    maker, started_at = _Conversations(rng), 0.0
    while True:
        yield started_at, (conversation := SYNTHETIC[name](maker))
        started_at += rng.expovariate(rate) * len(conversation)
