"""The log's format, its way to standard error, and its line for a request."""

import contextlib
import json
import logging
import os
import queue
import select
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from proxy.config.schema import LogSettings
from tracing.figures import record_of
from tracing.timeline import Outcome, Timeline

log = logging.getLogger("tokenlane.requests")

_FAILURES = {Outcome.BACKEND_ERROR, Outcome.TIMEOUT, Outcome.PROXY_ERROR, Outcome.SHUTDOWN}
_MAX_FAILURES_PER_S = 10
_MAX_UNWRITTEN_LINES = 20_000
_EXIT_WAIT_S = 2.0
_STDERR = 2


class _Formatter(logging.Formatter):
    is_json = False
    own_fields: dict[str, object] = {}

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = getattr(record, "fields", {}) | self.own_fields
        traceback = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self.is_json:
            head = {"time": moment, "level": record.levelname, "message": record.getMessage()}
            return json.dumps(head | fields | traceback, separators=(",", ":"), default=str)
        pairs = [f"{name}={value}" for name, value in fields.items()]
        lines = [" ".join([moment, record.levelname, record.getMessage(), *pairs])]
        lines += [f"  {line}" for text in traceback.values() for line in text.split("\n")]
        return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Escapes line breaks and control characters, so that no text from outside forges a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread, so that a reader that stalls costs only lines."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._num_dropped = 0
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MAX_UNWRITTEN_LINES:
            self._num_dropped += 1
            return
        if num_dropped := self._num_dropped:
            self._num_dropped = 0
            log.warning("%d lines were dropped, as the log's reader had stalled", num_dropped)
        self._lines.put(self.format(record) + "\n")

    def flush(self) -> None:
        """Waits a little for the lines to be written. `logging` calls it when the process ends."""
        self._lines.put(is_written := threading.Event())
        is_written.wait(_EXIT_WAIT_S)

    def _write_lines(self) -> None:
        while True:
            # Each write gives up the GIL, so a busy process must write many lines at once.
            items = [self._lines.get(), *(self._lines.get() for _ in range(self._lines.qsize()))]
            for chunk in _whole_lines([each for each in items if isinstance(each, str)]):
                with contextlib.suppress(OSError):
                    while chunk:
                        chunk = chunk[os.write(_STDERR, chunk) :]
            for each in items:
                if isinstance(each, threading.Event):
                    each.set()


def _whole_lines(lines: list[str]) -> Iterator[bytes]:
    """Joins lines up to the size that a pipe takes whole, so that workers' lines never mix."""
    chunk = b""
    for line in map(str.encode, lines):
        if len(chunk) + len(line) > select.PIPE_BUF:
            yield chunk
            chunk = b""
        chunk += line
    yield chunk


_formatter = _Formatter()


def start_logging(**own_fields: object) -> None:
    """Sets up the log. `own_fields` go on every line."""
    _formatter.own_fields = own_fields
    if not logging.root.handlers:
        logging.root.addHandler(handler := _BackgroundHandler())
        handler.setFormatter(_formatter)
        logging.captureWarnings(True)
    configure_logging(LogSettings())


def configure_logging(settings: LogSettings) -> None:
    """Applies the settings to Tokenlane's own loggers, as a library's debug may hold headers."""
    _formatter.is_json = settings.format == "json"
    logging.getLogger("tokenlane").setLevel(settings.level.upper())


class RequestLog:
    def __init__(self) -> None:
        self._second = self._num_failures = 0

    def note(self, timeline: Timeline, trace_id: int, settings: LogSettings) -> None:
        has_failed = timeline.outcome in _FAILURES
        is_wanted = has_failed and settings.requests == "failed" and self._has_room(timeline)
        if not (is_wanted or settings.requests == "all"):
            return
        fields = {
            "request_id": timeline.request_id,
            "trace_id": f"{trace_id:032x}",
            "route": timeline.route,
            "tenant": timeline.tenant,
            "class": timeline.class_name,
            "backend": timeline.last_call and timeline.last_call.backend,
            "status": timeline.status,
            "error": timeline.error,
            "ttft_ms": (ttft_ms := record_of(timeline).ttft_ms) and round(ttft_ms, 1),
            "ended_ms": round((timeline.ended_at - timeline.arrived_at) * 1000, 1),
        }
        known = {name: value for name, value in fields.items() if value is not None}
        level = logging.WARNING if has_failed else logging.INFO
        log.log(level, "request %s", timeline.outcome.value, extra={"fields": known})

    def _has_room(self, timeline: Timeline) -> bool:
        """Whether another failure may be logged in this second. The metrics count them all."""
        if (second := int(timeline.ended_at)) != self._second:
            self._second, self._num_failures = second, 0
        self._num_failures += 1
        return self._num_failures <= _MAX_FAILURES_PER_S
