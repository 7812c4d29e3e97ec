"""The log's format, and its line for a request."""

import json
import logging
from datetime import UTC, datetime

from proxy.config.schema import LogSettings
from tracing.timeline import Outcome, Timeline

log = logging.getLogger("tokenlane.requests")

_FAILURES = {Outcome.BACKEND_ERROR, Outcome.TIMEOUT, Outcome.PROXY_ERROR, Outcome.SHUTDOWN}
_MAX_FAILURES_PER_S = 10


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


_formatter = _Formatter()


def start_logging(**own_fields: object) -> None:
    """Sets up the log. `own_fields` go on every line."""
    _formatter.own_fields = own_fields
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler])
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
            "ttft_ms": timeline.ttft_ms and round(timeline.ttft_ms, 1),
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
