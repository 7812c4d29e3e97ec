"""Asks one backend for token ids, and keeps requests from waiting on it while it fails."""

import asyncio
import io
from array import array
from collections.abc import Callable

import aiohttp
import msgspec

from backends.endpoint import CALL_ERRORS, Endpoint
from policies.api.prompt import Fallback

_MAX_FAILURES = 3
_TRIAL_INTERVAL_S = 1.0
_MAX_REPLY_BYTES = 32 << 20
_TEXT_BYTES_PER_STEP = 32_768
# These are not failures of the backend, or one client could turn tokenising off for everyone.
_BAD_REQUEST_STATUSES = (400, 413, 422)


class _Reply(msgspec.Struct):
    tokens: msgspec.Raw


class TokenSource:
    def __init__(self, endpoint: Endpoint, clock: Callable[[], float]) -> None:
        self.num_waiting = self.num_calls = 0
        self.total_s = 0.0
        """The total time that requests have waited for it."""
        self.last_failure = Fallback.TOKENIZE_FAILED
        self._endpoint = endpoint
        self._clock = clock
        self._num_failures = 0
        self._trial: asyncio.Task[object] | None = None
        self._trial_due_at = 0.0

    @property
    def is_working(self) -> bool:
        return self._num_failures < _MAX_FAILURES

    async def tokenize(self, request_body: bytes, timeout_s: float) -> bytes | Fallback:
        """The packed token ids, or the reason why there are none."""
        started_at = self._clock()
        self.num_waiting += 1
        try:
            return await self._call(request_body, timeout_s)
        finally:
            self.num_waiting -= 1
            self.num_calls += 1
            self.total_s += self._clock() - started_at

    def start_trial(self, request_body: bytes, timeout_s: float) -> bool:
        """Tests in the background whether it works again. Returns False if it is too soon."""
        if (now := self._clock()) < self._trial_due_at:
            return False
        self._trial_due_at = now + timeout_s + _TRIAL_INTERVAL_S
        self._trial = asyncio.create_task(self._call(request_body, timeout_s))
        return True

    def stop(self) -> None:
        if self._trial:
            self._trial.cancel()

    async def _call(self, request_body: bytes, timeout_s: float) -> bytes | Fallback:
        failure = Fallback.TOKENIZE_FAILED
        try:
            async with asyncio.timeout(timeout_s):
                payload = aiohttp.BytesIOPayload(
                    io.BytesIO(request_body), content_type="application/json", disposition=None
                )
                status, body = await self._endpoint.call(
                    "/tokenize", data=payload, max_bytes=_MAX_REPLY_BYTES
                )
                if status in _BAD_REQUEST_STATUSES:
                    return Fallback.NOT_TOKENIZABLE
                if status == 200 and (ids := await _read_ids(body)):
                    self._num_failures = 0
                    return ids
        except TimeoutError:
            failure = Fallback.TOKENIZE_TIMEOUT
        except (*CALL_ERRORS, OverflowError):
            pass
        self._num_failures += 1
        self.last_failure = failure
        return failure


async def _read_ids(body: bytes) -> bytes:
    """Parses the token ids in pieces, since those of a long prompt take tens of milliseconds."""
    text = bytes(msgspec.json.decode(body, type=_Reply).tokens)
    if not text.startswith(b"["):
        raise ValueError("`tokens` is not a list")
    ids, start = array("I"), 1
    while (end := text.find(b",", start + _TEXT_BYTES_PER_STEP)) > 0:
        ids.fromlist(msgspec.json.decode(b"[%b]" % text[start:end], type=list[int]))
        start = end + 1
        await asyncio.sleep(0)
    ids.fromlist(msgspec.json.decode(b"[" + text[start:], type=list[int]))
    return ids.tobytes()
