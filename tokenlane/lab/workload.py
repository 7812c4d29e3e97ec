"""Turns a workload's name or file into the jobs that `bench` and `simulate` run."""

from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, to_builtins
from msgspec.structs import replace

from tokenlane.lab.clock_time import ALL_TIME, TimeRange
from tokenlane.lab.closed_loop import ClosedLoop, Users
from tokenlane.lab.files import read_lines
from tokenlane.lab.jobs import Job, LabError, Piece
from tokenlane.lab.record_files import holds_records, replay_jobs
from tokenlane.lab.session_files import holds_sessions, read_sessions
from tokenlane.lab.sessions import BUILT_IN_SESSIONS, SessionSet, built_in_sessions
from tokenlane.lab.synthetic import BATCHES, SYNTHETIC, default_size, synthetic_jobs
from tokenlane.lab.trace_files import RequestTrace, read_trace


class Sender(Struct, frozen=True, forbid_unknown_fields=True):
    """One part of mixed traffic."""

    tenant: str = ""
    model: str | None = None
    workload: str | None = None
    share: Annotated[float, Meta(gt=0, le=1e9)] = 1.0

    @classmethod
    def parse(cls, text: str) -> "Sender":
        pairs = (each.partition("=") for each in text.split(","))
        try:
            return convert({k.strip(): v.strip() for k, _, v in pairs}, cls, strict=False)
        except ValidationError as error:
            keys = ", ".join(cls.__struct_fields__)
            raise LabError(f"--sender {text}: {error}; the keys are {keys}") from None


