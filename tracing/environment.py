"""Reads the standard OTEL_* variables.

Clusters inject them into every pod, for whatever SDK may run there. So a value that Tokenlane
cannot use is a warning, and never stops it.
"""

import logging
import os
import re

log = logging.getLogger("tokenlane.tracing")

_COUNT = re.compile(r"[0-9]{1,12}")


def read_text(name: str) -> str:
    return os.getenv(name, "").strip()


def otlp_name(ending: str) -> str:
    """The name of an exporter's variable: the one for traces if that is set."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{ending}"
    return own if read_text(own) else f"OTEL_EXPORTER_OTLP_{ending}"


def read_count(name: str) -> int | None:
    if (value := read_text(name)) and not _COUNT.fullmatch(value):
        warn_of(name, "a whole number")
        return None
    return int(value) if value else None


def read_choice(name: str, *choices: str) -> str:
    """One of the choices, of which the first is the default."""
    if (value := read_text(name).lower()) in choices:
        return value
    if value:
        warn_of(name, " or ".join(choices))
    return choices[0]


def warn_of(name: str, expected: str) -> None:
    log.warning("%s is ignored, because %r is not %s", name, read_text(name), expected)
