"""Sends a workload to an OpenAI-compatible server, and records each request."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import aiohttp
import msgspec
from xxhash import xxh3_64

from backends.adapters import read_metrics
from backends.address import Address
from policies.api import EngineReport, Refusal
from policies.api.classes import UNMATCHED, RequestClass
from proxy.protocol import errors
from proxy.protocol.error_replies import in_backends_words
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import CHAT
from proxy.protocol.sse import EventSplitter, event_data
from proxy.relay.observers import ChunkObserver
from proxy.relay.usage import note_whole_reply
from tokenlane.lab.closed_loop import ClosedLoop
from tokenlane.lab.jobs import SESSION_HEADER, Job, LabError
from tracing.figures import whole_record_of
from tracing.records import Record
from tracing.timeline import Attempt, Outcome, Timeline, UpstreamCall

_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class Target:
    """The server to load, and the settings of the requests to it."""

    address: Address
    model: str | None = None
    api_key: str | None = None
    classes: Sequence[RequestClass] = ()
    ignore_eos: bool = True
    timeout_s: float = 600.0
    salt: int = 0


@dataclass
class Run:
    """The results of a run. They are filled in as it goes, so an interrupted run keeps them."""

    records: dict[int, Record] = field(default_factory=dict)
    model_card: dict[str, Any] = field(default_factory=dict)
    started_unix_s: float = 0.0
    max_late_s: float = 0.0
    first_error: str | None = None
    preemptions: int | None = None
    """How many requests the server pre-empted meanwhile, if its metrics say."""


class Load:
    """The client that sends jobs to a target."""

    def __init__(self, target: Target, run: Run) -> None:
        self._target = target
        self.run = run

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        target = self._target
        async with aiohttp.ClientSession(
            # Shorter than the 5 s after which engines close an idle connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers={"authorization": f"Bearer {target.api_key}"} if target.api_key else {},
            timeout=aiohttp.ClientTimeout(total=target.timeout_s),
        ) as self._session:
            self.run.model_card = await self._find_model()
            before = await self.read_report()
            self._started_at, self.run.started_unix_s = time.monotonic(), time.time()
            yield
            if before and before.preemptions is not None and (after := await self.read_report()):
                self.run.preemptions = max(0, (after.preemptions or 0) - before.preemptions)

    async def send(self, jobs: Sequence[Job], on_progress: Callable[[], None]) -> None:
        """Sends each job on schedule, however slowly the server answers."""
        followers = defaultdict(list)
        for index, job in enumerate(jobs):
            followers[job.follows].append(index)

        async def send_one(index: int) -> None:
            await self.ask(index, jobs[index])
            on_progress()
            await send_followers(index)

        async def send_followers(leader: int | None) -> None:
            from_at = time.monotonic()
            for index in sorted(followers[leader], key=lambda index: jobs[index].at_s):
                await self._sleep_until(from_at + jobs[index].at_s)
                tasks.create_task(send_one(index))

        async with asyncio.TaskGroup() as tasks:
            await send_followers(None)

    async def play(self, closed_loop: ClosedLoop, on_progress: Callable[[], None]) -> None:
        """Sends the turns of the users of a closed loop, until the last has ended."""
        indices = count()

        async def send_one(job: Job, on_end: Callable[[Record], None]) -> None:
            await self._sleep_until(self._started_at + job.at_s)
            on_end(await self.ask(next(indices), job))
            on_progress()

        def send(job: Job, on_end: Callable[[Record], None]) -> None:
            tasks.create_task(send_one(job, on_end))

        async with asyncio.TaskGroup() as tasks:
            closed_loop.start(send)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    async def _sleep_until(self, due_at: float) -> None:
        await asyncio.sleep(due_at - time.monotonic())
        self.run.max_late_s = max(self.run.max_late_s, time.monotonic() - due_at)

    async def read_report(self) -> EngineReport | None:
        """Reads the server's metrics. It gives None if they are missing or of an unknown kind."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(self._target.address.root + "/metrics") as reply:
                if found := read_metrics(await reply.text()):
                    return found.combined
        return None

    async def _find_model(self) -> dict[str, Any]:
        wanted, url = self._target.model, self._target.address.root + "/v1/models"
        cards: list[dict[str, Any]] = []
        try:
            async with self._session.get(url) as reply:
                if reply.status in (401, 403):
                    raise LabError(f"{url} gave HTTP {reply.status}; check --api-key")
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    listed = msgspec.json.decode(await reply.read())["data"]
                    cards = [card for card in listed if wanted in (None, card["id"])]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LabError(f"{url} cannot be reached: {error}") from None
        if not (cards or wanted):
            raise LabError(f"{url} lists no model; name one with --model")
        return cards[0] if cards else {"id": wanted}

    async def ask(self, index: int, job: Job) -> Record:
        """Sends one job now, and returns its record. A failure is recorded, not raised."""
        body = {
            "model": self.run.model_card["id"],
            "messages": job.messages(self._target.salt),
            "max_tokens": job.output_tokens,
            "temperature": 0,
            **({"ignore_eos": True} if self._target.ignore_eos else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if job.streamed else {}),
        }
        data, headers = msgspec.json.encode(body), {"content-type": "application/json"}
        if job.session:  # salted, since a proxy remembers the sessions of an earlier run
            headers[SESSION_HEADER] = f"{job.session}-{self._target.salt}"
        timeline = job.timeline(index, time.monotonic())
        timeline.model, timeline.max_tokens = self.run.model_card["id"], job.output_tokens
        failure: RequestError | None
        messages: list[bytes] = []
        try:
            url = self._target.address.root + CHAT.path
            async with self._session.post(url, data=data, headers=headers) as reply:
                self._note_headers(timeline, reply)
                failure = await self._read(timeline, reply, messages)
        except TimeoutError:
            failure = errors.REPLY_TIMEOUT
        except aiohttp.ClientError as error:
            failure = errors.BROKEN if timeline.status else errors.UNREACHABLE
            self._note_error(str(error))
        timeline.ended_at = time.monotonic()
        if failure:
            timeline.outcome, timeline.error = failure.outcome, failure.code
            self._note_error(failure.message)
        if call := timeline.last_call:
            call.ended_at, call.error = timeline.ended_at, timeline.error
        self._set_targets(timeline, job)
        self.run.records[index] = record = whole_record_of(timeline, self._started_at)
        record.session = job.session or None
        record.answer_hash = None if failure else _answer_hash(messages)
        return record

    def _note_headers(self, timeline: Timeline, reply: aiohttp.ClientResponse) -> None:
        """Notes the status, and the class, wait and backend if the target is a Tokenlane."""
        timeline.status, headers = reply.status, reply.headers
        timeline.class_name = headers.get("x-tokenlane-class")
        if queue_ms := headers.get("x-tokenlane-queue-ms"):
            attempt = Attempt(timeline.arrived_at, timeline.arrived_at + float(queue_ms) / 1000)
            timeline.attempts.append(attempt)
            if backend := headers.get("x-tokenlane-backend"):
                attempt.calls.append(UpstreamCall(backend, "", attempt.decided_at))

    async def _read(
        self, timeline: Timeline, reply: aiohttp.ClientResponse, messages: list[bytes]
    ) -> RequestError | None:
        if not reply.ok:
            self._note_error(f"HTTP {reply.status}: {await reply.text(errors='replace')}")
            error = errors.from_backend_status(reply.status)
            is_tokenlanes = "x-tokenlane-trace-id" in reply.headers and not timeline.last_call
            if error and error.outcome is Outcome.BUSY and is_tokenlanes:
                code = in_backends_words(error, await reply.read()).backend_code or "refused"
                return errors.from_refusal(Refusal(code, error.message, reply.status))
            return error
        if not timeline.streamed:
            messages.append(await reply.read())
            note_whole_reply(timeline.answer, messages[0])
            return None if timeline.answer.finish_reasons else errors.BROKEN
        splitter, observer = EventSplitter(), ChunkObserver(timeline.answer, num_choices=1)
        async for data in reply.content.iter_any():
            now = time.monotonic()
            for event in splitter.feed(data):
                if observer.read(event, now):
                    messages.append(event_data(event) or b"")
        return observer.failure or (None if observer.is_whole else errors.BROKEN)

    def _set_targets(self, timeline: Timeline, job: Job) -> None:
        """Sets the request's class and targets.

        The class is the one that a proxy gave it, if the config has that, or else the first that
        matches.
        """
        prompt_tokens = timeline.answer.prompt_tokens or job.prompt_tokens
        classes = self._target.classes
        named = [each for each in classes if each.name == timeline.class_name]
        matching = named or [
            each
            for each in classes
            if each.matches(
                model=timeline.model,
                route=timeline.route,
                prompt_tokens=prompt_tokens,
                uncached_tokens=prompt_tokens - (timeline.answer.cached_tokens or 0),
                output_tokens=job.output_tokens,
            )
        ]
        found = matching[0] if matching else UNMATCHED
        timeline.class_name = found.name
        targets = found.targets(prompt_tokens)
        timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = targets

    def _note_error(self, message: str) -> None:
        self.run.first_error = self.run.first_error or message[:_MAX_ERROR_LENGTH]


def _answer_hash(messages: list[bytes]) -> str | None:
    """Hashes an answer's text, however that was divided into events."""
    digest = xxh3_64()
    try:
        for message in messages:
            [choice] = msgspec.json.decode(message)["choices"]
            digest.update(
                ((choice.get("delta") or choice["message"]).get("content") or "").encode()
            )
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return digest.hexdigest()