class Workload(Struct, frozen=True):
    """The traffic of a run, as the flags describe it."""

    source: str
    """A built-in name, a trace, or a file of records."""
    num_requests: int | None = None
    rate: float | None = None
    """Requests a second. None keeps a trace's own pace."""
    scale: float = 1.0
    unstreamed_share: float = 0.0
    seed: int = 0
    users: Users | None = None
    """If set, the source holds sessions, and `closed_loop` takes the place of `jobs`."""
    senders: tuple[Sender, ...] = ()
    """If given, they divide the requests and the rate between them."""
    period: TimeRange = ALL_TIME
    """The part of a recorded run to take."""

    @property
    def described(self) -> dict[str, Any]:
        """The workload as the header of its records gives it."""
        fields: dict[str, Any] = to_builtins(self) | {"period": self.period.in_words()}
        return {
            key: value
            for key, value in fields.items()
            if value or key not in ("users", "senders", "period")
        }

    def recognised(self) -> list[str]:
        """For each trace that it reads, a sentence on what that was taken for."""
        sources = dict.fromkeys(
            [each.workload or self.source for each in self.senders] or [self.source]
        )
        return [
            f"{source} is in {_trace(source, self.seed).in_words()}."
            for source in (() if self.users else sources)
            if source not in SYNTHETIC and not holds_records(Path(source))
        ]

    def closed_loop(self) -> ClosedLoop:
        assert self.users
        return ClosedLoop(
            self.users, _sessions(self.source, self.seed, self.period), self.seed, self.scale
        )

    def jobs(self) -> list[Job]:
        if self.senders:
            return self._mixed()
        if self.source in SYNTHETIC:
            size, rate = self.num_requests or default_size(self.source)[0], self.mean_rate()
            jobs = synthetic_jobs(self.source, size, rate, Random(self.seed))
        else:
            jobs = self._at_rate(self._trace(is_closed_loop=self.rate is None))
        rng = Random(self.seed)
        return [self._adjusted(job, rng) for job in jobs]

    def timed_jobs(self) -> list[Job]:
        """The jobs in order of time, with none that waits for another."""
        is_replay = self.source not in SYNTHETIC and holds_records(Path(self.source))
        jobs = (replace(self, rate=self.mean_rate()) if is_replay else self).jobs()
        for index, job in enumerate(jobs):
            if job.follows is not None:
                jobs[index] = job._replace(at_s=jobs[job.follows].at_s + job.at_s, follows=None)
        return sorted(jobs, key=attrgetter("at_s"))

    @property
    def pace(self) -> str:
        is_batch = self.source in BATCHES and not self.senders
        return "all at once" if is_batch else f"at {self.mean_rate():.3g} a second"

    def mean_rate(self) -> float:
        if self.rate or self.source in SYNTHETIC:
            return self.rate or default_size(self.source)[1]
        jobs = self._trace(is_closed_loop=False)
        return len(jobs) / (jobs[-1].at_s or 1)

    def _mixed(self) -> list[Job]:
        """Makes the jobs of all the senders."""
        jobs: list[Job] = []
        size, rate = self.num_requests or default_size(self.source)[0], self.mean_rate()
        for number, sender in enumerate(self.senders):
            share = sender.share / sum(each.share for each in self.senders)
            own = replace(
                self,
                source=sender.workload or self.source,
                num_requests=max(1, round(size * share)),
                rate=rate * share,
                seed=self.seed + number,
                senders=(),
            )
            first = len(jobs)
            jobs += [
                job._replace(
                    tenant=sender.tenant or job.tenant,
                    model=sender.model or job.model,
                    follows=None if job.follows is None else first + job.follows,
                    # Senders have no text in common.
                    pieces=tuple(Piece(hash((number, id_)), size) for id_, size in job.pieces),
                )
                for job in own.jobs()
            ]
        return jobs

    def _trace(self, is_closed_loop: bool) -> list[Job]:
        if holds_records(Path(self.source)):
            return _replay(self.source, is_closed_loop, self.period)[: self.num_requests]
        return _trace(self.source, self.seed).jobs[: self.num_requests]

    def _at_rate(self, jobs: list[Job]) -> list[Job]:
        """Stretches or squeezes a trace's times to the wanted rate."""
        if self.rate is None:
            return jobs
        if not jobs[-1].at_s:  # all at one moment, so there is no pattern to keep
            return [job._replace(at_s=index / self.rate) for index, job in enumerate(jobs)]
        factor = len(jobs) / self.rate / jobs[-1].at_s
        return [job._replace(at_s=job.at_s * factor) for job in jobs]

    def _adjusted(self, job: Job, rng: Random) -> Job:
        """Applies `scale` and `unstreamed_share` to a job."""
        job = job._replace(streamed=rng.random() >= self.unstreamed_share and job.streamed)
        if self.scale == 1:
            return job
        pieces = tuple(Piece(id_, max(1, round(size * self.scale))) for id_, size in job.pieces)
        output_tokens = max(1, round(job.output_tokens * self.scale))
        return job._replace(pieces=pieces, output_tokens=output_tokens)


@lru_cache(maxsize=1)
def _trace(source: str, seed: int) -> RequestTrace:
    """Reads a trace. It is cached, because a search runs one trace at many rates."""
    needs_users = "it holds sessions, so say how many play them with --users"
    if source == BUILT_IN_SESSIONS or Path(source).is_dir():
        raise LabError(f"{source}: {needs_users}")
    if not Path(source).exists():
        raise LabError(f"{source} is neither a file nor one of {', '.join(SYNTHETIC)}")
    try:
        if holds_sessions(next(read_lines(Path(source)))[1]):
            raise LabError(needs_users)
        return read_trace(Path(source), Random(seed))
    except LabError as error:
        raise LabError(f"{source}: {error}") from None


@lru_cache(maxsize=2)
def _replay(source: str, is_closed_loop: bool, period: TimeRange) -> list[Job]:
    return replay_jobs(Path(source), is_closed_loop, period)


@lru_cache(maxsize=1)
def _sessions(source: str, seed: int, period: TimeRange) -> SessionSet:
    if source == BUILT_IN_SESSIONS:
        return built_in_sessions(Random(seed))
    if not (Path(source).exists() or holds_records(Path(source))):
        raise LabError(f"--users needs {BUILT_IN_SESSIONS}, a file or a folder, not {source}")
    return read_sessions(Path(source), period)
